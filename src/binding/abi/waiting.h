// How the binding waits: in slices, so that it can see signals and its own deadline between them.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <optional>

#include "abi/chip_trace.h"
#include "abi/failure.h"
#include "python.h"

namespace hccl4py {

inline constexpr int32_t kSliceMs = 50;

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// In seconds; none means no limit.
using Timeout = std::optional<double>;

// A stream, or an event if one is given.
struct WaitTarget {
  aclrtStream stream = nullptr;
  aclrtEvent event = nullptr;

  // Call without the GIL. Whether the work is over; throws if it failed.
  bool wait_slice(int32_t milliseconds = kSliceMs) const {
    const Library& table = the_library;
    const TracedWait traced(table.is_chip && milliseconds > 1);
    // A chip logs errors for each synchronise that expires, so it is polled until the work is over.
    if (table.is_chip && !poll(std::exchange(milliseconds, kSliceMs))) return false;
    if (event != nullptr)
      return is_over(table.aclrtSynchronizeEventWithTimeout, event, milliseconds,
                     ACL_ERROR_RT_EVENT_SYNC_TIMEOUT);
    return is_over(table.aclrtSynchronizeStreamWithTimeout, stream, milliseconds,
                   ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
  }

  // Never blocks, and may miss a failure.
  bool is_complete() const;

 private:
  bool poll(int32_t milliseconds) const;
  static bool is_over(const Function<aclError(void*, int32_t)>& synchronize, void* handle,
                      int32_t milliseconds, aclError expired) {
    const aclError code = synchronize(handle, milliseconds);
    if (code == expired) {
      recent_explanation();
      return false;
    }
    check(synchronize, code);
    return true;
  }
};

class Deadline {
 public:
  explicit Deadline(Timeout timeout)
      : timeout_(timeout), start_(timeout ? Clock::now() : Clock::time_point()) {}

  bool has_passed() const { return timeout_ && remaining_seconds() <= 0; }
  // How long the next wait may last.
  int32_t slice_ms() const {
    return timeout_ ? static_cast<int32_t>(
                          std::clamp<double>(remaining_seconds() * 1000 + 1, 1, kSliceMs))
                    : kSliceMs;
  }

 private:
  double remaining_seconds() const { return *timeout_ - Seconds(Clock::now() - start_).count(); }

  Timeout timeout_;
  Clock::time_point start_;
};

// Runs Python's signal handlers, and throws what they raise.
inline void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// Drops a stream's queued work. False if the library would not.
bool abort_stream(aclrtStream stream);

struct InitOptions {
  Timeout timeout;
  int32_t job_rank = -1;  // If known.
  // The communicator that is being split, if any, and the members' ranks in that parent.
  HcclComm parent = nullptr;
  std::vector<uint32_t> parent_ranks{};
  // As in Hccl4pyInitOptions.
  uint64_t job = 0;
  std::vector<uint32_t> job_ranks{};
};

// Runs an init on a second thread with the caller's context, so that Ctrl-C and the time-out can
// end the wait. `init` must own all that it uses. Communicators that come too late are destroyed.
std::vector<HcclComm> run_init(std::function<std::vector<HcclComm>()> init,
                               const InitOptions& options);

}  // namespace hccl4py
