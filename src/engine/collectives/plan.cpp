#include "collectives/plan.h"

#include "collectives/policy.h"

namespace hccl4py {

void Plan::make(const Collective& call, const Topology& topology) {
  topology_ = &topology;
  steps_.clear();
  lists_.clear();
  rounds_ = 0;
  // In place, the output's lines are in the cache already, and streaming would only evict them.
  streaming_ =
      call.send != call.recv && policy::streams(topology, call.send_bytes + call.recv_bytes);
  if (call.send_bytes + call.recv_bytes + call.block_bytes == 0 && call.send_blocks.empty() &&
      call.recv_blocks.empty()) {
    size_chunks(1);
    return greet_the_rest();
  }
  switch (call.kind()) {
    case Operator::kAllReduce:
      return plan_all_reduce(*this, call);
    case Operator::kReduce:
      return plan_reduce(*this, call);
    case Operator::kReduceScatter:
    case Operator::kReduceScatterV:
      return plan_reduce_scatter(*this, call);
    case Operator::kBroadcast:
      return plan_broadcast(*this, call);
    case Operator::kAllGather:
    case Operator::kAllGatherV:
      return plan_all_gather(*this, call);
    case Operator::kScatter:
      return plan_scatter(*this, call);
    default:
      return plan_all_to_all(*this, call);
  }
}

// The slowest rank has at most two rounds outstanding, and the ring may waste a chunk at its end.
void Plan::size_chunks(size_t staged, bool widens) {
  chunk_shift_ = static_cast<unsigned>(std::countr_zero(topology_->chunk_bytes()));
  if (topology_->size() == 1) return;
  while ((2 * staged + 1) * chunk_bytes() > topology_->outbox_bytes(Lane::kCollective))
    --chunk_shift_;
  if (widens) --chunk_shift_;
}

void Plan::greet_the_rest() {
  constexpr uint8_t kSent = 1;
  constexpr uint8_t kHeard = 2;
  greeted_.assign(topology_->size(), 0);
  for (const Step& step : steps_) {
    if (step.lag > 1) continue;
    for (const Rank peer : step.lag == 0 ? step.targets : step.sources)
      greeted_[peer] |= step.lag == 0 ? kSent : kHeard;
  }
  for (const Rank peer : topology_->others()) {
    if ((greeted_[peer] & kSent) == 0) send(0, topology_->only(peer), nullptr, 0, Lending::kNever);
    if ((greeted_[peer] & kHeard) == 0) receive(1, peer, nullptr, 0);
  }
}

}  // namespace hccl4py
