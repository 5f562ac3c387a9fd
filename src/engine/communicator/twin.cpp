#include "communicator/twin.h"

#include <algorithm>

#include "communicator/communicator.h"
#include "diagnostics/explain.h"

namespace hccl4py::engine {
namespace {

// HCCL checks a call's arguments first, so a launch that takes this long is waiting for peers.
constexpr Duration kSlowLaunch = 1s;
// A look costs a system call for each rank on the machine.
constexpr Duration kLookInterval = 100ms;

bool needs(const Original& original, Rank peer) {
  return original.peers.empty() || std::ranges::count(original.peers, peer) != 0;
}

// On a chip, a rank can finish calls with a root before another rank has begun them. Its twin then
// waits in the first of those calls, which only the ranks on its machine are sure to see.
bool may_have_finished(Mesh& mesh, Rank peer, Operator kind) {
  return has_root(kind) && (!mesh.topology().is_local(peer) ||
                            has_root(Signature::from(mesh.status(peer).last_call).kind));
}

// A failure that blames some ranks does not concern a call that can do without those ranks.
template <class Needs>
void throw_if_concerned(const std::optional<Error>& failure, const Needs& is_needed) {
  if (failure && (!Twin::is_verdict(*failure) || failure->result() == HCCL_E_PARA ||
                  failure->peers().empty() || std::ranges::any_of(failure->peers(), is_needed)))
    throw Error(*failure);
}

}  // namespace

Original::State Original::state() {
  State seen = state_.load(std::memory_order_relaxed);
  if (seen == State::kLaunching && coarse_now() - began_ > kSlowLaunch &&
      state_.compare_exchange_strong(seen, State::kBlocked, std::memory_order_relaxed))
    return State::kBlocked;
  return seen;
}

bool Original::settle(bool is_launched) {
  const State before =
      state_.exchange(is_launched ? State::kLaunched : State::kRefused, std::memory_order_relaxed);
  return is_launched || before == State::kLaunching;
}

bool Twin::look_at_peers() {
  if (const Instant now = coarse_now(); now >= next_look_.load(std::memory_order_relaxed)) {
    next_look_.store(now + kLookInterval, std::memory_order_relaxed);
    communicator_.failure();  // Takes in what peers have announced.
    const std::lock_guard lock(communicator_.lock_);
    ended_.clear();
    for (const Rank peer : communicator_.layout().others()) {
      if (communicator_.mesh_ && communicator_.mesh_->has_ended(peer)) ended_.push_back(peer);
    }
    has_any_ended_.store(!ended_.empty(), std::memory_order_relaxed);
  }
  return has_any_ended_.load(std::memory_order_relaxed) || communicator_.has_failed();
}

void Twin::admit(const Signature& call, const Original& original) {
  if (!look_at_peers()) [[likely]]
    return;
  communicator_.failure();  // A rank that has ended may have said why.
  const std::lock_guard lock(communicator_.lock_);
  Mesh& mesh = *communicator_.mesh_;
  const auto is_needed = [&](Rank peer) {
    return needs(original, peer) && !may_have_finished(mesh, peer, call.kind);
  };
  throw_if_concerned(communicator_.failure_, is_needed);
  try {
    for (const Rank peer : ended_) {
      if (is_needed(peer)) fail_departed(mesh, peer, call);
    }
  } catch (const Error& error) {
    throw Error(communicator_.record_failure(error));
  }
}

const Twin::Past* Twin::find(uint64_t position) const {
  const Past& past = past_[position % past_.size()];
  return past.position == position && position != 0 ? &past : nullptr;
}

void Twin::check_unfinished(uint64_t position) {
  if (!look_at_peers()) [[likely]]
    return;
  const std::lock_guard lock(communicator_.lock_);
  const Past* const past = find(position);
  if (past == nullptr) return throw_if(communicator_.failure_);
  Mesh& mesh = *communicator_.mesh_;
  const auto is_needed = [&](Rank peer) {
    const bool has_finished =
        past->is_matched_collective() && mesh.has_finished_on_chip(peer, past->call.number);
    return needs(*past->original, peer) && !has_finished;
  };
  throw_if_concerned(communicator_.failure_, is_needed);
  for (const Rank peer : ended_) {
    // A rank that closes its communicator has waited for its calls.
    if (is_needed(peer) && (!past->is_matched || mesh.state_of(peer) != PeerState::kDestroyed))
      fail_departed(mesh, peer, past->call);
  }
}

void Twin::note_finished(uint64_t position) {
  const std::lock_guard lock(communicator_.lock_);
  const Past* const past = find(position);
  if (past != nullptr && past->is_matched_collective() && communicator_.mesh_)
    communicator_.mesh_->publish_finished_on_chip(past->call.number);
}

void Twin::fail_unfinished(uint64_t position, const std::string& setting) {
  const std::lock_guard lock(communicator_.lock_);
  const Past* const past = find(position);
  const bool has_unseen_counts = past != nullptr && past->call.kind == Operator::kAllToAllV &&
                                 communicator_.layout().tree() != nullptr;
  fail(HCCL_E_TIMEOUT, "rank ", communicator_.job_rank(), " timed out (", setting, ") in ",
       past != nullptr ? past->call.describe_numbered() : "a call",
       ". The other ranks have made the same call, but the device has not finished it. ",
       has_unseen_counts ? "In a job of this size the monitor does not compare every two ranks' "
                           "counts, so check those first. Otherwise"
                         : "So",
       " a rank's stream is busy with earlier work, or a link between the NPUs is at fault");
}

}  // namespace hccl4py::engine
