// The one thread of the process that finishes requests which nobody waits for, and tells futures.
// It exists only while there are such requests. The GIL guards it, except for its signals.
#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "fork.h"
#include "queue/threads.h"

namespace hccl4py {

class RequestQueue;

class CompletionThread {
 public:
  static CompletionThread& instance() { return per_process<CompletionThread>(); }

  // Keeps the queue's communicator alive, and its requests moving, until no request is left.
  void add(RequestQueue& queue);
  // Each queue with its communicator.
  std::vector<std::pair<RequestQueue*, nb::object>> queues() const {
    return {queues_.begin(), queues_.end()};
  }
  // A *notice* tells a future or an event loop of a call's end. Notices run in the order given, and
  // must not block.
  void call_soon(nb::object notice);
  // Returns once the notices given so far have run.
  void await_notices();

  // Fails if the system has no thread to give.
  void start();
  // Returns once the thread has ended. The interpreter must not be finalised while the thread runs.
  void stop();
  // Has the completion thread check its queues at once. From any thread, with or without the GIL.
  static void wake() { instance().work_.raise(); }

  // For a thread that needs a request which another thread is working on.
  void await_change(int32_t milliseconds);
  void announce_change() {
    if (awaiting_change_ != 0) change_.raise();
  }

 private:
  void run();
  void try_start();
  bool collect();
  void run_notices();

  std::unordered_map<RequestQueue*, nb::object> queues_;
  std::deque<nb::object> notices_;
  uint64_t notices_given_ = 0;
  uint64_t notices_run_ = 0;
  PyThreadState* thread_state_ = nullptr;
  bool is_running_ = false;
  bool is_stopping_ = false;
  size_t awaiting_change_ = 0;
  Signal work_;
  Signal change_;
};

}  // namespace hccl4py
