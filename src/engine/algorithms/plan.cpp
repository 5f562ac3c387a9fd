#include "algorithms/plan.h"

#include "algorithms/on_tree.h"
#include "algorithms/selection.h"

namespace hccl4py::engine {

bool Plan::make(const Collective& call) {
  Signature unnumbered = call.signature;
  unnumbered.number = 0;
  const Key key{unnumbered.header(), call.send, call.recv};
  if (key_ && same(key_->signature, key.signature) && key_->send == key.send &&
      key_->recv == key.recv)
    return false;
  key_.reset();
  make_afresh(call);
  if (call.send_blocks.empty() && call.recv_blocks.empty()) key_ = key;
  return true;
}

void Plan::make_afresh(const Collective& call) {
  steps_.clear();
  opening_.clear();
  kept_.clear();
  rounds_ = 0;
  // In place, the output's lines are in the cache already, and streaming would only evict them.
  streaming_ =
      call.send != call.recv &&
      selection::streams(*topology_, call.send_bytes + call.recv_bytes, reduces(call.kind()));
  const bool is_empty = call.send_bytes + call.recv_bytes + call.block_bytes == 0 &&
                        call.send_blocks.empty() && call.recv_blocks.empty();
  planner_of(is_empty || !call.has_buffers ? Operator::kBarrier : call.kind())(*this, call);
  if (topology_->tree() != nullptr && opening_.empty()) barrier_on_tree(*this);
  peers_ = topology_->tree() == nullptr || steps_.empty() ? topology_->neighbours() : find_peers();
}

std::span<const Rank> Plan::find_peers() {
  contacts_.assign(topology_->size(), 0);
  for (const Rank peer : topology_->neighbours()) contacts_[peer] = 1;
  for (const Step& step : steps_) {
    for (const Rank peer : step.sources) contacts_[peer] = 1;
    for (const Rank peer : step.targets) contacts_[peer] = 1;
  }
  std::vector<Rank> peers;
  for (const Rank peer : topology_->others()) {
    if (contacts_[peer] != 0) peers.push_back(peer);
  }
  return keep(std::move(peers));
}

// A copy that continues the previous copy is merged with it, so packed blocks are one step.
void Plan::add_to_opening(const Step& step) {
  const auto is_copy = [&](const Step& each) {
    return each.sources[0] == topology_->rank() && each.targets.empty() && !each.reduces;
  };
  if (is_copy(step) && step.bytes == 0) return;
  Step* const last = opening_.empty() ? nullptr : &opening_.back();
  if (is_copy(step) && last != nullptr && is_copy(*last) &&
      last->input + last->bytes == step.input && last->output + last->bytes == step.output) {
    last->bytes += step.bytes;
  } else {
    opening_.push_back(step);
  }
}

void Plan::size_chunks(size_t staged, bool widens, size_t most_bytes) {
  const size_t bytes = std::min(topology_->chunk_bytes(staged), most_bytes);
  chunk_bytes_ = bytes / (widens ? 2 : 1);
  // The chunks of a round share one network link.
  const size_t most = topology_->chunks_in_flight();
  network_delay_ = std::clamp<size_t>(most * topology_->chunk_bytes() / (staged * bytes), 1, most);
}

bool Plan::size_chunks_to_copy(size_t block_bytes, size_t staged) {
  const bool is_cross_memory = selection::reads_cross_memory(*topology_, block_bytes);
  if (is_cross_memory) {
    chunk_bytes_ = selection::kCrossMemoryChunkBytes;
  } else {
    size_chunks(staged);
  }
  return is_cross_memory;
}

void Plan::add_empty_messages() {
  if (topology_->tree() != nullptr) return;
  constexpr uint8_t kSent = 1;
  constexpr uint8_t kHeard = 2;
  contacts_.assign(topology_->size(), 0);
  for (const Step& step : steps_) {
    for (const Rank peer : step.targets) {
      if (step.lag == 0) contacts_[peer] |= kSent;
    }
    for (const Rank peer : step.sources) {
      if (step.lag == delay_to(peer)) contacts_[peer] |= kHeard;
    }
  }
  for (const Rank peer : topology_->others()) {
    if ((contacts_[peer] & kSent) == 0)
      send(0, topology_->only(peer), nullptr, 0, ZeroCopy::kNever);
    if ((contacts_[peer] & kHeard) == 0) receive_first(peer, nullptr, 0);
  }
}

}  // namespace hccl4py::engine
