#include "runtime/progress_thread.h"

#include <poll.h>

#include <vector>

#include "runtime/stream.h"

namespace hccl4py::engine {
namespace {

constexpr int kTickMs = 1;
constexpr int kPatrolMs = 100;
constexpr Duration kParkAfter = 50ms;
constexpr Duration kYieldFor = 500us;

template <class Visitor>
void for_each_unattended(const Visitor& visit) {
  HandleTable<Stream>::instance().for_each([&](const Ref<Stream>& stream) {
    if (!stream->is_idle() && !stream->is_attended()) visit(*stream);
  });
}

struct Sweep {
  uint64_t queued = 0;  // Over all streams; it changes whenever the program queues anything.
  bool attended = false;
  bool unattended = false;
  bool moved = false;
};

Sweep sweep() {
  Sweep found;
  HandleTable<Stream>::instance().for_each([&](const Ref<Stream>& stream) {
    found.queued += stream->queued();
    if (stream->is_idle()) return;
    if (stream->is_attended()) {
      found.attended = true;
    } else {
      found.unattended = true;
      found.moved |= stream->advance() != Progress::kStalled;
    }
  });
  return found;
}

void take_nap(const Doorbell& doorbell, const Nap& nap, int timeout_ms) {
  std::vector<pollfd> watched{{doorbell.descriptor(), POLLIN, 0}};
  for (const int descriptor : nap.descriptors) watched.push_back({descriptor, POLLIN, 0});
  poll(watched.data(), watched.size(), timeout_ms);
  if (watched.front().revents != 0) doorbell.drain();
}

}  // namespace

void Background::add_user() {
  const std::lock_guard users(users_mutex_);
  if (users_ == 0) {
    const std::lock_guard bell(doorbell_mutex_);
    const Doorbell& doorbell = doorbell_.emplace();
    stopping_.store(false);
    thread_ = start_thread("hccl4py-stream", [this, &doorbell] { run(doorbell); });
  }
  ++users_;
}

void Background::remove_user() {
  const std::lock_guard users(users_mutex_);
  if (--users_ != 0) return;
  stopping_.store(true);
  wake();
  thread_.join();
  const std::lock_guard bell(doorbell_mutex_);
  doorbell_.reset();
}

void Background::wake() {
  state_.store(State::kTicking);
  const std::lock_guard bell(doorbell_mutex_);
  if (doorbell_) doorbell_->ring(process_identity());
}

void Background::run(const Doorbell& doorbell) {
  uint64_t queued = 0;
  Instant last_move;
  Instant last_activity;
  Instant next_patrol;
  while (!stopping_.load()) {
    const Sweep found = sweep();
    const Instant now = Clock::now();
    if (found.moved) last_move = now;
    if (found.moved || found.attended || found.queued != queued) last_activity = now;
    queued = found.queued;

    if (now >= next_patrol) {
      for_each_unattended([&](Stream& stream) { stream.patrol(now); });
      next_patrol = now + std::chrono::milliseconds(kPatrolMs) / 2;
    }
    if (found.moved) continue;
    if (found.unattended && now - last_move < kYieldFor) {
      sched_yield();
      continue;
    }

    const bool parks = now - last_activity > kParkAfter;
    if (!parks && !found.unattended) {
      take_nap(doorbell, {}, kTickMs);
      continue;
    }
    if (parks) state_.store(found.unattended ? State::kParkedOnWork : State::kParked);
    Nap nap;
    for_each_unattended([&](Stream& stream) { stream.before_nap(nap); });
    // Whatever happened before the others could see that we sleep shows in this last look.
    const Sweep last = sweep();
    if (last.moved) last_move = last_activity = now;
    if (!last.moved && !last.attended && last.queued == queued && !nap.forbidden) {
      const int parked_ms = found.unattended || last.unattended ? kPatrolMs : -1;
      take_nap(doorbell, nap, parks ? parked_ms : kTickMs);
    } else if (!last.moved) {
      take_nap(doorbell, nap, nap.forbidden ? 0 : kTickMs);
    }
    state_.store(State::kTicking);
  }
}

}  // namespace hccl4py::engine
