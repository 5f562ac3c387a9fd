#include "support/caches.h"

#include <fstream>

#include "support/error.h"
#include "support/memory_file.h"

namespace hccl4py {

// From sysfs, because sysconf reports nothing on Arm and the whole socket's L3 on AMD.
const CacheSizes& cache_sizes() {
  static const CacheSizes sizes = [] {
    const auto size_at = [](int index, uint64_t typical_bytes) {
      uint64_t kib = 0;
      std::ifstream(concat("/sys/devices/system/cpu/cpu0/cache/index", index, "/size")) >> kib;
      return kib != 0 ? kib * kKiB : typical_bytes;
    };
    return CacheSizes{size_at(2, 512 * kKiB), size_at(3, 32 * kMiB)};
  }();
  return sizes;
}

}  // namespace hccl4py
