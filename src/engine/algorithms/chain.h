// Reducing across machines that hold consecutive ranks.
//
// Rank order forbids summing each machine apart. So a running sum passes from machine to machine,
// and each machine adds its own ranks' data. A machine's first few ranks each work one *rail* of
// this chain. A result for everyone continues round the ring. Either way, a slice crosses each link
// once.
#pragma once

#include <span>

#include "algorithms/plan.h"

namespace hccl4py::engine {

struct ChainedSlice {
  Block block;        // In the send buffer.
  Rank destination;   // kNoRank for everyone.
  std::byte* output;  // Where this rank puts the result, if the rank is a destination.
};

bool is_chained(const Topology& topology);
size_t chain_rails(const Topology& topology);

// Slice i goes down rail i % chain_rails, after that rail's earlier slices.
void plan_chain(Plan& plan, const Collective& call, std::span<const ChainedSlice> slices);

}  // namespace hccl4py::engine
