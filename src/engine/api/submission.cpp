#include "api/submission.h"

#include <algorithm>
#include <cstring>

#include "algorithms/names.h"

namespace hccl4py::engine {

uint64_t entry_of(const void* array, size_t index) {
  uint64_t entry = 0;
  std::memcpy(&entry, static_cast<const std::byte*>(array) + index * sizeof entry, sizeof entry);
  return entry;
}

void apply_description(const Hccl4pyCallDescription& description, Signature& signature) {
  signature.method = description.method & Signature::kMethodMask;
  if (description.origin != 0 && !is_point_to_point(signature.kind))
    signature.origin =
        ((description.origin - 1) % Signature::kOriginMask + 1) & Signature::kOriginMask;
  signature.element = description.element & Signature::kElementMask;
  signature.tag = description.tag;
  if (description.reduction == HCCL4PY_REDUCE_AS_GIVEN) return;
  const auto type = static_cast<HcclDataType>(signature.type);
  const bool is_float = is_half(type) || type == HCCL_DATA_TYPE_FP32 || type == HCCL_DATA_TYPE_FP64;
  const Combine given = signature.combine;
  if (description.reduction == HCCL4PY_REDUCE_TRUTH && type == HCCL_DATA_TYPE_INT8 &&
      given >= Combine::kMax) {
    signature.combine = given == Combine::kMax ? Combine::kAny : Combine::kAll;
  } else if (description.reduction < HCCL4PY_REDUCE_TRUTH && is_float && given == Combine::kSum) {
    signature.combine = description.reduction == HCCL4PY_REDUCE_AVERAGE ? Combine::kAverage
                                                                        : Combine::kSumToAverage;
  } else if (description.reduction >= HCCL4PY_REDUCE_AND &&
             description.reduction <= HCCL4PY_REDUCE_XOR && !is_float && given == Combine::kSum) {
    constexpr std::array kBitwise{Combine::kAnd, Combine::kOr, Combine::kXor};
    signature.combine = kBitwise[description.reduction - HCCL4PY_REDUCE_AND];
  } else {
    fail(HCCL_E_PARA, "the call's description does not suit ", name_of(signature.op()), " on ",
         name_of(type));
  }
}

void Submission::scatter(Collective& call, const Hccl4pyCallDescription& description) {
  if (chip_ != Chip::kNone)
    fail(HCCL_E_NOT_SUPPORT, "on a chip, a call's blocks must lie in one buffer");
  // Returns the lowest address, from which the blocks' offsets then count.
  const auto place = [&](std::vector<Block>& blocks, void* const* addresses, Access access) {
    if (blocks.empty()) blocks.assign(size(), {0, call.block_bytes});
    uintptr_t lowest = UINTPTR_MAX;
    for (Rank peer = 0; peer < size(); ++peer) {
      Block& block = blocks[peer];
      block.offset = reinterpret_cast<uintptr_t>(
          operands_.resolve("a block", addresses[peer], block.bytes, access));
      if (block.bytes != 0) lowest = std::min(lowest, block.offset);
    }
    for (Block& block : blocks) block.offset -= block.bytes != 0 ? lowest : 0;
    return reinterpret_cast<std::byte*>(lowest);
  };
  call.is_scattered = true;
  if (description.sendBlocks != nullptr && call.send_bytes != 0)
    call.send = place(call.send_blocks, description.sendBlocks, Access::kRead);
  if (description.recvBlocks != nullptr && call.recv_bytes != 0)
    call.recv = place(call.recv_blocks, description.recvBlocks, Access::kWrite);
}

// A chip returns at once from a call that moves nothing, so the other ranks need not make it.
void Submission::queue_in_twin(Collective&& call) {
  const bool always_meets = kind_ == Operator::kBarrier || kind_ == Operator::kAllToAllV ||
                            kind_ == Operator::kAllToAllVC;
  if (!always_meets && call.send_bytes + call.recv_bytes + call.block_bytes == 0) return;
  call.has_buffers = false;
  auto original = std::make_shared<Original>(std::vector<Rank>());
  communicator_->twin()->admit(call.signature, *original);
  queue_in_twin(std::make_unique<CollectiveOperation>(communicator_, std::move(call)),
                std::move(original));
}

void Submission::queue_in_twin(std::span<const Transfer> transfers) {
  std::vector<Transfer> described;
  std::vector<Rank> peers;
  for (const Transfer& transfer : transfers) {
    if (transfer.bytes == 0 || transfer.peer() == rank()) continue;
    described.push_back({transfer.signature});
    peers.push_back(transfer.peer());
  }
  if (described.empty()) return;
  auto original = std::make_shared<Original>(std::move(peers));
  communicator_->twin()->admit(described.front().signature, *original);
  queue_in_twin(std::make_unique<TransferOperation>(communicator_, described), std::move(original));
}

void Submission::queue_in_twin(std::unique_ptr<Operation> operation,
                               std::shared_ptr<Original> original) {
  operation->set_original(original);
  stream_->enqueue(std::move(operation), {}, /*advances=*/false);
  unsettled_original = std::move(original);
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
  if (Group* const group = Group::open(); group != nullptr && stride == 1) {
    group->note_array(name, counts, size() * sizeof(uint64_t));
    group->note_array("an array of displacements", displacements, size() * sizeof(uint64_t));
  }
  return extent;
}

}  // namespace hccl4py::engine
