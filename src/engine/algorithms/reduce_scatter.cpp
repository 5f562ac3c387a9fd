// reduce_scatter and reduce_scatter_v. Each rank owns the slice that it is to receive.
#include "algorithms/chain.h"
#include "algorithms/on_tree.h"
#include "algorithms/slices.h"

namespace hccl4py::engine {

void plan_reduce_scatter(Plan& plan, const Collective& call) {
  const Topology& topology = plan.topology();
  const auto slice = [&](Rank owner) { return call.send_block(owner); };
  size_t total_bytes = 0;
  for (const Rank owner : topology.everyone()) total_bytes += slice(owner).bytes;
  if (selection::fits_tree(topology, total_bytes * topology.size()))
    return reduce_scatter_on_tree(plan, call);
  if (!is_chained(topology)) return reduce_slices(plan, call, slice, call.recv, {});
  std::vector<ChainedSlice> slices;
  for (const Rank owner : topology.everyone()) slices.push_back({slice(owner), owner, call.recv});
  plan_chain(plan, call, slices);
}

}  // namespace hccl4py::engine
