#pragma once

#include "abi/waiting.h"
#include "queue/ordering.h"

namespace hccl4py {

// How long a caller has waited with no progress, which is what timeout= bounds.
//
// Progress is that of any call made before the wait began, since the peer may be busy with such a
// call. Later calls do not count, so a communicator in constant use cannot keep a lost call alive.
class StallClock {
 public:
  Timeout own_limit;  // The call's time-out, in place of its communicator's.

  // The caller begins to block. The time since its last look does not count as waiting.
  void resume(const Ordering& ordering) {
    if (!horizon_) {
      horizon_ = ordering.last_number();
      progress_ = ordering.progress(*horizon_);
    }
    last_look_ = Clock::now();
  }

  // The time between two looks counts for half the limit at most, since a poller may have been
  // computing. A blocked caller looks at every slice.
  bool has_run_out(const Ordering& ordering, double limit_seconds) {
    if (!horizon_) resume(ordering);
    const Clock::time_point now = Clock::now();
    const double gap_seconds = Seconds(now - last_look_).count();
    if (gap_seconds < kLeastGapSeconds) return false;
    last_look_ = now;
    const uint64_t progress = ordering.progress(*horizon_);
    stalled_seconds_ = std::exchange(progress_, progress) != progress
                           ? 0
                           : stalled_seconds_ + std::min(gap_seconds, std::max(limit_seconds / 2,
                                                                               kMostSliceSeconds));
    return stalled_seconds_ >= limit_seconds;
  }

 private:
  static constexpr double kLeastGapSeconds = 0.005;  // Keeps a tight polling loop cheap.
  static constexpr double kMostSliceSeconds = 2 * kSliceMs / 1000.0;

  std::optional<uint64_t> horizon_;
  uint64_t progress_ = 0;
  Clock::time_point last_look_;
  double stalled_seconds_ = 0;
};

}  // namespace hccl4py
