#pragma once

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

  // Does what can be done now, moving no more than about `budget_bytes`, and deducts that.
  virtual Progress advance(size_t& budget_bytes) = 0;

  // The checks too slow for advance: deadlines and dead peers. Called a few times a second.
  // `is_awaited` if the program has waited for this task or a later one.
  virtual void watchdog(Instant /*now*/, bool /*is_awaited*/) {}

  // Arranges that whatever the task waits for will end the sleep.
  virtual void before_sleep(Sleep& /*sleep*/) {}

  // The task is being dropped unfinished.
  virtual void cancel(const Error& /*reason*/) {}

  // True if whoever this waits for may need the very core it would spin on.
  virtual bool is_oversubscribed() const { return false; }

 protected:
  uint64_t queuing_thread() const { return queuing_thread_; }

 private:
  friend class Stream;
  Task* next_ = nullptr;
  uint64_t queuing_thread_ = 0;
  bool is_dropped_ = false;  // Guarded by the stream's driver lock.
};

}  // namespace hccl4py::engine
