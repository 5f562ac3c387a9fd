#include "api/submission.h"

#include <algorithm>
#include <cstring>

namespace hccl4py::engine {

uint64_t entry_of(const void* array, size_t index) {
  uint64_t entry = 0;
  std::memcpy(&entry, static_cast<const std::byte*>(array) + index * sizeof entry, sizeof entry);
  return entry;
}

size_t Submission::read_blocks(std::vector<Block>& blocks, const char* name, const void* counts,
                               const void* displacements, size_t element_bytes,
                               size_t stride) const {
  constexpr uint64_t kMostDisplacement = uint64_t{1} << 56;  // Offsets in bytes must not wrap.
  size_t extent = 0;
  blocks.reserve(size());
  for (Rank peer = 0; peer < size(); ++peer) {
    const uint64_t count = entry_of(counts, peer * stride);
    if (count > kMostElements) check_count(concat(name, "[", peer, "]").c_str(), count);
    const uint64_t displacement =
        displacements != nullptr ? entry_of(displacements, peer) : extent / element_bytes;
    if (count != 0 && displacement > kMostDisplacement) {
      fail(HCCL_E_PARA, "the displacement for ", name, "[", peer, "] is ", displacement,
           ", which lies past any memory");
    }
    const Block block{count == 0 ? 0 : displacement * element_bytes, count * element_bytes};
    blocks.push_back(block);
    extent = std::max(extent, block.offset + block.bytes);
  }
  return extent;
}

}  // namespace hccl4py::engine
