// Who still has to hear that work on a stream has failed.
//
// A failure goes to whoever waits first, and also to the thread that queued the work: another
// thread's wait must not turn the queuing thread's wait into a success. Threads are numbers that
// are never reused.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "support/error.h"

namespace hccl4py::engine {

class FailureLog {
 public:
  // Takes no lock. The stream's own release and acquire order this load with the failed task.
  bool is_empty() const { return is_empty_.load(std::memory_order_relaxed); }

  // In this mode a failure is never forgotten, and ends the stream.
  void set_final(bool is_final) { is_final_.store(is_final, std::memory_order_relaxed); }
  std::optional<Error> final_failure(bool only_if_seen);

  // A failure that is not `is_news`, such as an abort, goes to the queuing thread alone.
  void note(uint64_t queuing_thread, uint64_t position, const Error& error, bool is_news);
  // Leaves the failure to be reported again.
  std::optional<Error> peek(uint64_t thread);
  std::optional<Error> take_for_synchronise(uint64_t thread);
  std::optional<Error> take_for_event(uint64_t recording_thread);
  // An event has reported the failures up to `position`.
  void mark_seen(uint64_t position);
  void forget(uint64_t thread);

 private:
  struct Entry {
    uint64_t queuing_thread;
    uint64_t position;  // Of the last failure.
    Error error;        // The first failure that nobody has seen, or else the last.
    bool is_news;
    bool awaits_event;
  };

  // These need mutex_.
  Entry* find(uint64_t thread, bool includes_own);
  void erase(uint64_t thread);

  std::atomic<bool> is_empty_{true};   // Written under mutex_.
  std::atomic<bool> is_final_{false};  // Any thread; relaxed.
  std::mutex mutex_;
  std::vector<Entry> entries_;  // One for each queuing thread.
};

}  // namespace hccl4py::engine
