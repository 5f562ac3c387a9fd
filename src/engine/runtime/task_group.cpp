#include "runtime/task_group.h"

namespace hccl4py::engine {

template <class Action>
void TaskGroup::for_each(const Action& action) {
  for (auto task = tasks_.begin(); task != tasks_.end();) {
    bool has_ended = true;
    try {
      has_ended = action(**task);
    } catch (const std::exception&) {
      if (!failure_) failure_ = current_error();
    }
    task = has_ended ? tasks_.erase(task) : std::next(task);
  }
}

Progress TaskGroup::advance(size_t& budget_bytes) {
  bool has_moved = false;
  // Each gets a budget of its own, so that a large one does not starve the rest.
  const size_t budget_each = budget_bytes;
  for_each([&](Task& task) {
    size_t left = budget_each;
    const Progress progress = task.advance(left);
    budget_bytes = std::min(budget_bytes, left);
    has_moved |= progress != Progress::kStalled;
    return progress == Progress::kDone;
  });
  if (!tasks_.empty()) return has_moved ? Progress::kMoved : Progress::kStalled;
  throw_if(failure_);
  return Progress::kDone;
}

void TaskGroup::watchdog(Instant now, bool is_awaited) {
  for_each([&](Task& task) {
    task.watchdog(now, is_awaited);
    return false;
  });
  if (tasks_.empty()) throw_if(failure_);
}

void TaskGroup::before_sleep(Sleep& sleep) {
  for_each([&](Task& task) {
    task.before_sleep(sleep);
    return false;
  });
  if (tasks_.empty()) throw_if(failure_);
}

void TaskGroup::cancel(const Error& reason) {
  for (const auto& task : tasks_) task->cancel(reason);
}

}  // namespace hccl4py::engine
