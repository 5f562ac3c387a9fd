// Reducing by slices. A long vector is cut into a slice per rank, and each *owner* reduces its
// slice, always in rank order. So a rank's work does not grow with the number of ranks.
#pragma once

#include "algorithms/plan.h"
#include "algorithms/selection.h"

namespace hccl4py::engine {

// Slices end on cache lines, which are a whole number of elements of any type.
inline Block slice_of(size_t bytes, size_t slices, size_t index) {
  const size_t stride = round_up((bytes + slices - 1) / slices, kCacheLine);
  const size_t offset = std::min(bytes, index * stride);
  return {offset, std::min(stride, bytes - offset)};
}

// Where there is no tree, even an empty slice is sent, for the comparison of calls.
inline bool is_skipped(const Topology& topology, Block slice) {
  return slice.bytes == 0 && topology.tree() != nullptr;
}

// Sends each owner its slice, and reduces this rank's into `output` and `targets`. The reducing
// step's lag is the network's delay.
template <class SliceOf>
void reduce_slices(Plan& plan, const Collective& call, const SliceOf& slice_of_rank,
                   std::byte* output, std::span<const Rank> targets,
                   size_t most_chunk_bytes = SIZE_MAX) {
  const Topology& topology = plan.topology();
  plan.size_chunks(topology.size(), false, most_chunk_bytes);
  for (const Rank owner : topology.others()) {
    const Block slice = slice_of_rank(owner);
    if (is_skipped(topology, slice)) continue;
    plan.send(plan.network_delay() - plan.delay_to(owner), topology.only(owner),
              call.send + slice.offset, slice.bytes, selection::zero_copy(slice.bytes));
  }
  const Block own = slice_of_rank(topology.rank());
  if (is_skipped(topology, own)) return;
  plan.add({.lag = plan.network_delay(),
            .bytes = own.bytes,
            .sources = topology.everyone(),
            .input = call.send + own.offset,
            .targets = targets,
            .output = output,
            .reduces = true});
}

// Reduces a whole vector onto `root`, or with kNoRank onto every rank.
void reduce_vector(Plan& plan, const Collective& call, Rank root);

}  // namespace hccl4py::engine
