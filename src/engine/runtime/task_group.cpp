#include "runtime/task_group.h"

namespace hccl4py::engine {

template <class Action>
void TaskGroup::for_each(const Action& action) {
  const auto has_ended = [&](Task& task) {
    try {
      return action(task);
    } catch (const std::exception&) {
      if (!failure_) failure_ = current_error();
      return true;
    }
  };
  for (auto line = lines_.begin(); line != lines_.end();) {
    auto& tasks = line->second;
    while (!tasks.empty() && has_ended(*tasks.front())) tasks.pop_front();
    line = tasks.empty() ? lines_.erase(line) : std::next(line);
  }
}

Progress TaskGroup::advance(size_t& budget_bytes) {
  bool has_moved = false;
  // Each task gets a budget of its own, so that a large task does not starve the rest.
  const size_t budget_each = budget_bytes;
  for_each([&](Task& task) {
    size_t left = budget_each;
    const Progress progress = task.advance(left);
    budget_bytes = std::min(budget_bytes, left);
    has_moved |= progress != Progress::kStalled;
    return progress == Progress::kDone;
  });
  if (!lines_.empty()) return has_moved ? Progress::kMoved : Progress::kStalled;
  throw_if(failure_);
  return Progress::kDone;
}

void TaskGroup::watchdog(Instant now, bool is_awaited) {
  for_each([&](Task& task) {
    task.watchdog(now, is_awaited);
    return false;
  });
  if (lines_.empty()) throw_if(failure_);
}

void TaskGroup::before_sleep(Sleep& sleep) {
  for_each([&](Task& task) {
    task.before_sleep(sleep);
    return false;
  });
  if (lines_.empty()) throw_if(failure_);
}

void TaskGroup::cancel(const Error& reason) {
  for (const auto& [line, tasks] : lines_) {
    for (const auto& task : tasks) task->cancel(reason);
  }
}

}  // namespace hccl4py::engine
