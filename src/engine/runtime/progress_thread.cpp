#include "runtime/progress_thread.h"

#include <poll.h>

#include <algorithm>
#include <vector>

#include "runtime/stream.h"
#include "support/crowding.h"

namespace hccl4py::engine {
namespace {

constexpr int kTickMs = 1;
constexpr int kLongestTickMs = 32;
constexpr int kWatchdogMs = 100;
constexpr Duration kParkAfter = 50ms;
constexpr Duration kYieldFor = 500us;

template <class Visitor>
void for_each_unpolled(const Visitor& visit) {
  HandleTable<Stream>::instance().for_each([&](const Ref<Stream>& stream) {
    if (!stream->is_idle() && !stream->is_polled()) visit(*stream);
  });
}

struct Sweep {
  uint64_t queued = 0;  // Over all streams; it changes whenever the program queues anything.
  bool polled = false;
  bool unpolled = false;
  bool moved = false;
};

Sweep sweep() {
  Sweep found;
  HandleTable<Stream>::instance().for_each([&](const Ref<Stream>& stream) {
    found.queued += stream->queued();
    if (stream->is_idle()) return;
    if (stream->is_polled()) {
      found.polled = true;
    } else {
      found.unpolled = true;
      found.moved |= stream->advance() != Progress::kStalled;
    }
  });
  return found;
}

void sleep_on(const Doorbell& doorbell, const Sleep& sleep, int timeout_ms) {
  std::vector<pollfd> watched{{doorbell.descriptor(), POLLIN, 0}};
  for (const int descriptor : sleep.descriptors) watched.push_back({descriptor, POLLIN, 0});
  poll(watched.data(), watched.size(), timeout_ms);
  if (watched.front().revents != 0) doorbell.drain();
}

}  // namespace

void ProgressThread::add_user() {
  const std::lock_guard users(users_mutex_);
  if (users_ == 0) {
    const std::lock_guard bell(doorbell_mutex_);
    const Doorbell& doorbell = doorbell_.emplace();
    stopping_.store(false);
    thread_ = start_thread("hccl4py-stream", [this, &doorbell] { run(doorbell); });
  }
  ++users_;
}

void ProgressThread::remove_user() {
  const std::lock_guard users(users_mutex_);
  if (--users_ != 0) return;
  stopping_.store(true);
  wake();
  thread_.join();
  const std::lock_guard bell(doorbell_mutex_);
  doorbell_.reset();
}

void ProgressThread::wake() {
  state_.store(State::kTicking);
  const std::lock_guard bell(doorbell_mutex_);
  if (doorbell_) doorbell_->ring(process_identity());
}

void ProgressThread::run(const Doorbell& doorbell) {
  uint64_t queued = 0;
  Instant last_move;
  Instant last_activity;
  Instant next_watchdog;
  while (!stopping_.load()) {
    const Sweep found = sweep();
    const Instant now = Clock::now();
    const int ranks_per_core = process_crowding().ranks_per_core;
    if (found.moved) last_move = now;
    if (found.moved || found.polled || found.queued != queued) last_activity = now;
    queued = found.queued;

    if (now >= next_watchdog) {
      for_each_unpolled([&](Stream& stream) { stream.watchdog(now); });
      next_watchdog = now + std::chrono::milliseconds(std::max(kWatchdogMs / 2, ranks_per_core));
    }
    if (found.moved) continue;
    if (found.unpolled && now - last_move < kYieldFor) {
      sched_yield();
      continue;
    }

    const bool parks = now - last_activity > kParkAfter;
    if (!parks && !found.unpolled) {
      // With many ranks on a core, their progress threads' ticks would take much of the core's
      // time.
      sleep_on(doorbell, {}, std::min(kTickMs * ranks_per_core, kLongestTickMs));
      continue;
    }
    if (parks) state_.store(found.unpolled ? State::kParkedOnWork : State::kParked);
    Sleep sleep;
    for_each_unpolled([&](Stream& stream) { stream.before_sleep(sleep); });
    // Whatever happened before other threads and peers could see this sleep shows in this last
    // look.
    const Sweep last = sweep();
    if (last.moved) last_move = last_activity = now;
    if (!last.moved && !last.polled && last.queued == queued && !sleep.forbidden) {
      const int parked_ms = found.unpolled || last.unpolled ? kWatchdogMs : -1;
      sleep_on(doorbell, sleep, parks ? parked_ms : kTickMs);
    } else if (!last.moved) {
      sleep_on(doorbell, sleep, sleep.forbidden ? 0 : kTickMs);
    }
    state_.store(State::kTicking);
  }
}

}  // namespace hccl4py::engine
