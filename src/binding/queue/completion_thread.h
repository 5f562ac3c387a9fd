// The one thread of the process that finishes requests which nobody waits for, and tells futures.
// It exists only while there are such requests. The GIL guards it, except for its signals.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "fork.h"
#include "python.h"

namespace hccl4py {

class Communicator;

class CompletionThread {
 public:
  static CompletionThread& instance() { return per_process<CompletionThread>(); }

  // Keeps the communicator alive, and its requests moving, until it has none.
  void add(Communicator& communicator);
  std::vector<nb::object> communicators() const;
  // Callbacks run in this order, and must not block.
  void call_soon(nb::object callback);
  // Returns once those given so far have run.
  void await_callbacks();

  // Fails if the system has no thread to give.
  void start();
  // Returns once it has ended. The interpreter must not be finalised under it.
  void stop();
  // Has it look at once. From any thread, with or without the GIL.
  static void wake() { instance().work_.raise(); }

  // For a thread that needs a request which another thread has in hand.
  void await_change(int32_t milliseconds);
  void announce_change() {
    if (awaiting_change_ != 0) change_.raise();
  }

 private:
  class Signal {
   public:
    uint64_t count();
    void raise();
    // Lets go of the GIL until the count is no longer `seen`.
    void wait(uint64_t seen, std::chrono::microseconds limit);

   private:
    std::mutex mutex_;
    std::condition_variable raised_;
    uint64_t count_ = 0;  // Guarded by mutex_.
  };

  void run();
  void try_start();
  bool collect();
  void run_callbacks();

  std::unordered_map<Communicator*, nb::object> communicators_;
  std::deque<nb::object> callbacks_;
  uint64_t callbacks_given_ = 0;
  uint64_t callbacks_run_ = 0;
  PyThreadState* thread_state_ = nullptr;
  bool is_running_ = false;
  bool is_stopping_ = false;
  size_t awaiting_change_ = 0;
  Signal work_;
  Signal change_;
};

}  // namespace hccl4py
