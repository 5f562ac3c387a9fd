// broadcast. The root sends to every rank, or through one relay on each other machine. Much
// data for many machines is passed on by the machines themselves.
#include "algorithms/machine_trees.h"
#include "algorithms/on_tree.h"
#include "algorithms/plan.h"
#include "algorithms/relays.h"
#include "algorithms/selection.h"

namespace hccl4py::engine {

void plan_broadcast(Plan& plan, const Collective& call) {
  const Topology& topology = plan.topology();
  const size_t bytes = call.block_bytes;
  if (selection::broadcast_fits_tree(topology, bytes)) return broadcast_on_tree(plan, call);
  if (selection::broadcasts_on_machine_trees(topology, bytes))
    return broadcast_on_machine_trees(plan, call);
  const bool is_relayed = selection::spares_network(topology);
  plan.size_chunks(1);
  if (topology.rank() == call.root()) {
    plan.send(0, is_relayed ? Relays(plan).first_hop() : topology.others(), call.send, bytes,
              selection::zero_copy(bytes));
  } else if (is_relayed) {
    Relays relays(plan);
    for (const size_t hops : {1U, 2U}) relays.receive(hops, call.root(), call.recv, bytes);
  } else {
    plan.receive_first(call.root(), call.recv, bytes);
  }
  plan.add_empty_messages();
}

}  // namespace hccl4py::engine
