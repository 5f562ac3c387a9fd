// How a thread waits for a stream. No one way suits every machine, so it adapts:
//   - it spins while it has a core of its own, and the awaited rank is on another;
//   - then it yields, for as long as the core comes straight back;
//   - then it blocks, until the awaited rank wakes it.
// A stream that stays stalled goes *dormant*: the progress thread then watches over it as well.
#include <poll.h>

#include "runtime/progress_thread.h"
#include "runtime/stream.h"
#include "support/crowding.h"
#include "support/futex.h"

namespace hccl4py::engine {
namespace {

// Before the clock is read: a few cache line round trips.
constexpr int kSpins = 32;
// After this many spins, the thread looks whether the awaited rank needs this very core.
constexpr int kSpinsBeforeLook = 3;
constexpr Duration kSpinTime = 200us;
// Long enough that the 100 us which a sleep and a wake-up cost are a small part of the wait.
constexpr Duration kYieldTime = 2ms;
constexpr Duration kDormantAfter = 20ms;

// A yield may give the core to another program for a whole time slice, whereas a blocked thread
// gets it back as soon as it is woken. Among ranks alone, yielding is far cheaper than blocking.
// The ranks on a core do much the same, so this thread's own turns say how long theirs should take.
class Yielder {
 public:
  bool pays(Instant now) const { return now >= resumes_; }

  void yield(Instant now, int ranks_per_core) {
    turn_ = std::max(turn_ * 7 / 8, std::min(now - back_, kLongestTurn));
    sched_yield();
    back_ = Clock::now();
    const bool is_long = back_ - now > kSlack + 2 * (ranks_per_core - 1) * (turn_ + kSwitch);
    history_ = static_cast<uint8_t>(history_ << 1 | (is_long ? 1 : 0));
    // One long yield may be chance; a second among the last eight means a busy core.
    if (is_long && history_ > 1) resumes_ = back_ + kRest;
  }

  void note_wake_up() { back_ = Clock::now(); }

 private:
  static constexpr Duration kSlack = 300us;
  static constexpr Duration kSwitch = 10us;
  static constexpr Duration kLongestTurn = 2ms;
  static constexpr Duration kRest = 50ms;

  Instant back_;
  Instant resumes_;
  Duration turn_{};      // The longest of late.
  uint8_t history_ = 0;  // A bit for each of the last yields: whether it was long.
};

thread_local constinit Yielder yielder;

// False if the task offers nothing to block on.
bool block_on(const WakeSource& source, Duration longest) {
  if (source.futex != nullptr) {
    futex_wait(source.futex, source.value, longest);
  } else if (source.descriptor >= 0) {
    pollfd watched{source.descriptor, POLLIN, 0};
    const timespec limit = to_timespec(longest);
    ppoll(&watched, 1, &limit, nullptr);
  }
  yielder.note_wake_up();
  return source.futex != nullptr || source.descriptor >= 0;
}

// One thread may drive several ranks, so the awaited stream may depend on the thread's other
// streams.
bool help_unpolled_streams() {
  if (!uses_several_streams()) return false;
  bool moved = false;
  HandleTable<Stream>::instance().for_each([&](const Ref<Stream>& stream) {
    if (!stream->is_polled() && !stream->is_idle())
      moved |= stream->advance() != Progress::kStalled;
  });
  return moved;
}

class ScopedCount {
 public:
  explicit ScopedCount(std::atomic<int>& count) : count_(count) {
    count_.fetch_add(1, std::memory_order_relaxed);
  }
  ScopedCount(const ScopedCount&) = delete;
  ScopedCount& operator=(const ScopedCount&) = delete;
  ~ScopedCount() { count_.fetch_sub(1, std::memory_order_relaxed); }

 private:
  std::atomic<int>& count_;
};

}  // namespace

// Starts at its first reading, so a short wait never looks at the clock.
class Stream::Deadline {
 public:
  explicit Deadline(Timeout timeout) : timeout_(timeout) {}

  Instant instant() {
    if (instant_ == Instant()) instant_ = timeout_ ? Clock::now() + *timeout_ : Instant::max();
    return instant_;
  }
  bool has_passed() { return timeout_ && Clock::now() >= instant(); }

 private:
  Timeout timeout_;
  Instant instant_;
};

void Stream::await_passively(uint64_t position) {
  note_awaited(position);
  ProgressThread::instance().wake();
}

bool Stream::wait(uint64_t position, Timeout timeout) {
  Deadline deadline(timeout);
  while (!has_reached(position)) {
    // A caller that waits in slices does not start spinning again with each slice.
    if (is_dormant_.load(std::memory_order_relaxed)) {
      sleep(position, deadline);
    } else {
      poll(position, deadline);
    }
    if (!has_reached(position) && deadline.has_passed()) return false;
  }
  return true;
}

void Stream::poll(uint64_t position, Deadline& deadline) {
  {
    const ScopedCount polling(pollers_);
    const int allowed_spins = process_crowding().shares_cores() ? 0 : kSpins;
    int spins = 0;
    unsigned moves = 0;
    for (;;) {
      const Progress progress = advance();
      if (has_reached(position)) return;
      if (progress != Progress::kStalled) {
        if (++moves % 4 == 0 && deadline.has_passed()) return;
        spins = 0;
      } else if (++spins <= allowed_spins) {
        relax_cpu();
        if (spins == kSpinsBeforeLook && waits_for_this_core()) spins = allowed_spins;
      } else if (const Instant now = Clock::now(); now >= deadline.instant()) {
        return;
      } else if (!pass_time(position, now, deadline.instant())) {
        break;
      }
    }
  }
  is_dormant_.store(true, std::memory_order_relaxed);
  ProgressThread::instance().wake();
}

// False once the stream should go dormant.
bool Stream::pass_time(uint64_t position, Instant now, Instant deadline) {
  const Instant since = std::min(now, stalled_since_.load(std::memory_order_relaxed));
  stalled_since_.store(since, std::memory_order_relaxed);
  const Crowding crowd = process_crowding();
  const Instant dormant_at = since + kDormantAfter + crowd.ranks_per_core * 1ms;
  if (now >= dormant_at) return false;
  if (help_unpolled_streams()) return true;
  if (now - since < kYieldTime + (crowd.ranks_per_core - 1) * 500us && !crowd.is_rationed) {
    if (now - since < kSpinTime && !crowd.shares_cores() && !waits_for_this_core()) {
      relax_cpu();
      return true;
    }
    if (yielder.pays(now)) {
      yielder.yield(now, crowd.ranks_per_core);
      return true;
    }
  }
  const std::optional<WakeSource> source = prepare_to_block(position);
  if (!source) return true;
  return block_on(
      *source,
      std::min({dormant_at, deadline, source->needs_polling ? now + 1ms : deadline}) - now);
}

void Stream::sleep(uint64_t position, Deadline& deadline) {
  note_awaited(position);
  const std::optional<WakeSource> source = prepare_to_block(position);
  if (!source) return;
  // The progress thread may take what arrives on a descriptor, and so has to pass the news on.
  if (source->futex != nullptr) {
    block_on(*source, std::min<Duration>(deadline.instant() - Clock::now(), 1s));
    return;
  }
  std::unique_lock queue(queue_lock_);
  const ScopedCount sleeping(sleepers_);
  queue.unlock();
  std::unique_lock lock(mutex_);
  moved_.wait_until(lock, deadline.instant(), [&] {
    return has_reached(position) || !is_dormant_.load(std::memory_order_relaxed);
  });
}

void Stream::wake_sleepers() {
  stalled_since_.store(Instant::max(), std::memory_order_relaxed);
  is_dormant_.store(false, std::memory_order_relaxed);
  if (sleepers_.load(std::memory_order_relaxed) == 0) return;
  const std::lock_guard lock(mutex_);
  moved_.notify_all();
}

}  // namespace hccl4py::engine
