// The collectives that only move data: broadcast, all_gather, scatter and all_to_all.
#include "algorithms/selection.h"
#include "executor/plan.h"

namespace hccl4py::engine {
namespace {

// Spreading one rank's data to all, through one relay on each other machine.
class Relays {
 public:
  explicit Relays(Plan& plan)
      : plan_(plan), topology_(plan.topology()), here_(topology_.machine_of(topology_.rank())) {
    std::vector<Rank> neighbours(topology_.ranks_here().begin(), topology_.ranks_here().end());
    std::erase(neighbours, topology_.rank());
    neighbours_ = plan.keep(std::move(neighbours));
  }

  std::span<const Rank> first_hop() {
    std::vector<Rank> targets;
    for (size_t machine = 0; machine < topology_.machine_count(); ++machine) {
      if (machine != here_) targets.push_back(topology_.relay_for(topology_.rank(), machine));
    }
    targets.insert(targets.end(), neighbours_.begin(), neighbours_.end());
    return plan_.keep(std::move(targets));
  }

  // Adds the step that gets `source`'s data here, if it has this lag.
  void receive(size_t lag, Rank source, std::byte* output, size_t bytes) {
    const Rank relay = topology_.relay_for(source, here_);
    if (topology_.is_local(source)) {
      if (lag == 1) plan_.receive(1, source, output, bytes);
    } else if (relay == topology_.rank()) {
      if (lag == 1) plan_.receive(1, source, output, bytes, neighbours_);
    } else if (lag == 2) {
      plan_.receive(2, relay, output, bytes);
    }
  }

 private:
  Plan& plan_;
  const Topology& topology_;
  size_t here_;
  std::span<const Rank> neighbours_;
};

// Sizes the chunks. True if the blocks go by cross-memory reads, which every rank can tell only if
// they are all of one size.
bool size_chunks_to_copy(Plan& plan, const Collective& call, size_t staged) {
  const bool is_cross_memory = selection::reads_cross_memory(plan.topology(), call.block_bytes);
  if (is_cross_memory) {
    plan.size_chunks_for_cross_memory();
  } else {
    plan.size_chunks(staged);
  }
  return is_cross_memory;
}

ZeroCopy zero_copy_of(bool is_cross_memory, size_t bytes) {
  return is_cross_memory ? ZeroCopy::kOrCrossMemory : selection::zero_copy(bytes);
}

}  // namespace

void plan_broadcast(Plan& plan, const Collective& call) {
  const Topology& topology = plan.topology();
  const size_t bytes = call.block_bytes;
  const bool is_relayed = selection::spares_network(topology, bytes);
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

void plan_all_gather(Plan& plan, const Collective& call) {
  const Topology& topology = plan.topology();
  const Block own = call.recv_block(topology.rank());
  const auto share = [&](std::span<const Rank> targets, bool is_cross_memory) {
    plan.add({.bytes = own.bytes,
              .sources = plan.self(),
              .input = call.send,
              .targets = targets,
              .output = call.recv + own.offset,
              .zero_copy = zero_copy_of(is_cross_memory, own.bytes)});
  };
  size_t total_bytes = 0;
  for (const Rank source : topology.everyone()) total_bytes += call.recv_block(source).bytes;

  if (!selection::spares_network(topology, total_bytes)) {
    share(topology.others(), size_chunks_to_copy(plan, call, 1));
    for (const Rank source : topology.others()) {
      const Block block = call.recv_block(source);
      plan.receive(1, source, call.recv + block.offset, block.bytes);
    }
    return;
  }
  plan.size_chunks(topology.size());
  Relays relays(plan);
  share(relays.first_hop(), false);
  for (const size_t lag : {1U, 2U}) {
    for (const Rank source : topology.everyone()) {
      const Block block = call.recv_block(source);
      if (source != topology.rank())
        relays.receive(lag, source, call.recv + block.offset, block.bytes);
    }
  }
  plan.add_empty_messages();
}

void plan_scatter(Plan& plan, const Collective& call) {
  const Topology& topology = plan.topology();
  const size_t bytes = call.block_bytes;
  const bool is_cross_memory = size_chunks_to_copy(plan, call, topology.size());
  if (topology.rank() == call.root()) {
    for (const Rank peer : topology.others()) {
      plan.send(0, topology.only(peer), call.send + peer * bytes, bytes,
                zero_copy_of(is_cross_memory, bytes));
    }
    plan.copy(call.send + topology.rank() * bytes, call.recv, bytes);
  } else {
    plan.receive(1, call.root(), call.recv, bytes);
  }
  plan.add_empty_messages();
}

void plan_all_to_all(Plan& plan, const Collective& call) {
  const Topology& topology = plan.topology();
  const bool is_cross_memory = size_chunks_to_copy(plan, call, topology.size());
  for (const Rank peer : topology.others()) {
    const Block block = call.send_block(peer);
    plan.send(0, topology.only(peer), call.send + block.offset, block.bytes,
              zero_copy_of(is_cross_memory, block.bytes));
  }
  const Block own = call.send_block(topology.rank());
  plan.copy(call.send + own.offset, call.recv + call.recv_block(topology.rank()).offset, own.bytes);
  for (const Rank peer : topology.others()) {
    const Block block = call.recv_block(peer);
    plan.receive(1, peer, call.recv + block.offset, block.bytes);
  }
}

}  // namespace hccl4py::engine
