#include "queue/completion_thread.h"

#include <system_error>
#include <thread>

#include "blocked_signals.h"
#include "comm/communicator.h"

namespace hccl4py {
namespace {

using namespace std::chrono_literals;

// Each look takes the GIL from the program, and only the release of arrays is waiting for it.
constexpr std::chrono::microseconds kOccasionalLook = 20ms;
// A chip cannot say when an event passes, so it is asked, ever less often.
constexpr std::chrono::microseconds kFirstPoll = 50us;
constexpr std::chrono::microseconds kSlowestPoll = 1ms;
constexpr auto kLinger = 200ms;

}  // namespace

uint64_t CompletionThread::Signal::count() {
  const std::lock_guard lock(mutex_);
  return count_;
}

void CompletionThread::Signal::raise() {
  {
    const std::lock_guard lock(mutex_);
    ++count_;
  }
  raised_.notify_all();
}

void CompletionThread::Signal::wait(uint64_t seen, std::chrono::microseconds limit) {
  const WithoutGil released;
  std::unique_lock lock(mutex_);
  raised_.wait_for(lock, limit, [&] { return count_ != seen; });
}

void CompletionThread::add(Communicator& communicator) {
  if (!communicators_.contains(&communicator))
    communicators_.emplace(&communicator, nb::find(communicator));
  try_start();
}

void CompletionThread::try_start() {
  try {
    start();
  } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): a later call finishes the work.
  }
}

std::vector<nb::object> CompletionThread::communicators() const {
  std::vector<nb::object> all;
  all.reserve(communicators_.size());
  for (const auto& [communicator, object] : communicators_) all.push_back(object);
  return all;
}

void CompletionThread::call_soon(nb::object callback) {
  callbacks_.push_back(std::move(callback));
  ++callbacks_given_;
  try_start();
  work_.raise();
}

void CompletionThread::await_callbacks() {
  for (const uint64_t given = callbacks_given_;
       callbacks_run_ < given && is_running_ && thread_state_ != PyThreadState_Get();
       check_signals())
    await_change(kSliceMs);
}

void CompletionThread::start() {
  if (is_running_) return;
  try {
    const BlockedSignals inherited;
    std::thread([this] {
      pthread_setname_np(pthread_self(), "hccl4py-finish");
      const nb::gil_scoped_acquire gil;
      run();
    }).detach();
  } catch (const std::system_error& error) {
    throw Failure{
        HCCL_E_SYSCALL, "",
        std::string("cannot start a thread (see ulimit -u and ulimit -v): ") + error.what()};
  }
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
    if (!communicators_.empty()) busy_at = Clock::now();
    const bool polls = collect();
    run_callbacks();
    if (is_stopping_ || (communicators_.empty() && Clock::now() - busy_at > kLinger)) break;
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
  for (const nb::object& object : communicators()) {
    auto& communicator = nb::cast<Communicator&>(object);
    try {
      const Communicator::Urgency urgency = communicator.collect();
      polls |= urgency == Communicator::Urgency::kPolling;
      if (urgency == Communicator::Urgency::kNone) communicators_.erase(&communicator);
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(object);
    } catch (const std::exception& error) {
      PySys_FormatStderr("hccl4py: a call could not be finished: %s\n", error.what());
    }
  }
  return polls;
}

void CompletionThread::run_callbacks() {
  while (!callbacks_.empty()) {
    const nb::object callback = std::move(callbacks_.front());
    callbacks_.pop_front();
    try {
      callback();
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(callback);
    }
    ++callbacks_run_;
    announce_change();
  }
}

}  // namespace hccl4py
