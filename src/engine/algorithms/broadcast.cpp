// broadcast. The root sends to every rank, or through one relay on each other machine.
#include "algorithms/on_tree.h"
#include "algorithms/plan.h"
#include "algorithms/relays.h"
#include "algorithms/selection.h"

namespace hccl4py::engine {

void plan_broadcast(Plan& plan, const Collective& call) {
  const Topology& topology = plan.topology();
  const size_t bytes = call.block_bytes;
  if (selection::broadcast_fits_tree(topology, bytes)) return broadcast_on_tree(plan, call);
  const bool is_relayed = selection::spares_network(topology);
  plan.size_chunks(1);
  if (topology.rank() == call.root()) {
    plan.send(0, is_relayed ? Relays(plan).first_hop() : topology.others(), call.send, bytes,
              selection::zero_copy(bytes));
  } else if (is_relayed) {
    Relays relays(plan);
    for (const size_t lag : {1U, 2U}) relays.receive(lag, call.root(), call.recv, bytes);
  } else {
    plan.receive(1, call.root(), call.recv, bytes);
  }
  plan.add_empty_messages();
}

}  // namespace hccl4py::engine
