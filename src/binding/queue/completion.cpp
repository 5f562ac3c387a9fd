// The end of a call. Whoever waits does this work, and the completion thread does it for requests
// that nobody waits for. Every request ends in finish.
#include <algorithm>
#include <set>

#include "comm/communicator.h"
#include "queue/completion_thread.h"

namespace hccl4py {
namespace {

// Lets go of the arrays, except that it returns those which nobody else refers to. Dropping one of
// them runs its finalisers, which may wait for anything, this call included.
std::vector<nb::object> let_go_of(std::vector<Operand> operands) {
  std::vector<nb::object> unreferenced;
  for (Operand& operand : operands) {
    std::array objects{std::move(operand.array.keeper), std::move(operand.array.object)};
    operand.array.buffer = {};
    for (nb::object& object : objects) {
      if (object && Py_REFCNT(object.ptr()) == 1) unreferenced.push_back(std::move(object));
    }
  }
  return unreferenced;
}

}  // namespace

// In this order: the results are put in place, the arrays are let go, and only then has it
// finished.
void Communicator::finish(Request& request, bool is_failure) {
  try {
    if (!is_failure) {
      deliver(request.operands);
      for (const MemoryHold& hold : request.holds) hold.deliver();
    }
  } catch (const Failure& failure) {
    note_failure(failure);
    is_failure = true;
  }
  ordering_.remove(request);
  request.state = Request::State::kReleasing;
  const bool was_launched = std::exchange(request.event, nullptr) != nullptr;
  request.prerequisites.clear();
  request.launch = nullptr;
  if (may_still_run_) {
    keep_for_ever(std::tuple(std::move(request.operands), std::move(request.holds),
                             std::move(request.buffers)));
  } else if (is_failure && was_launched && the_library.needs_device_memory) {
    auto& [operands, holds, buffers] = retained_.emplace_back();
    buffers.swap(request.buffers);
    if (std::ranges::any_of(request.operands,
                            [](const Operand& each) { return each.array.device.has_value(); })) {
      operands.swap(request.operands);
      holds.swap(request.holds);
    }
  }
  pool_.give_back(request.buffers);
  // torch lets other threads run while it frees anything.
  request.holds.clear();
  const std::vector<nb::object> unreferenced = let_go_of(std::move(request.operands));
  request.state = is_failure ? Request::State::kFailed : Request::State::kDone;
  CompletionThread::instance().announce_change();
  notify_watches(request);
}

// The completion thread runs the callbacks, since no signal handler can interrupt them there.
void Communicator::notify_watches(Request& request) {
  for (const uint64_t id : std::exchange(request.watches, {})) {
    const auto watch = watches_.find(id);
    if (watch == watches_.end() || --watch->second.unfinished != 0) continue;
    CompletionThread::instance().call_soon(std::move(watch->second.callback));
    watches_.erase(watch);
  }
}

// Whether a launched request's event has passed. Never blocks.
bool Communicator::is_over(Request& request) {
  if (request.stream_failure) return true;
  try {
    // Only a synchronise reports a failure.
    const WaitTarget event{request.stream, request.event.get()};
    if (!event.is_complete() || !event.wait_slice(1)) return false;
    if (!the_library.needs_device_memory || request.is_stream_given) return true;
    // On Atlas A2 it must be the stream's, unless torch_npu has set the device to stop on a
    // failure. A stream of ours has no later call on it.
    return WaitTarget{request.stream}.wait_slice(0) || request.is_stream_foreign;
  } catch (const Failure& failure) {
    request.stream_failure = failure;
  }
  return true;
}

// For a request that is over. Notes the cause.
bool Communicator::has_failed(Request& request) {
  HcclComm comm = handle_->pointer;
  if (!the_library.needs_device_memory) {
    if (!request.stream_failure) return false;
    // On a stream that others use, the failure may be of their work.
    if (request.is_stream_foreign && request.buffers.empty() && comm != nullptr &&
        !failure_of(comm))
      return false;
  }
  if (request.stream_failure) {
    note_failure(*request.stream_failure);
  } else if (const std::optional<Failure> own = comm != nullptr ? failure_of(comm) : std::nullopt) {
    note_failure(*own);
  }
  return failure_.has_value();
}

// Finishes what is over, up to this request, and says whether that has finished. Never blocks.
bool Communicator::advance(const Request& request) {
  while (request.is_outstanding()) {
    const RequestPtr obstacle = Ordering::obstacle_of(request);
    if (obstacle->state == Request::State::kLaunched && is_over(*obstacle)) {
      finish(*obstacle, has_failed(*obstacle));
    } else if (obstacle->state != Request::State::kDeferred || !ordering_.next_to_launch()) {
      break;
    }
    launch_deferred();
  }
  return request.is_finished();
}

void Communicator::advance_all() {
  for (const RequestPtr& request : ordering_.newest()) advance(*request);
}

// Without the GIL, until the request may have got further.
void Communicator::sleep_on(Request& request, int32_t milliseconds) {
  const RequestPtr obstacle = request.is_outstanding() ? Ordering::obstacle_of(request) : nullptr;
  if (!obstacle || obstacle->state != Request::State::kLaunched)
    return CompletionThread::instance().await_change(milliseconds);
  // Its own event passes last, so one wait then covers all that is before it.
  Request& target = request.state == Request::State::kLaunched ? request : *obstacle;
  const SharedEvent event = target.event;
  try {
    const WaitTarget wait{target.stream, event.get()};
    const WithoutGil released;
    wait.wait_slice(milliseconds);
  } catch (const Failure& failure) {
    target.stream_failure = failure;
  }
}

void Communicator::check_interrupts() {
  try {
    check_signals();
  } catch (const nb::python_error&) {
    cancel(own_failure(HCCL_E_UNAVAIL,
                       "an earlier call was interrupted, which aborted the communicator"));
    is_failure_known_ = true;
    throw;
  }
}

void Communicator::check_stall(Requests requests, StallClock& clock) {
  if (!timeout_ || !clock.has_run_out(ordering_, *timeout_)) return;
  const auto stalled = std::ranges::find_if(requests, &Request::is_outstanding);
  if (stalled == requests.end()) return;
  aclrtStream stream = Ordering::obstacle_of(**stalled)->stream;
  const std::string setting = text_of(nb::str("timeout={:g} s").format(*timeout_));
  // The engine can say who is missing, and tells the other ranks.
  std::optional<Failure> explained;
  if (the_library.Hccl4pyCommExpire(handle_->pointer, stream, setting.c_str()) == HCCL_SUCCESS)
    explained = failure_of(handle_->pointer);
  cancel(explained.value_or(
      own_failure(HCCL_E_TIMEOUT, "the other ranks did not all take part within " + setting)));
}

bool Communicator::poll(Requests requests, StallClock& clock) {
  const auto have_ended = [&] {
    return std::ranges::all_of(requests,
                               [&](const RequestPtr& request) { return advance(*request); });
  };
  if (std::ranges::all_of(requests, &Request::is_finished)) return true;
  if (forks_ != fork_count) refuse_use();
  const UseScope in_use(*this);
  if (have_ended()) return true;
  check_stall(requests, clock);
  return failure_ && have_ended();
}

bool Communicator::wait(Requests requests, StallClock& clock, Timeout limit) {
  if (std::ranges::all_of(requests, &Request::is_finished)) return true;
  if (forks_ != fork_count) refuse_use();
  const UseScope in_use(*this);
  const Deadline deadline(limit);
  if (timeout_ && !limit) clock.resume(ordering_);
  for (const RequestPtr& request : requests) {
    for (bool has_slept = false; !advance(*request); has_slept = true) {
      if (has_slept) check_interrupts();
      check_stall(requests, clock);
      if (request->is_finished()) break;
      if (deadline.has_passed()) return false;
      sleep_on(*request, deadline.slice_ms());
    }
  }
  return true;
}

void Communicator::wait(const RequestPtr& request) {
  StallClock clock;
  wait({&request, 1}, clock);
}

void Communicator::await_writers(Operand operand) {
  Request reader;
  reader.has_host_work = true;
  reader.add_uses({&operand, 1});
  ordering_.find_prerequisites(reader);
  for (const Prerequisite& each : reader.prerequisites) wait(each.request);
}

void Communicator::check_succeeded(Requests requests) const {
  if (std::ranges::any_of(requests, &Request::has_failed)) refuse_use();
}

void Communicator::peek_at_outcome(Requests requests) const {
  if (std::ranges::any_of(requests, &Request::has_failed)) throw Failure(*failure_);
}

uint64_t Communicator::watch(Requests requests, nb::object callback) {
  if (forks_ != fork_count) refuse_use();
  const UseScope in_use(*this);
  CompletionThread::instance().start();
  Watch watch{{requests.begin(), requests.end()}, 0, std::move(callback)};
  const uint64_t id = ++last_watch_;
  for (const RequestPtr& request : requests) {
    if (request->is_finished()) continue;
    ++watch.unfinished;
    request->watches.push_back(id);
    make_urgent(*request);
  }
  if (watch.unfinished == 0) {
    CompletionThread::instance().call_soon(std::move(watch.callback));
  } else {
    if (timeout_) watch.clock.resume(ordering_);
    watches_.emplace(id, std::move(watch));
  }
  return id;
}

Communicator::Urgency Communicator::collect() {
  if (ordering_.is_idle()) return Urgency::kNone;
  const UseScope in_use(*this);
  advance_all();
  // Progress for the oldest watch is progress for the others, so its time runs out first.
  if (timeout_ && !watches_.empty()) {
    Watch& oldest = watches_.begin()->second;
    check_stall(std::vector(oldest.requests), oldest.clock);
  }
  const bool is_urgent = !watches_.empty() || ordering_.has_deferred();
  return the_library.needs_device_memory && is_urgent ? Urgency::kPolling : Urgency::kOccasional;
}

// Fails the communicator. Afterwards nothing that was queued touches a buffer.
void Communicator::cancel(const Failure& reason) {
  // What is over already has succeeded.
  if (!failure_) advance_all();
  note_failure(reason);
  is_aborted_ = true;
  std::vector<RequestPtr> dropped = ordering_.all();
  std::erase_if(dropped, [](const RequestPtr& request) {
    return request->state != Request::State::kDeferred &&
           request->state != Request::State::kLaunched;
  });
  // Taken first, so that no other thread mistakes an aborted request for one that is over.
  for (const RequestPtr& request : dropped) request->state = Request::State::kAborting;
  abort_streams(dropped);
  for (const RequestPtr& request : dropped) finish(*request, true);
}

// A chip can only abort a stream whole. The engine can leave other people's work on it.
void Communicator::abort_streams(Requests dropped) {
  std::set<aclrtStream> whole{ordering_.lane(LaneId::kCollectives).stream.get()};
  std::set<aclrtStream> shared;
  for (const RequestPtr& request : dropped) {
    const bool is_shared =
        request->is_stream_foreign && request->buffers.empty() && !the_library.needs_device_memory;
    (is_shared ? shared : whole).insert(request->stream);
  }
  // The first abort fails the communicator. A call that ran after it would fail too, and leave its
  // error on a shared stream for the next synchronise, so those go first.
  std::vector<aclrtStream> streams(shared.begin(), shared.end());
  streams.insert(streams.end(), whole.begin(), whole.end());
  for (aclrtStream stream : streams) {
    if (handle_->pointer != nullptr &&
        the_library.Hccl4pyCommAbort(handle_->pointer, stream) != HCCL_SUCCESS)
      recent_explanation();
  }
  for (aclrtStream stream : whole) may_still_run_ |= !abort_stream(stream);
}

}  // namespace hccl4py
