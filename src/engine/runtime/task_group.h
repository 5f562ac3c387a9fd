#pragma once

#include <list>

#include "runtime/task.h"

namespace hccl4py::engine {

// Tasks that take one place on a stream, and make progress together. If one fails, the others go
// on, and the first failure is the group's. Whoever queues the group calls their on_queued.
class TaskGroup final : public Task {
 public:
  void add(std::unique_ptr<Task> task) { tasks_.push_back(std::move(task)); }

  Progress advance(size_t& budget_bytes) override;
  void watchdog(Instant now, bool is_awaited) override;
  void before_sleep(Sleep& sleep) override;
  void cancel(const Error& reason) override;

 private:
  // Drops the tasks for which `action` returns true, or throws.
  template <class Action>
  void for_each(const Action& action);

  std::list<std::unique_ptr<Task>> tasks_;
  std::optional<Error> failure_;
};

}  // namespace hccl4py::engine
