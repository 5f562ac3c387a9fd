// A stream runs its tasks in order, and has no thread of its own: whoever waits does the work.
// Queuing makes a little progress inline, a waiter drives the rest, and the progress thread
// picks up what nobody polls.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "chip/races.h"
#include "runtime/failure_log.h"
#include "runtime/task.h"
#include "support/handle_table.h"
#include "support/spin_lock.h"

namespace hccl4py::engine {

// No value means no limit.
using Timeout = std::optional<Duration>;

class Stream {
 public:
  static constexpr HandleKind kHandleKind = HandleKind::kStream;
  static constexpr const char* kNoun = "stream";

  explicit Stream(int32_t device);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  int32_t device() const { return device_; }
  uint64_t identity() const { return identity_; }  // Never reused.

  // Positions count tasks from 1.
  uint64_t queued() const { return queued_.load(); }
  bool has_reached(uint64_t position) const {
    return finished_.load(std::memory_order_acquire) >= position;
  }
  bool is_idle() const { return has_reached(queued()); }
  bool is_polled() const { return pollers_.load(std::memory_order_relaxed) != 0; }

  // Changes whenever a task moves data or ends.
  uint64_t moves() const { return moves_.load(std::memory_order_relaxed); }

  // In rehearsal, `uses` go on record. The caller has checked them for races.
  void enqueue(std::unique_ptr<Task> task, std::span<const Use> uses = {}, bool advances = true);

  // Each of these does nothing if another thread is driving the stream.
  Progress advance();
  void poke(uint64_t position);  // Advances a little, for a program that polls for `position`.
  void watchdog(Instant now);
  void before_sleep(Sleep& sleep);

  // The program wants the stream to reach `position`.
  void note_awaited(uint64_t position) { awaited_.store(position, std::memory_order_relaxed); }
  // The same, where the program leaves the work to the progress thread.
  void await_passively(uint64_t position);
  // Drives or sleeps until the stream reaches `position`. False if the time ran out.
  bool wait(uint64_t position, Timeout timeout);
  // Waits for all that is queued, then throws the failure, if any, that this thread has to learn.
  bool synchronize(Timeout timeout);
  // The same with no limit, but the next synchronise still reports the failure.
  void drain();
  // Throws the failure that the next synchronise will report, if there is one.
  void throw_failure();
  // Whether all that is queued has finished.
  bool query();

  // Drops all queued work. Once it returns, that work touches no buffer.
  void abort();
  // The same for the tasks that match. The others go on, in their order.
  void abort(const std::function<bool(const Task&)>& matches);
  // Shows the task that has the turn, or null, while nobody drives it.
  void visit_head(const std::function<void(Task*)>& visit);
  FailureLog& failures() { return failures_; }

 private:
  class Deadline;

  Progress advance(size_t budget_bytes);
  Progress drive(size_t budget_bytes);
  template <class Action>
  void drive_head(const Action& action);
  // In rehearsal, clock() covers all the queued work, and learn() tells the race checker that the
  // host has seen that work end.
  VectorClock clock() const;
  static void learn(const VectorClock& clock);
  void finish_head();
  void fail_head(const Error& error);
  void drop_if_stopped(Task& task);
  void drop_all(const Error& reason);
  void note_head_failure(const Error& error, bool is_news);
  void wake_sleepers();
  void poll(uint64_t position, Deadline& deadline);
  bool pass_time(uint64_t position, Instant now, Instant deadline);
  void sleep(uint64_t position, Deadline& deadline);
  bool waits_for_this_core();
  // None if there is no need to sleep.
  std::optional<WakeSource> prepare_to_block(uint64_t position);

  const int32_t device_;
  const uint64_t identity_;

  SpinLock queue_lock_;  // Guards the list, which owns its tasks, and writes to the next three.
  Task* tail_ = nullptr;
  std::atomic<Task*> head_{nullptr};   // Release/acquire.
  std::atomic<uint64_t> queued_{0};    // Sequentially consistent; see ProgressThread::nudge.
  std::atomic<uint64_t> finished_{0};  // Release/acquire: publishes the tasks' results.

  SpinLock driver_lock_;            // Held while a task runs, and to remove one.
  std::atomic<uint64_t> moves_{0};  // Written under driver_lock_; relaxed.

  // Hints, written by any thread; relaxed.
  std::atomic<int> pollers_{0};          // Threads that wait, and have not gone dormant.
  std::atomic<bool> is_dormant_{false};  // Long stalled, and so left to the progress thread.
  std::atomic<uint64_t> awaited_{0};     // The position that was last slept for.
  std::atomic<Instant> stalled_since_{Instant::max()};  // Over however many waits.

  std::atomic<int> sleepers_{0};     // Raised under queue_lock_, so no finish can be missed.
  std::atomic<uint64_t> aborts_{0};  // Raised before the dropped tasks count as finished.
  FailureLog failures_;              // A task is noted here before it counts as finished.

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable moved_;
};

// Whether this thread has queued work on more than one stream.
bool uses_several_streams();

Ref<Stream> create_stream(int32_t device);
// Drops whatever is still queued.
void destroy_stream(const Ref<Stream>& stream);

}  // namespace hccl4py::engine
