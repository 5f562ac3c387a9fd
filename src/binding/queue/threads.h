// Threads that run Python code, and what they sleep on.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>

#include "abi/failure.h"
#include "blocked_signals.h"
#include "python.h"

namespace hccl4py {

// The thread has the GIL in `body`, and begins with every signal blocked.
inline void start_python_thread(const char* name, std::function<void()> body) {
  try {
    const BlockedSignals inherited;
    std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      const DaemonGil gil;
      body();
    }).detach();
  } catch (const std::system_error& error) {
    throw Failure{
        HCCL_E_SYSCALL, "",
        std::string("cannot start a thread (see ulimit -u and ulimit -v): ") + error.what()};
  }
}

// How long a thread with nothing to do waits for more, before it ends.
inline constexpr std::chrono::milliseconds kLinger{200};

class Signal {
 public:
  uint64_t count() {
    const std::lock_guard lock(mutex_);
    return count_;
  }

  // From any thread, with or without the GIL.
  void raise() {
    {
      const std::lock_guard lock(mutex_);
      ++count_;
    }
    raised_.notify_all();
  }

  // Lets go of the GIL until the count is no longer `seen`. False if the time ran out.
  bool wait(uint64_t seen, std::chrono::microseconds limit) {
    const WithoutGil released;
    std::unique_lock lock(mutex_);
    return raised_.wait_for(lock, limit, [&] { return count_ != seen; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable raised_;
  uint64_t count_ = 0;  // Guarded by mutex_.
};

}  // namespace hccl4py
