#include "support/caches.h"

#include <fstream>

#include "support/environment.h"
#include "support/error.h"
#include "support/memory_file.h"

namespace hccl4py::engine {
namespace {

// From sysfs, because sysconf reports nothing on Arm and the whole socket's L3 on AMD.
uint64_t cache_bytes(int level, uint64_t typical_kib) {
  uint64_t kib = 0;
  std::ifstream(concat("/sys/devices/system/cpu/cpu0/cache/index", level, "/size")) >> kib;
  const auto chosen =
      environment_number(concat("HCCL4PY_L", level, "_KIB").c_str(), 64, UINT32_MAX);
  return chosen.value_or(kib != 0 ? kib : typical_kib) * kKiB;
}

}  // namespace

CacheSizes cache_sizes() { return {cache_bytes(2, 512), cache_bytes(3, 32 * kKiB)}; }

}  // namespace hccl4py::engine
