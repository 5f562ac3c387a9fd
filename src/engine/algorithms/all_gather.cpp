// all_gather and all_gather_v. Every rank broadcasts its block, all at the same time.
#include "algorithms/on_tree.h"
#include "algorithms/plan.h"
#include "algorithms/relays.h"
#include "algorithms/selection.h"

namespace hccl4py::engine {

void plan_all_gather(Plan& plan, const Collective& call) {
  const Topology& topology = plan.topology();
  const Block own = call.recv_block(topology.rank());
  const auto share = [&](std::span<const Rank> targets) {
    plan.add({.bytes = own.bytes,
              .sources = plan.self(),
              .input = call.send,
              .targets = targets,
              .output = call.recv + own.offset,
              .zero_copy = selection::zero_copy(own.bytes)});
  };
  size_t total_bytes = 0;
  for (const Rank source : topology.everyone()) total_bytes += call.recv_block(source).bytes;

  if (selection::fits_tree(topology, total_bytes)) return all_gather_on_tree(plan, call);
  if (!selection::spares_network(topology)) {
    // Ranks on one machine read the same copy.
    plan.size_chunks(topology.machine_count());
    share(topology.others());
    for (const Rank source : topology.others()) {
      const Block block = call.recv_block(source);
      plan.receive_first(source, call.recv + block.offset, block.bytes);
    }
    return;
  }
  plan.size_chunks(topology.size());
  Relays relays(plan);
  share(relays.first_hop());
  for (const size_t hops : {1U, 2U}) {
    for (const Rank source : topology.everyone()) {
      const Block block = call.recv_block(source);
      if (source != topology.rank())
        relays.receive(hops, source, call.recv + block.offset, block.bytes);
    }
  }
  plan.add_empty_messages();
}

}  // namespace hccl4py::engine
