#include "queue/completion_thread.h"

#include "queue/request_queue.h"

namespace hccl4py {
namespace {

using namespace std::chrono_literals;

// Each look takes the GIL from the program, and a late look only delays the release of arrays.
constexpr std::chrono::microseconds kOccasionalLook = 20ms;
// A chip cannot say when an event passes, so it is asked, ever less often.
constexpr std::chrono::microseconds kFirstPoll = 50us;
constexpr std::chrono::microseconds kSlowestPoll = 1ms;

}  // namespace

void CompletionThread::add(RequestQueue& queue) {
  if (!queues_.contains(&queue)) queues_.emplace(&queue, nb::borrow(queue.comm().object));
  try_start();
}

void CompletionThread::try_start() {
  try {
    start();
  } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): a later call finishes the work.
  }
}

void CompletionThread::call_soon(nb::object notice) {
  notices_.push_back(std::move(notice));
  ++notices_given_;
  try_start();
  work_.raise();
}

void CompletionThread::await_notices() {
  for (const uint64_t given = notices_given_;
       notices_run_ < given && is_running_ && thread_state_ != PyThreadState_Get(); check_signals())
    await_change(kSliceMs);
}

void CompletionThread::start() {
  if (is_running_) return;
  start_python_thread("hccl4py-finish", [this] { run(); });
  is_running_ = true;
}

void CompletionThread::stop() {
  is_stopping_ = true;
  for (work_.raise(); is_running_;) await_change(kSliceMs);
  is_stopping_ = false;
}

void CompletionThread::await_change(int32_t milliseconds) {
  ++awaiting_change_;
  change_.wait(change_.count(), std::chrono::milliseconds(milliseconds));
  --awaiting_change_;
}

void CompletionThread::run() {
  thread_state_ = PyThreadState_Get();
  auto pause = kFirstPoll;
  for (Clock::time_point busy_at = Clock::now();;) {
    const uint64_t seen = work_.count();
    if (!queues_.empty()) busy_at = Clock::now();
    const bool polls = collect();
    run_notices();
    if (is_stopping_ || (queues_.empty() && Clock::now() - busy_at > kLinger)) break;
    work_.wait(seen, polls ? pause : kOccasionalLook);
    pause = polls && work_.count() == seen ? std::min(2 * pause, kSlowestPoll) : kFirstPoll;
  }
  thread_state_ = nullptr;
  is_running_ = false;
  announce_change();
}

// Returns whether any communicator has to be polled.
bool CompletionThread::collect() {
  bool polls = false;
  for (const auto& [queue, object] : queues()) {
    try {
      const RequestQueue::Urgency urgency = queue->collect();
      polls |= urgency == RequestQueue::Urgency::kPolling;
      if (urgency == RequestQueue::Urgency::kNone) queues_.erase(queue);
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(object);
    } catch (const std::exception& error) {
      PySys_FormatStderr("hccl4py: a call could not be finished: %s\n", error.what());
    }
  }
  return polls;
}

void CompletionThread::run_notices() {
  while (!notices_.empty()) {
    const nb::object notice = std::move(notices_.front());
    notices_.pop_front();
    try {
      notice();
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(notice);
    }
    ++notices_run_;
    announce_change();
  }
}

}  // namespace hccl4py
