// How a thread waits for a stream: it spins, then yields, then leaves the stream to the
// progress thread and sleeps until something moves.
#include "runtime/progress_thread.h"
#include "runtime/stream.h"

namespace hccl4py::engine {
namespace {

// Some microseconds: several cache line round trips, but less than a context switch is worth.
constexpr int kSpins = 256;
// Long enough that the 100 us which a sleep and a wake-up cost are a small part of the wait.
constexpr Duration kYieldTime = 2ms;

// One thread may drive several ranks, so the stream it waits for may depend on its others.
bool help_unpolled_streams() {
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
  awaited_.store(position, std::memory_order_relaxed);
  ProgressThread::instance().wake();
}

bool Stream::wait(uint64_t position, Timeout timeout) {
  Deadline deadline(timeout);
  while (!has_reached(position)) {
    // A caller that waits in slices does not start spinning again with each one.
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
    const int allowed_spins = oversubscribed_.load(std::memory_order_relaxed) ? 0 : kSpins;
    int spins = 0;
    unsigned moves = 0;
    for (;;) {
      const Progress progress = advance();
      if (has_reached(position)) return;
      if (progress != Progress::kStalled) {
        if (++moves % 4 == 0 && deadline.has_passed()) return;
        spins = 0;
      } else if (spins < allowed_spins) {
        ++spins;
        relax_cpu();
      } else {
        const Instant now = Clock::now();
        const Instant yield_ends = yield_ends_.load(std::memory_order_relaxed);
        if (now >= yield_ends) break;
        if (yield_ends == Instant::max())
          yield_ends_.store(now + kYieldTime, std::memory_order_relaxed);
        if (now >= deadline.instant()) return;
        if (!help_unpolled_streams()) sched_yield();
      }
    }
  }
  is_dormant_.store(true, std::memory_order_relaxed);
  ProgressThread::instance().wake();
}

void Stream::sleep(uint64_t position, Deadline& deadline) {
  awaited_.store(position, std::memory_order_relaxed);
  std::unique_lock queue(queue_lock_);
  const ScopedCount sleeping(sleepers_);
  queue.unlock();
  std::unique_lock lock(mutex_);
  moved_.wait_until(lock, deadline.instant(), [&] {
    return has_reached(position) || !is_dormant_.load(std::memory_order_relaxed);
  });
}

void Stream::wake_sleepers() {
  yield_ends_.store(Instant::max(), std::memory_order_relaxed);
  is_dormant_.store(false, std::memory_order_relaxed);
  if (sleepers_.load(std::memory_order_relaxed) == 0) return;
  const std::lock_guard lock(mutex_);
  moved_.notify_all();
}

}  // namespace hccl4py::engine
