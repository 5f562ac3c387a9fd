#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "support/clock.h"
#include "support/error.h"

namespace hccl4py::engine {

enum class Progress : uint8_t { kStalled, kMoved, kDone };

// What the progress thread sleeps on, besides its doorbell.
struct Sleep {
  std::vector<int> descriptors;
  bool forbidden = false;  // Something is ready already.
};

// What a waiting thread blocks on, so that a peer wakes it directly: a futex, or a descriptor.
struct WakeSource {
  const std::atomic<uint32_t>* futex = nullptr;
  uint32_t value = 0;
  int descriptor = -1;
  bool is_forbidden = false;   // Something is ready already.
  bool needs_polling = false;  // Some events that matter to the task do not signal the source.
};

// One piece of work on a stream: a state machine that never blocks. Any thread may drive it, one
// at a time. A method that throws ends the task, and the next synchronise reports why.
class Task {
 public:
  Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  // Called once, in the order of the stream, before the task can run.
  virtual void on_queued(uint64_t /*position*/) noexcept {}

  // Does what can be done now, moving no more than about `budget_bytes`, and deducts the bytes
  // moved.
  virtual Progress advance(size_t& budget_bytes) = 0;

  // The checks too slow for advance: deadlines and dead peers. Called a few times a second.
  // `is_awaited` if the program has waited for this task or a later one.
  virtual void watchdog(Instant /*now*/, bool /*is_awaited*/) {}

  // Arranges that whatever the task waits for will wake the progress thread.
  virtual void before_sleep(Sleep& /*sleep*/) {}

  // The same for a waiting thread, which is about to block. A task may leave `source` empty.
  virtual void before_blocking(WakeSource& /*source*/) noexcept {}

  // The task is being dropped unfinished.
  virtual void cancel(const Error& /*reason*/) {}

  // Whether the awaited rank last ran on `core`, so that spinning there would keep that rank from
  // running.
  virtual bool waits_for_core(int /*core*/) { return false; }

 protected:
  uint64_t queuing_thread() const { return queuing_thread_; }

 private:
  friend class Stream;
  Task* next_ = nullptr;
  uint64_t queuing_thread_ = 0;
  uint64_t operation_ = 0;   // Its number in the race checker.
  bool is_dropped_ = false;  // Guarded by the stream's driver lock.
};

}  // namespace hccl4py::engine
