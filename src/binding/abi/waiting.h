// How the binding waits: in slices, so that it can see signals and its own deadline between them.
#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "abi/failure.h"
#include "python.h"

namespace hccl4py {

inline constexpr int32_t kSliceMs = 50;

// In seconds; none means no limit.
using Timeout = std::optional<double>;

// A stream, or an event if one is given.
struct WaitTarget {
  aclrtStream stream = nullptr;
  aclrtEvent event = nullptr;

  // Call without the GIL. Whether the work is over; throws if it failed.
  bool wait_slice(int32_t milliseconds = kSliceMs) const {
    const Library& table = the_library;
    if (event != nullptr)
      return is_over(table.aclrtSynchronizeEventWithTimeout, event, milliseconds,
                     ACL_ERROR_RT_EVENT_SYNC_TIMEOUT);
    return is_over(table.aclrtSynchronizeStreamWithTimeout, stream, milliseconds,
                   ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
  }

 private:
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
  explicit Deadline(Timeout timeout, double elapsed_seconds = 0)
      : timeout_(timeout), elapsed_seconds_(elapsed_seconds) {}

  bool has_passed() const {
    const std::chrono::duration<double> since = std::chrono::steady_clock::now() - start_;
    return timeout_ && since.count() + elapsed_seconds_ >= *timeout_;
  }

 private:
  Timeout timeout_;
  double elapsed_seconds_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// Runs Python's signal handlers, and throws what they raise.
inline void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// Waits for one slice, without the GIL, and says whether the work is over.
using Slice = std::function<bool()>;

// `between` runs with the GIL before each slice, and throws to stop.
void wait_in_slices(const Slice& slice, const std::function<void()>& between);

// Drops a stream's queued work. False if the library would not.
bool abort_stream(aclrtStream stream);

// Runs an init on a second thread with the caller's context, so that Ctrl-C and the time-out can
// end the wait. `init` must own all that it uses. Communicators that come too late are destroyed.
std::vector<HcclComm> run_init(std::function<std::vector<HcclComm>()> init, Timeout timeout);

}  // namespace hccl4py
