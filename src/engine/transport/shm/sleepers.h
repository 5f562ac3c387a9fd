#pragma once

#include <atomic>

#include "runtime/task.h"
#include "support/futex.h"

namespace hccl4py::engine {

// The futex on which a rank's waiting threads sleep. It lies in shared memory, and starts as zero.
//
// The rank sets kAsleep, under its communicator's lock, and any rank clears it. Both writes are
// relaxed. A full fence lies between prepare and the sleeper's last look, and another between a
// peer's news and its wake, so one side sees the other.
class Sleepers {
 public:
  static constexpr uint32_t kAnybody = 0x7FF;

  // `awaited` is the one local rank whose news matters, or kAnybody.
  void prepare(uint32_t awaited, WakeSource& source) {
    uint32_t word = word_.load(std::memory_order_relaxed);
    do {
      const bool is_alone = (word & kAsleep) == 0 || (word & kAnybody) == awaited;
      source.value = (word & ~kAnybody) | kAsleep | (is_alone ? awaited : kAnybody);
    } while (!word_.compare_exchange_weak(word, source.value, std::memory_order_relaxed));
    source.futex = &word_;
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }

  // For news from the local rank `sender`, or with kAnybody for news that concerns every sleeper.
  void wake(uint32_t sender) {
    uint32_t word = word_.load(std::memory_order_relaxed);
    while ((word & kAsleep) != 0) [[unlikely]] {
      const uint32_t awaited = word & kAnybody;
      if (awaited != sender && awaited != kAnybody && sender != kAnybody) return;
      // The carry counts wake-ups, so that a thread about to sleep never finds its value again.
      if (word_.compare_exchange_weak(word, word + kAsleep, std::memory_order_relaxed))
        return futex_wake_all(&word_);
    }
  }

 private:
  static constexpr uint32_t kAsleep = kAnybody + 1;

  std::atomic<uint32_t> word_;
};

}  // namespace hccl4py::engine
