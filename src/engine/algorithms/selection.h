// Every size at which the collectives change method. None of them changes a result.
#pragma once

#include <algorithm>
#include <bit>

#include "support/memory_file.h"
#include "transport/sender.h"
#include "transport/topology.h"

namespace hccl4py::engine::selection {

// All ranks must choose alike.

// Whether a call's data travels on the tree, if the ranks give `total_bytes` between them. The top
// then copies all those bytes, and in return no rank has a message for every other.
inline bool fits_tree(const Topology& topology, size_t total_bytes) {
  const size_t worth_a_message = topology.machine_count() > 1 ? 32 * kKiB : 2 * kKiB;
  return topology.tree() != nullptr &&
         total_bytes < std::min(worth_a_message * topology.size(), 4 * kMiB);
}

// The same for a broadcast, which each level copies once more.
inline bool broadcast_fits_tree(const Topology& topology, size_t bytes) {
  return topology.tree() != nullptr && bytes < 32 * kKiB;
}

// Whether data should cross to each machine once, at the price of one more hop.
inline bool spares_network(const Topology& topology) {
  return topology.machine_count() > 1 && topology.machine_count() < topology.size();
}

// Whether each rank reduces the whole vector after one exchange, in place of a slice after two.
// Two ranks move the same bytes either way, so for them only the doubled arithmetic counts.
inline bool reduces_whole(const Topology& topology, size_t bytes, bool is_half) {
  const size_t core_bytes = topology.caches().core_bytes;
  if (spares_network(topology)) return false;
  if (topology.machine_count() == 2) return bytes <= 2 * topology.chunk_bytes();
  if (topology.size() <= 2) return topology.size() == 1 || bytes <= core_bytes / (is_half ? 64 : 4);
  return bytes * topology.size() <= core_bytes / 16;
}

// How many ranks own a slice of a vector. Each owner costs every rank two messages.
inline size_t slice_owners(const Topology& topology, size_t bytes) {
  if (topology.tree() == nullptr) return topology.size();
  return std::clamp<size_t>(bytes / (8 * kKiB), 1, topology.size());
}

// Whether a broadcast is passed on from machine to machine, and not sent to each by its root.
inline bool broadcasts_on_machine_trees(const Topology& topology, size_t bytes) {
  return topology.machine_count() > 2 && bytes * (topology.machine_count() - 1) >= 256 * kKiB;
}

// The same for a reduction. With one rank on each machine, slices do as well in fewer hops.
inline bool reduces_on_machine_trees(const Topology& topology, bool is_order_free,
                                     bool is_for_all) {
  return is_order_free && spares_network(topology) &&
         topology.machine_count() > (is_for_all ? 4U : 2U);
}

// Each hop of a pipeline holds back a chunk. This size keeps the held chunks to a few percent of
// the data, down to the size at which the cost of a message would matter more.
inline size_t pipeline_chunk_bytes(size_t bytes, size_t hops) {
  return std::max(round_up(bytes / (32 * hops), 4 * kKiB), 24 * kKiB);
}

// Whether a scatter's blocks are copied straight out of the root's memory, which spares the root
// all that copying. Such reads leave the input's cache lines with the peers, and the root pays to
// rewrite the lines, so the reads suit blocks that would not stay in the cache anyway. Where every
// rank sends, as in an all-gather, they are no faster on fresh data, and much slower on small
// pages.
inline bool reads_cross_memory(const Topology& topology, size_t block_bytes) {
  return topology.has_cross_memory() &&
         block_bytes * topology.size() >= topology.caches().shared_bytes / 4;
}
inline constexpr size_t kCrossMemoryChunkBytes = kLargestZeroCopyBytes;

// A send is one pipeline, which fills sooner with small chunks.
inline size_t transfer_chunk_bytes(const Topology& topology, Rank peer, size_t bytes) {
  if (!topology.is_local(peer)) return topology.chunk_bytes();
  return std::min(topology.chunk_bytes(), std::max(16 * kKiB, std::bit_floor(bytes / 16)));
}

// Whether a send to another machine is worth keeping there until its receive begins.
inline bool is_small_transfer(const Topology& topology, size_t bytes) {
  return bytes <= std::min(topology.chunk_bytes(), 128 * kKiB);
}

// Each rank chooses for itself.

// How much of a send to another machine goes ahead of its receive: enough to fill the link, unless
// the receiver might have to keep that much from many ranks.
inline size_t bytes_ahead(const Topology& topology) {
  return topology.chunks_in_flight() * topology.chunk_bytes() * 8 /
         std::max<Rank>(topology.size(), 8);
}

// Zero-copy saves a copy, and costs waiting to hear that the peer has finished.
inline ZeroCopy zero_copy(size_t bytes, bool is_cross_memory = false) {
  if (is_cross_memory) return ZeroCopy::kOrCrossMemory;
  return bytes >= 4 * kKiB ? ZeroCopy::kMapped : ZeroCopy::kNever;
}

// Whether a call's output is written past the caches, where it would only push out the input. A
// plain copy gains by streaming only once little of its output could stay for the program to read.
inline bool streams(const Topology& topology, size_t touched_bytes, bool reduces) {
  return touched_bytes * topology.ranks_here().size() >=
         topology.caches().shared_bytes * (reduces ? 1 : 4);
}

}  // namespace hccl4py::engine::selection
