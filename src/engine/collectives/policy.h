// Every size at which the engine changes method. None of them changes a result.
#pragma once

#include "support/environment.h"
#include "support/memory_file.h"
#include "transport/topology.h"

namespace hccl4py::policy {

inline size_t X(const char* n, size_t d) {
  return environment_number(n, 0, UINT64_MAX).value_or(d);
}

// All ranks must choose alike.

// Whether each rank reduces the whole vector after one exchange, in place of a slice after two.
inline bool reduces_whole(const Topology& topology, size_t bytes) {
  static const size_t x = X("X_WHOLE", topology.caches().core_bytes / 4);
  if (topology.size() <= 2) return topology.size() == 1 || bytes <= x;
  return bytes * topology.size() <= topology.caches().core_bytes / 16;
}

// Whether data should cross to each machine once, at the price of one more hop.
inline bool spares_network(const Topology& topology, size_t bytes) {
  return topology.machine_count() > 1 && topology.machine_count() < topology.size() &&
         bytes >= 32 * kKiB;
}

// A send is one pipeline, which fills sooner with small chunks.
inline size_t transfer_chunk_bytes(const Topology& topology, size_t bytes) {
  static const size_t x = X("X_P2P", 16 * kKiB);
  return std::min(topology.chunk_bytes(), std::max(x, std::bit_floor(bytes / 16)));
}

// Each rank chooses for itself.

// A loan saves a copy, and costs waiting to hear that the peer has finished.
inline Lending lending_to_reduce(size_t bytes) {
  return bytes >= 4 * kKiB ? Lending::kMapped : Lending::kNever;
}

// Whether a call's output would only push its input out of the shared cache.
inline bool streams(const Topology& topology, size_t touched_bytes) {
  static const size_t x = X("X_STREAM", topology.caches().shared_bytes);
  return touched_bytes * topology.local_ranks().size() >= x;
}

// Pulling pays a system call and the pinning of pages, and cannot bypass the cache.
inline Lending lending_to_copy(const Topology& topology, size_t bytes) {
  static const size_t lo = X("X_PULL_LO", topology.caches().core_bytes / 8),
                      hi = X("X_PULL_HI", topology.caches().shared_bytes / 8);
  return bytes >= lo && bytes <= hi ? Lending::kOrPulled : lending_to_reduce(bytes);
}

}  // namespace hccl4py::policy
