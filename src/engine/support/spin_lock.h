#pragma once

#include <sched.h>

#include <atomic>

namespace hccl4py::engine {

inline void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// For sections that never block. Unlocking is a plain store, which a mutex cannot offer.
// A thread that is waiting goes before one that relocks in a loop.
class SpinLock {
 public:
  bool try_lock() { return !wanted_.load(std::memory_order_relaxed) && take(); }

  void lock() {
    if (!try_lock()) [[unlikely]]
      wait();
  }

  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  bool take() {
    return !held_.load(std::memory_order_relaxed) &&
           !held_.exchange(true, std::memory_order_acquire);
  }

  [[gnu::noinline]] void wait() {
    if (wanted_.load(std::memory_order_relaxed)) sched_yield();
    for (int spins = 0; !take(); ++spins) {
      wanted_.store(true, std::memory_order_relaxed);
      // The holder may have been preempted, and may need this very core.
      if (spins < 100) {
        relax_cpu();
      } else {
        sched_yield();
      }
    }
    wanted_.store(false, std::memory_order_relaxed);
  }

  std::atomic<bool> held_{false};
  std::atomic<bool> wanted_{false};  // A hint from waiting threads; relaxed.
};

}  // namespace hccl4py::engine
