// The thread that drives streams which nobody polls, and the only one that sleeps on
// descriptors. It exists while any stream does.
//
// While a program is busy the thread looks every millisecond, so queuing need not wake it. After a
// quiet spell it parks: with stalled work it wakes only for the watchdog, and with none it does not
// wake at all.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <thread>

#include "runtime/doorbell.h"
#include "support/process.h"

namespace hccl4py::engine {

class ProgressThread {
 public:
  static ProgressThread& instance() { return per_process<ProgressThread>(); }

  void add_user();
  void remove_user();

  // To be called after changing a stream. The change and the load below are sequentially
  // consistent, as are the thread's parking and its last look, so one side sees the other.
  void nudge(bool work_remains) {
    const State state = state_.load();
    if (state == State::kParkedOnWork || (state == State::kParked && work_remains)) wake();
  }

  void wake();

 private:
  enum class State : uint8_t { kTicking, kParkedOnWork, kParked };

  void run(const Doorbell& doorbell);

  std::atomic<State> state_{State::kTicking};  // Parked by the thread; reset by whoever wakes it.
  std::atomic<bool> stopping_{false};          // Written under users_mutex_.

  std::mutex users_mutex_;
  size_t users_ = 0;
  std::thread thread_;

  std::mutex doorbell_mutex_;  // Apart from users_mutex_, which is held while joining.
  std::optional<Doorbell> doorbell_;
};

}  // namespace hccl4py::engine
