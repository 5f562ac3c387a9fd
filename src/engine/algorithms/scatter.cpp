// scatter. The root sends each rank its block.
#include "algorithms/on_tree.h"
#include "algorithms/plan.h"
#include "algorithms/selection.h"

namespace hccl4py::engine {

void plan_scatter(Plan& plan, const Collective& call) {
  const Topology& topology = plan.topology();
  const size_t bytes = call.block_bytes;
  if (selection::fits_tree(topology, bytes * topology.size())) return scatter_on_tree(plan, call);
  const bool is_cross_memory = plan.size_chunks_to_copy(call.block_bytes, topology.size());
  if (topology.rank() == call.root()) {
    for (const Rank peer : topology.others()) {
      plan.send(0, topology.only(peer), call.send + peer * bytes, bytes,
                selection::zero_copy(bytes, is_cross_memory));
    }
    plan.copy(call.send + topology.rank() * bytes, call.recv, bytes);
  } else {
    plan.receive_first(call.root(), call.recv, bytes);
  }
  plan.add_empty_messages();
}

}  // namespace hccl4py::engine
