#pragma once

#include <cstdint>

namespace hccl4py {

struct CacheSizes {
  uint64_t core_bytes;    // Level 2.
  uint64_t shared_bytes;  // The last level.
};

const CacheSizes& cache_sizes();

}  // namespace hccl4py
