// Waiting for requests and for callbacks. Every wait sees signals and the communicator's time-out.
#include <algorithm>
#include <cmath>

#include "queue/completion_thread.h"
#include "queue/request_queue.h"

namespace hccl4py {

// Without the GIL, until the request may have got further.
void RequestQueue::sleep_on(Request& request, int32_t milliseconds) {
  const RequestPtr obstacle = request.is_outstanding() ? Ordering::obstacle_of(request) : nullptr;
  if (!obstacle || obstacle->state != Request::State::kLaunched)
    return CompletionThread::instance().await_change(milliseconds);
  // A launched request's event passes after its obstacles' events, so one wait covers them all.
  Request& target = request.state == Request::State::kLaunched ? request : *obstacle;
  if (const auto monitor = comm_.monitor(); monitor && monitor->sleep_on(obstacle->twin_position))
    return;
  const SharedEvent event = target.event;
  try {
    const WaitTarget wait{target.stream, event.get()};
    const WithoutGil released;
    wait.wait_slice(milliseconds);
  } catch (const Failure& failure) {
    target.stream_failure = failure;
  }
}

void RequestQueue::check_interrupts() {
  try {
    check_signals();
  } catch (const nb::python_error&) {
    note_interruption();
    throw;
  }
}

void RequestQueue::note_interruption() {
  cancel(comm_.own_failure(HCCL_E_UNAVAIL,
                           "an earlier call was interrupted, which aborted the communicator"));
  comm_.is_failure_known = true;
}

void RequestQueue::consult_monitor(Requests requests, bool is_awaited) {
  const auto monitor = comm_.monitor();
  if (!monitor) [[likely]]
    return;
  const auto stalled = std::ranges::find_if(requests, &Request::is_outstanding);
  if (stalled == requests.end()) return;
  const uint64_t call = Ordering::obstacle_of(**stalled)->twin_position;
  if (const std::optional<Failure> verdict = monitor->verdict_on(call, is_awaited))
    cancel(*verdict);
}

void RequestQueue::check_stall(Requests requests, StallClock& clock) {
  consult_monitor(requests, /*is_awaited=*/true);
  const Timeout limit = limit_of(clock);
  if (!limit || !clock.has_run_out(ordering_, *limit)) return;
  const auto stalled = std::ranges::find_if(requests, &Request::is_outstanding);
  if (stalled == requests.end()) return;
  const RequestPtr obstacle = Ordering::obstacle_of(**stalled);
  const std::string setting = text_of(nb::str("timeout={:g} s").format(*limit));
  // The engine can say who is missing, and tells the other ranks.
  std::optional<Failure> explained;
  if (const auto monitor = comm_.monitor()) {
    explained = monitor->expire(obstacle->twin_position, setting);
  } else if (the_library.Hccl4pyCommExpire(comm_.pointer(), obstacle->stream, setting.c_str()) ==
             HCCL_SUCCESS) {
    explained = failure_of(comm_.pointer());
  }
  cancel(explained.value_or(comm_.own_failure(
      HCCL_E_TIMEOUT, "the other ranks did not all take part within " + setting)));
}

bool RequestQueue::poll(Requests requests, StallClock& clock) {
  const auto have_ended = [&] {
    return std::ranges::all_of(requests,
                               [&](const RequestPtr& request) { return advance(*request); });
  };
  if (std::ranges::all_of(requests, &Request::is_finished)) return true;
  if (comm_.is_inherited()) comm_.refuse_use();
  const UseScope in_use(*this);
  if (have_ended()) return true;
  check_stall(requests, clock);
  return comm_.failure && have_ended();
}

bool RequestQueue::ends_soon(Requests requests) {
  constexpr size_t kMostBytes = size_t{256} << 10;
  constexpr std::chrono::microseconds kHandOffTime{30};
  const auto is_large = [](const RequestPtr& request) {
    return std::ranges::any_of(request->operands, [](const Operand& each) {
      return each.array && each.array.bytes() > kMostBytes;
    });
  };
  const bool is_worth_it =
      backend().reaches_host_memory && std::ranges::none_of(requests, is_large);
  StallClock unused;
  for (const Deadline deadline(Seconds(kHandOffTime).count()); !poll(requests, unused);) {
    if (!is_worth_it || deadline.has_passed()) return false;
  }
  return true;
}

bool RequestQueue::wait(Requests requests, StallClock& clock, Timeout limit,
                        Interruption interruption) {
  if (std::ranges::all_of(requests, &Request::is_finished)) return true;
  if (comm_.is_inherited()) comm_.refuse_use();
  const UseScope in_use(*this);
  const Deadline deadline(limit);
  if (limit_of(clock) && !limit) clock.resume(ordering_);
  for (const RequestPtr& request : requests) {
    // In a halo exchange, the peer of this request may be waiting for a send in another lane.
    constexpr size_t kMostTurns = 32;
    for (size_t turns = ordering_.busy_lanes();
         turns < kMostTurns && ordering_.busy_lanes() > 1 && backend().reaches_host_memory &&
         request->is_outstanding();
         turns += ordering_.busy_lanes())
      advance_all();
    for (bool has_slept = false; !advance(*request); has_slept = true) {
      if (has_slept) interruption == Interruption::kAborts ? check_interrupts() : check_signals();
      check_stall(requests, clock);
      if (request->is_finished()) break;
      if (deadline.has_passed()) return false;
      sleep_on(*request, deadline.slice_ms());
    }
  }
  return true;
}

void RequestQueue::wait(const RequestPtr& request) {
  StallClock clock;
  wait({&request, 1}, clock);
}

uint64_t RequestQueue::watch(Requests requests, nb::object notice, Timeout limit) {
  if (comm_.is_inherited()) comm_.refuse_use();
  const UseScope in_use(*this);
  CompletionThread::instance().start();
  Watch watch{{requests.begin(), requests.end()}, 0, std::move(notice)};
  watch.clock.own_limit = limit;
  const uint64_t id = ++last_watch_;
  for (const RequestPtr& request : requests) {
    if (request->is_finished()) continue;
    ++watch.unfinished;
    request->watches.push_back(id);
    make_urgent(*request);
  }
  if (watch.unfinished == 0) {
    CompletionThread::instance().call_soon(std::move(watch.notice));
  } else {
    if (limit_of(watch.clock)) watch.clock.resume(ordering_);
    if (limit) watches_with_limits_.push_back(id);
    watches_.emplace(id, std::move(watch));
  }
  return id;
}

RequestQueue::Urgency RequestQueue::collect() {
  if (ordering_.is_idle() && !pool_.has_surplus()) return Urgency::kNone;
  const UseScope in_use(*this);
  pool_.trim();
  advance_all();
  // The program may be waiting for the stream by other means, such as torch's.
  if (comm_.monitor()) consult_monitor(ordering_.newest(), /*is_awaited=*/false);
  // Progress for the oldest watch is progress for the others, so of the watches under the
  // communicator's time-out, the oldest expires first.
  std::erase_if(watches_with_limits_, [&](uint64_t id) { return !watches_.contains(id); });
  std::vector<uint64_t> timed = watches_with_limits_;
  const auto oldest =
      std::ranges::find_if(watches_, [](const auto& each) { return !each.second.clock.own_limit; });
  if (oldest != watches_.end()) timed.push_back(oldest->first);
  for (const uint64_t id : timed) {
    if (const auto watch = watches_.find(id); watch != watches_.end())
      check_stall(std::vector(watch->second.requests), watch->second.clock);
  }
  const bool is_urgent = !watches_.empty() || ordering_.has_deferred();
  return needs_polling_ && is_urgent ? Urgency::kPolling : Urgency::kOccasional;
}

std::optional<Failure> RequestQueue::CallbackClock::check(const RequestQueue& queue) {
  // A callback that is in a call, or waits for a call, is timed by that call's own clock.
  const uint64_t progress = Callbacks::ended_count() + queue.ordering_.calls();
  if (std::exchange(progress_, progress) != progress || queue.users_ > 1 ||
      !queue.watches_.empty()) {
    since_ = Clock::now();
    warnings_ = 0;
  }
  const CommState& comm = queue.comm_;
  const double waited = Seconds(Clock::now() - since_).count();
  const char* const cause =
      "a future's callback to return. A callback must not wait for the thread that waits for it";
  if (comm.timeout && waited >= *comm.timeout)
    return comm.own_failure(
        HCCL_E_TIMEOUT, concat("timed out (timeout=", *comm.timeout, " s) waiting for ", cause));
  const char* const setting = std::getenv("HCCL4PY_STALL_WARNING");
  const double first = setting != nullptr && *setting != '\0' ? std::strtod(setting, nullptr) : 60;
  if (first > 0 && waited >= std::ldexp(first, warnings_)) {
    ++warnings_;
    PySys_FormatStderr("hccl4py: rank %u has waited %d s for %s\n", comm.rank,
                       static_cast<int>(waited), cause);
  }
  return std::nullopt;
}

// Ends early if the communicator fails.
void RequestQueue::await_callbacks(const std::function<bool()>& are_over) {
  for (CallbackClock clock; !comm_.failure && !are_over(); advance_all()) {
    CompletionThread::instance().await_change(kSliceMs);
    check_interrupts();
    if (const std::optional<Failure> expired = clock.check(*this)) cancel(*expired);
  }
}

}  // namespace hccl4py
