#pragma once

#include <cstdint>

namespace hccl4py::engine {

struct CacheSizes {
  uint64_t core_bytes;    // Level 2.
  uint64_t shared_bytes;  // The last level.
};

// This machine's, unless HCCL4PY_L2_KIB or HCCL4PY_L3_KIB says otherwise.
CacheSizes cache_sizes();

}  // namespace hccl4py::engine
