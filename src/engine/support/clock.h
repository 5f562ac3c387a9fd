#pragma once

#include <algorithm>
#include <chrono>

namespace hccl4py::engine {

using Clock = std::chrono::steady_clock;
using Instant = Clock::time_point;
using Duration = Clock::duration;
using namespace std::chrono_literals;

inline int64_t whole_seconds(Duration duration) {
  return std::chrono::duration_cast<std::chrono::seconds>(duration).count();
}

// At most some 49 days.
inline uint32_t whole_milliseconds(Duration duration) {
  return static_cast<uint32_t>(std::clamp<int64_t>(duration / 1ms, 0, UINT32_MAX));
}

}  // namespace hccl4py::engine
