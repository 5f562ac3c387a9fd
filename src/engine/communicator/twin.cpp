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

bool needs(const Signature& call, Rank peer) {
  return !is_point_to_point(call.kind) || call.detail == peer;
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

bool Twin::admit(const Signature& call) {
  if (!look_at_peers()) [[likely]]
    return true;
  communicator_.failure();  // A rank that has ended may have said why.
  const std::lock_guard lock(communicator_.lock_);
  const std::optional<Error>& failure = communicator_.failure_;
  if (failure &&
      (!is_verdict(*failure) || failure->result() == HCCL_E_PARA || !is_point_to_point(call.kind) ||
       std::ranges::count(failure->peers(), call.detail) != 0))
    throw Error(*failure);
  Mesh& mesh = *communicator_.mesh_;
  for (const Rank peer : ended_) {
    // On a chip, a root can finish a collective before the last rank has begun.
    const bool is_ahead =
        !is_point_to_point(call.kind) &&
        static_cast<int32_t>(mesh.status(peer).collectives - communicator_.collectives_begun_) > 0;
    if (!needs(call, peer) || is_ahead) continue;
    try {
      fail_departed(mesh, peer, call);
    } catch (const Error& error) {
      throw Error(communicator_.record_failure(error));
    }
  }
  return !failure;
}

const Signature* Twin::find_matched(uint64_t position) const {
  const auto& [place, call] = matched_[position % matched_.size()];
  return place == position && position != 0 ? &call : nullptr;
}

void Twin::check_matched(uint64_t position) {
  if (!look_at_peers()) [[likely]]
    return;
  const std::lock_guard lock(communicator_.lock_);
  throw_if(communicator_.failure_);
  const Signature* const call = find_matched(position);
  Mesh& mesh = *communicator_.mesh_;
  for (const Rank peer : ended_) {
    if (call != nullptr && needs(*call, peer) && mesh.state_of(peer) != PeerState::kDestroyed)
      fail_departed(mesh, peer, *call);
  }
}

void Twin::fail_unfinished(uint64_t position, const std::string& setting) {
  const std::lock_guard lock(communicator_.lock_);
  const Signature* const call = find_matched(position);
  fail(HCCL_E_TIMEOUT, "rank ", communicator_.job_rank(), " timed out (", setting, ") in ",
       call != nullptr ? call->describe_numbered() : "a call",
       ". The other ranks have made the same call, but the device has not finished it. So a rank's "
       "stream is busy with earlier work, or a link between the NPUs is at fault");
}

}  // namespace hccl4py::engine
