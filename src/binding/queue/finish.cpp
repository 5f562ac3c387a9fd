// The end of a call. Whoever waits does this work, and the completion thread does it for requests
// that nobody waits for. Every request ends in finish.
#include <algorithm>
#include <set>
#include <tuple>

#include "queue/completion_thread.h"
#include "queue/request_queue.h"

namespace hccl4py {
namespace {

// Lets go of the arrays, but returns the objects that nobody else refers to. Dropping such an
// object runs its finalisers, which may wait for anything, this call included.
std::vector<nb::object> let_go_of(std::vector<Operand> operands) {
  std::vector<nb::object> unreferenced;
  for (Operand& operand : operands) {
    if (!operand.array.members.empty()) operand.array.object.reset();
    for (Array& piece : operand.array.pieces()) {
      std::array objects{std::move(piece.keeper), std::move(piece.object)};
      piece.buffer = {};
      for (nb::object& object : objects) {
        if (object && Py_REFCNT(object.ptr()) == 1) unreferenced.push_back(std::move(object));
      }
    }
  }
  return unreferenced;
}

}  // namespace

// For a request that is over.
void RequestQueue::conclude(Request& request) {
  std::optional<Failure> failure = backend().failure_of_call(
      comm_.pointer(), request.shares_stream(), request.stream_failure, comm_.failure);
  if (const auto monitor = comm_.failure || request.is_refused ? nullptr : comm_.monitor()) {
    if (failure) {
      monitor->explain(*failure, request.twin_position);
    } else {
      monitor->note_finished(request.twin_position);
      failure = monitor->disagreement();
    }
  }
  request.state = Request::State::kDelivering;
  try {
    if (!failure && !request.is_refused) {
      deliver(request.operands);
      for (const MemoryHold& hold : request.holds) hold.deliver();
      if (request.epilogue) call_or_park(request.epilogue);
    }
  } catch (const Failure& undelivered) {
    failure = undelivered;
  } catch (const nb::python_error& error) {
    comm_.note_failure(comm_.own_failure(
        HCCL_E_UNAVAIL,
        "a call's results could not be put in place: " + text_of(nb::repr(error.value()))));
    finish(request, true);
    cancel(*comm_.failure);
    throw;
  }
  if (failure) comm_.note_failure(*failure);
  finish(request, failure.has_value());
}

// The arrays are let go, and only then has the request finished.
void RequestQueue::finish(Request& request, bool is_failure) {
  ordering_.remove(request);
  request.lane.reset();
  request.state = Request::State::kReleasing;
  const bool was_launched = std::exchange(request.event, nullptr) != nullptr;
  request.prerequisites.clear();
  request.prepare = nullptr;
  request.launch = nullptr;
  if (may_still_run_) {
    keep_for_ever(std::tuple(std::move(request.operands), std::move(request.holds),
                             std::move(request.buffers)));
  } else if (is_failure && was_launched && !backend().aborts_cleanly) {
    auto& [operands, holds, buffers] = retained_.emplace_back();
    buffers.swap(request.buffers);
    if (std::ranges::any_of(request.operands,
                            [](const Operand& each) { return each.array.device.has_value(); })) {
      operands.swap(request.operands);
      holds.swap(request.holds);
    }
  }
  pool_.give_back(request.buffers);
  if (pool_.has_surplus()) CompletionThread::instance().add(*this);
  // torch lets other threads run while it frees anything.
  request.holds.clear();
  request.epilogue.reset();
  const std::vector<nb::object> unreferenced = let_go_of(std::move(request.operands));
  request.state = is_failure ? Request::State::kFailed : Request::State::kDone;
  CompletionThread::instance().announce_change();
  // The completion thread gives the notices, since no signal handler can interrupt them there.
  for (const uint64_t id : std::exchange(request.watches, {})) {
    const auto watch = watches_.find(id);
    if (watch == watches_.end() || --watch->second.unfinished != 0) continue;
    CompletionThread::instance().call_soon(std::move(watch->second.notice));
    watches_.erase(watch);
  }
  callbacks_.start_due();
}

// Whether a launched request's event has passed. Never blocks.
bool RequestQueue::is_over(Request& request) {
  if (request.stream_failure) return true;
  try {
    // Only a synchronise reports a failure.
    const WaitTarget event{request.stream, request.event.get()};
    if (!event.is_complete()) return false;
    const auto monitor = comm_.monitor();
    return (!monitor || monitor->has_compared(request.twin_position)) && event.wait_slice(1) &&
           backend().confirm_end(request.stream, request.stream_owner);
  } catch (const Failure& failure) {
    request.stream_failure = failure;
  }
  return true;
}

// Finishes the requests that are over, up to `request`, and says whether `request` has finished.
// Never blocks.
bool RequestQueue::advance(const Request& request) {
  while (request.is_outstanding()) {
    const RequestPtr obstacle = Ordering::obstacle_of(request);
    if (obstacle->state == Request::State::kLaunched && is_over(*obstacle)) {
      conclude(*obstacle);
    } else if (obstacle->state != Request::State::kDeferred || !ordering_.next_to_launch()) {
      break;
    }
    launch_deferred();
  }
  return request.is_finished();
}

void RequestQueue::advance_all() {
  for (const RequestPtr& request : ordering_.newest()) advance(*request);
  callbacks_.start_due();
}

void RequestQueue::cancel(const Failure& reason) {
  // Requests that are already over keep their results.
  if (!comm_.failure) advance_all();
  comm_.note_failure(reason);
  is_aborted_ = true;
  std::vector<RequestPtr> dropped = ordering_.all();
  std::erase_if(dropped, [](const RequestPtr& request) {
    return request->state != Request::State::kDeferred &&
           request->state != Request::State::kLaunched;
  });
  // Marked first, so that no other thread mistakes an aborted request for a completed request.
  for (const RequestPtr& request : dropped) request->state = Request::State::kAborting;
  if (const auto monitor = comm_.monitor(); monitor && !dropped.empty()) monitor->give_up(reason);
  abort_streams(dropped);
  for (const RequestPtr& request : dropped) finish(*request, true);
}

// A chip can only abort a whole stream. The engine can leave other users' work on the stream.
void RequestQueue::abort_streams(Requests dropped) {
  std::set<aclrtStream> whole{ordering_.lane(LaneId::kCollectives).stream.get()};
  std::set<aclrtStream> shared;
  for (const RequestPtr& request : dropped) {
    (request->shares_stream() && backend().aborts_cleanly ? shared : whole).insert(request->stream);
  }
  // The first abort fails the communicator. A call that ran afterwards would fail too, and leave
  // its error on a shared stream for the next synchronise, so the shared streams go first.
  std::vector<aclrtStream> streams(shared.begin(), shared.end());
  streams.insert(streams.end(), whole.begin(), whole.end());
  for (aclrtStream stream : streams) {
    if (comm_.pointer() != nullptr &&
        the_library.Hccl4pyCommAbort(comm_.pointer(), stream) != HCCL_SUCCESS)
      recent_explanation();
  }
  for (aclrtStream stream : whole) may_still_run_ |= !abort_stream(stream);
}

}  // namespace hccl4py
