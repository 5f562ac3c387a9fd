// all_to_all and its V forms. Each pair of ranks exchanges its blocks directly.
#include "algorithms/plan.h"
#include "algorithms/selection.h"

namespace hccl4py::engine {

void plan_all_to_all(Plan& plan, const Collective& call) {
  const Topology& topology = plan.topology();
  plan.size_chunks(topology.size());
  for (const Rank peer : topology.others()) {
    const Block block = call.send_block(peer);
    plan.send(0, topology.only(peer), call.send + block.offset, block.bytes,
              selection::zero_copy(block.bytes));
  }
  const Block own = call.send_block(topology.rank());
  plan.copy(call.send + own.offset, call.recv + call.recv_block(topology.rank()).offset, own.bytes);
  for (const Rank peer : topology.others()) {
    const Block block = call.recv_block(peer);
    plan.receive_first(peer, call.recv + block.offset, block.bytes);
  }
}

}  // namespace hccl4py::engine
