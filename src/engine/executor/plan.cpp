#include "executor/plan.h"

#include "algorithms/selection.h"

namespace hccl4py::engine {

void Plan::make(const Collective& call) {
  Signature unnumbered = call.signature;
  unnumbered.number = 0;
  const Key key{unnumbered.header(), call.send, call.recv};
  if (key_ && same(key_->signature, key.signature) && key_->send == key.send &&
      key_->recv == key.recv)
    return;
  key_.reset();
  make_afresh(call);
  if (call.send_blocks.empty() && call.recv_blocks.empty()) key_ = key;
}

void Plan::make_afresh(const Collective& call) {
  steps_.clear();
  lists_.clear();
  rounds_ = 0;
  // In place, the output's lines are in the cache already, and streaming would only evict them.
  streaming_ =
      call.send != call.recv && selection::streams(*topology_, call.send_bytes + call.recv_bytes);
  if (call.send_bytes + call.recv_bytes + call.block_bytes == 0 && call.send_blocks.empty() &&
      call.recv_blocks.empty()) {
    size_chunks(1);
    return add_empty_messages();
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

void Plan::size_chunks(size_t staged, bool widens) {
  chunk_shift_ = std::countr_zero(topology_->chunk_bytes(staged) / (widens ? 2 : 1));
}

void Plan::size_chunks_for_cross_memory() {
  chunk_shift_ = std::countr_zero(selection::kCrossMemoryChunkBytes);
}

void Plan::add_empty_messages() {
  constexpr uint8_t kSent = 1;
  constexpr uint8_t kHeard = 2;
  contacts_.assign(topology_->size(), 0);
  for (const Step& step : steps_) {
    if (step.lag > 1) continue;
    for (const Rank peer : step.lag == 0 ? step.targets : step.sources)
      contacts_[peer] |= step.lag == 0 ? kSent : kHeard;
  }
  for (const Rank peer : topology_->others()) {
    if ((contacts_[peer] & kSent) == 0)
      send(0, topology_->only(peer), nullptr, 0, ZeroCopy::kNever);
    if ((contacts_[peer] & kHeard) == 0) receive(1, peer, nullptr, 0);
  }
}

}  // namespace hccl4py::engine
