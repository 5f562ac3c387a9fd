// Sleeping on a word of memory, which processes may share.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>

#include "support/clock.h"

namespace hccl4py::engine {

inline timespec to_timespec(Duration duration) {
  const auto nanoseconds = std::chrono::nanoseconds(std::max(duration, Duration::zero())).count();
  return {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
}

// Returns at once unless the word holds `value`, or if it has been unmapped. May return early.
inline void futex_wait(const std::atomic<uint32_t>* word, uint32_t value, Duration longest) {
  const timespec limit = to_timespec(longest);
  syscall(SYS_futex, word, FUTEX_WAIT, value, &limit, nullptr, 0);
}

inline void futex_wake_all(const std::atomic<uint32_t>* word) {
  syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace hccl4py::engine
