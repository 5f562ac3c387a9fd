#include "algorithms/chain.h"

#include "algorithms/selection.h"

namespace hccl4py::engine {
namespace {

class Chain {
 public:
  Chain(Plan& plan, const Collective& call)
      : plan_(plan),
        call_(call),
        topology_(plan.topology()),
        machine_(topology_.machine_of(topology_.rank())),
        last_(topology_.machine_count() - 1) {}

  // The three stages. `start` is the round in which the first machine begins on the slice.

  void contribute(const ChainedSlice& slice, size_t rail, size_t start) {
    if (works(rail)) return;
    plan_.send(lag_on(machine_, start) - 1, topology_.only(worker(machine_, rail)),
               call_.send + slice.block.offset, slice.block.bytes,
               selection::zero_copy(slice.block.bytes));
  }

  void accumulate(const ChainedSlice& slice, size_t rail, size_t start) {
    if (!works(rail)) return;
    std::vector<Rank> sources(topology_.ranks_here().begin(), topology_.ranks_here().end());
    if (machine_ != 0) sources.insert(sources.begin(), worker(machine_ - 1, rail));
    Step step{.lag = lag_on(machine_, start),
              .bytes = slice.block.bytes,
              .sources = plan_.keep(std::move(sources)),
              .input = call_.send + slice.block.offset,
              .reduces = true,
              .is_partial = machine_ != last_,
              .takes_wide = is_half(call_.type()) && machine_ != 0,
              .gives_wide = is_half(call_.type()) && machine_ != last_};
    if (machine_ != last_) {
      step.targets = topology_.only(worker(machine_ + 1, rail));
    } else if (slice.destination == kNoRank) {
      step.targets = neighbours_and(worker(0, rail));
      step.output = slice.output;
    } else if (slice.destination == topology_.rank()) {
      step.output = slice.output;
    } else {
      step.targets = topology_.only(slice.destination);
    }
    plan_.add(step);
  }

  // The steps that bring the result, by how many hops after the last machine they come.
  void collect(const ChainedSlice& slice, size_t rail, size_t start, size_t hops) {
    const auto receive = [&](Rank source, std::span<const Rank> targets = {}) {
      // Every hop but the last has crossed the network.
      plan_.receive(lag_on(last_ + hops - 1, start) + plan_.delay_to(source), source, slice.output,
                    slice.block.bytes, targets);
    };
    if (slice.destination != kNoRank) {
      const Rank source = worker(last_, rail);
      if (hops == 1 && slice.destination == topology_.rank() && source != topology_.rank())
        receive(source);
      return;
    }
    const size_t worker_hops = machine_ == last_ ? 0 : machine_ + 1;
    if (!works(rail)) {
      if (hops == worker_hops + 1) receive(worker(machine_, rail));
    } else if (hops == worker_hops) {
      receive(worker(machine_ == 0 ? last_ : machine_ - 1, rail),
              neighbours_and(machine_ + 1 < last_ ? worker(machine_ + 1, rail) : kNoRank));
    }
  }

 private:
  size_t lag_on(size_t machine, size_t start) const {
    return start + 1 + machine * plan_.network_delay();
  }
  Rank worker(size_t machine, size_t rail) const { return topology_.ranks_on(machine)[rail]; }
  bool works(size_t rail) const { return worker(machine_, rail) == topology_.rank(); }

  std::span<const Rank> neighbours_and(Rank remote) {
    std::vector<Rank> ranks;
    if (remote != kNoRank) ranks.push_back(remote);
    for (const Rank rank : topology_.ranks_here()) {
      if (rank != topology_.rank()) ranks.push_back(rank);
    }
    return plan_.keep(std::move(ranks));
  }

  Plan& plan_;
  const Collective& call_;
  const Topology& topology_;
  size_t machine_;
  size_t last_;
};

}  // namespace

bool is_chained(const Topology& topology) {
  return selection::spares_network(topology) && topology.is_consecutive();
}

size_t chain_rails(const Topology& topology) {
  size_t rails = topology.size();
  for (size_t machine = 0; machine < topology.machine_count(); ++machine) {
    rails = std::min(rails, topology.ranks_on(machine).size());
  }
  return rails;
}

void plan_chain(Plan& plan, const Collective& call, std::span<const ChainedSlice> slices) {
  const size_t rails = chain_rails(plan.topology());
  size_t bytes = 0;  // The same on every rank, unlike the extent of its blocks.
  for (const ChainedSlice& slice : slices) bytes += slice.block.bytes;
  // Small chunks fill the pipeline sooner. That matters most to a reduce, which has only one pass.
  const size_t filling =
      selection::pipeline_chunk_bytes(bytes / rails, plan.topology().machine_count());
  plan.size_chunks(rails + 2, is_half(call.type()),
                   call.kind() == Operator::kReduce ? filling : std::max(filling, 128 * kKiB));
  const auto for_each_slice = [&](const auto& stage) {
    std::vector<size_t> starts(rails, 0);
    for (size_t i = 0; i < slices.size(); ++i) {
      stage(slices[i], i % rails, starts[i % rails]);
      starts[i % rails] += plan.chunks_in(slices[i].block.bytes);
    }
  };
  // Stage by stage, so that both ends of a queue meet its messages in the same order.
  Chain chain(plan, call);
  for_each_slice([&](auto... place) { chain.contribute(place...); });
  for_each_slice([&](auto... place) { chain.accumulate(place...); });
  for (size_t hops = 1; hops <= plan.topology().machine_count(); ++hops) {
    for_each_slice([&](auto... place) { chain.collect(place..., hops); });
  }
  plan.add_empty_messages();
}

}  // namespace hccl4py::engine
