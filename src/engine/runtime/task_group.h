#pragma once

#include <deque>
#include <map>

#include "runtime/task.h"

namespace hccl4py::engine {

// Tasks that take one place on a stream, and make progress together. If one fails, the others go
// on, and the first failure is the group's. Whoever queues the group calls their on_queued.
class TaskGroup final : public Task {
 public:
  // Tasks in one line can only run in the order in which they were added, so only the first is
  // driven.
  using Line = std::pair<uint64_t, uint64_t>;
  void add(Line line, std::unique_ptr<Task> task) { lines_[line].push_back(std::move(task)); }

  Progress advance(size_t& budget_bytes) override;
  void watchdog(Instant now, bool is_awaited) override;
  void before_sleep(Sleep& sleep) override;
  void cancel(const Error& reason) override;

 private:
  // Visits the first task of each line. If `action` returns true or throws, that task is dropped,
  // and the next is visited.
  template <class Action>
  void for_each(const Action& action);

  std::map<Line, std::deque<std::unique_ptr<Task>>> lines_;
  std::optional<Error> failure_;
};

}  // namespace hccl4py::engine
