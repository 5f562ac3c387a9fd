// The start of a call: a request, which is launched now or deferred.
#include <algorithm>

#include "comm/communicator.h"
#include "hooks.h"
#include "queue/completion_thread.h"
#include "queue/placement.h"
#include "queue/work.h"

namespace hccl4py {
namespace {

// A blocking call's caller cannot resize anything, and only torch moves memory behind its back.
// A staged tensor is found afresh when it is copied, which is enough for a call that is alone.
bool needs_hold(const Operand& operand, bool is_blocking, bool is_alone) {
  if (operand.array.kind != Array::Kind::kTensor) return operand.array && !is_blocking;
  return !(is_blocking && is_alone && is_staged(operand));
}

void hold(Request& request, Operand& operand) {
  const MemoryHold& hold =
      request.holds.emplace_back(operand.array, operand.is_written && !is_staged(operand));
  operand.is_held = hold.keeps_address();
  // Results for the tensor's former memory reach the present one only as their calls finish.
  if (const ptrdiff_t shift = hold.shift()) {
    const Region region = operand.array.region();
    request.uses.push_back({{region.begin - shift, region.end - shift}, operand.is_written});
    request.has_host_work = true;
  }
}

}  // namespace

// Keeps launches in the order of the calls. The host engine never blocks in one, so there the GIL
// does that. A chip may, so there the GIL is released, and this is the device's mutex.
// No Python code may run under it.
class Communicator::LaunchLock {
 public:
  explicit LaunchLock(const Communicator& communicator) {
    if (!the_library.needs_device_memory) return;
    lock_ = std::unique_lock(queuing_mutex(communicator.device_), std::try_to_lock);
    if (lock_) return;
    const WithoutGil released;
    lock_.lock();
  }

 private:
  std::unique_lock<std::mutex> lock_;
};

bool Communicator::takes_whole_batch(Operands operands, Mode mode) const {
  return the_library.needs_device_memory || !mode.stream.is_none() ||
         runs_directly(operands, mode) || has_npu_tensor(operands);
}

nb::object Communicator::submit(std::span<Call> calls, nb::handle result, Mode mode) {
  check_usable();
  if (the_library.needs_device_memory) {
    // torch_npu's own collectives may still be in its queue, and must reach HCCL first. It caches
    // the device that it finds, so the thread must have one, and the one that it will keep.
    {
      const ContextScope stays_if_there_was_none(context_);
    }
    hooks.drain_torch_npu(device_);
    check_usable();
  }
  const UseScope in_use(*this);
  Work work{nb::find(*this), nb::borrow(result),
            calls.empty() ? LaneId::kBatches : ordering_.lane(calls.front().lane).id};
  bool has_own_stream = mode.stream.is_none();
  for (const Call& call : calls) check_placement(call.operands, device_, !mode.stream.is_none());
  NpuStaging npu_staging;
  for (const Call& call : calls) {
    if (!has_npu_tensor(call.operands)) continue;
    has_own_stream = false;
    npu_staging.stage(call.operands);
  }
  aclrtStream foreign = has_own_stream ? nullptr : stream_of(mode.stream);
  if (foreign != nullptr && is_being_captured(foreign)) {
    capture(calls, foreign);
    npu_staging.deliver();
    return mode.blocks() ? work.result : nb::cast(std::move(work));
  }
  for (Call& call : calls) {
    const nb::list written = tensors_written_by(call.operands);
    work.requests.push_back(start(call, foreign, mode));
    bump_versions(written);
  }
  if (npu_staging.deliver()) {
    // An empty call marks the end of what torch has queued.
    Call nothing{LaneId::kCollectives,
                 {},
                 [](const Operand* /*operands*/, HcclComm /*comm*/, aclrtStream /*stream*/) {}};
    work.requests.push_back(start(nothing, stream_of(nb::none()), mode));
  }
  return mode.blocks() ? work.wait() : nb::cast(std::move(work));
}

// None stands for torch's current stream.
aclrtStream Communicator::stream_of(nb::handle given) const {
  void* const stream = to_address(hooks.stream_address(given, device_), "stream");
  if (stream == nullptr) throw own_failure(HCCL_E_PTR, "stream is null");
  return stream;
}

// Nothing runs now, so there is nothing to wait for. Whoever replays the graph keeps the arrays.
void Communicator::capture(std::span<Call> calls, aclrtStream stream) {
  if (!ordering_.is_idle())
    raise(PyExc_ValueError,
          "the stream is being captured in a graph; wait for the earlier calls first");
  for (Call& call : calls) {
    for (Operand& operand : call.operands) {
      operand.is_truth = false;
      if (is_staged(operand) || operand.scratch_bytes != 0) {
        raise(PyExc_ValueError,
              "the stream is being captured in a graph, which cannot hold a call "
              "that needs a copy through the host, or memory of its own");
      }
    }
  }
  for (Call& call : calls) {
    bump_versions(tensors_written_by(call.operands));
    HcclComm comm = handle_->pointer;
    const LaunchLock lock(*this);
    const WithoutGil released;
    call.launch(call.operands.data(), comm, stream);
  }
}

RequestPtr Communicator::start(Call& call, aclrtStream foreign, Mode mode) {
  const auto request = std::make_shared<Request>();
  for (Operand& operand : call.operands) {
    // There can be no staging on the caller's stream, so its truth values must be 0 or 1.
    operand.is_truth &= mode.stream.is_none();
  }
  request->has_host_work = std::ranges::any_of(call.operands, is_staged);
  for (Operand& operand : call.operands) {
    if (needs_hold(operand, mode.blocks(), ordering_.is_idle())) hold(*request, operand);
  }
  request->add_uses(call.operands);
  request->operands.assign(std::make_move_iterator(call.operands.begin()),
                           std::make_move_iterator(call.operands.end()));
  request->launch = std::move(call.launch);
  request->lane = &ordering_.lane(call.lane);
  request->stream = foreign;
  request->is_stream_foreign = foreign != nullptr;
  request->is_stream_given = !mode.stream.is_none();
  // So that a program which never waits does not pile up arrays.
  if (!request->lane->requests.empty()) advance(*RequestPtr(request->lane->requests.back()));
  if (the_library.needs_device_memory) await_launches_on_device();

  std::optional<Failure> refusal;
  for (RequestPtr earlier;; wait(Ordering::obstacle_of(*earlier))) {
    const LaunchLock lock(*this);
    if (direct_ != nullptr) promote_direct_call();
    check_usable();
    ordering_.find_prerequisites(*request);
    if (foreign == nullptr) Ordering::choose_stream(*request);
    earlier = ordering_.what_defers(*request);
    // The owner of a stream expects the call to be on it when this returns.
    if (earlier && foreign != nullptr) continue;
    if (!earlier) refusal = launch(*request);
    if (earlier || request->event) ordering_.add(request);
    break;
  }
  if (!mode.blocks() || refusal || !request->event) CompletionThread::instance().add(*this);
  for (const Prerequisite& each : request->prerequisites) {
    if (each.must_finish) make_urgent(*each.request);
  }
  // Another thread may have closed it during the launch.
  if (is_aborted_ || state_ == State::kClosed)
    cancel(own_failure(HCCL_E_UNAVAIL, "the communicator was aborted"));
  if (refusal) {
    // Its uploads may go on, but need only their buffers.
    if (!may_still_run_ && !request->is_queued_in_part)
      std::ignore =
          std::pair(std::exchange(request->operands, {}), std::exchange(request->holds, {}));
    throw Failure(*refusal);
  }
  return request;
}

// HCCL wants the calls of all communicators on a device launched in the same order on every rank.
void Communicator::await_launches_on_device() {
  for (const nb::object& object : CompletionThread::instance().communicators()) {
    auto& other = nb::cast<Communicator&>(object);
    if (&other == this || other.device_ != device_) continue;
    while (other.ordering_.has_deferred())
      other.wait(Ordering::obstacle_of(*other.ordering_.newest().front()));
  }
}

// Needs the LaunchLock. Returns the library's refusal, if it refuses the call: the communicator is
// then still usable, and the request has an event only if some of it is under way.
std::optional<Failure> Communicator::launch(Request& request) {
  std::vector<SharedEvent> awaited;
  const auto follow = [&](const Request* earlier) {
    if (earlier != nullptr && earlier->event && earlier->stream != request.stream)
      awaited.push_back(earlier->event);
  };
  follow(request.lane->last_launched());
  for (const Prerequisite& each : request.prerequisites) follow(each.request.get());

  HcclComm comm = handle_->pointer;
  std::optional<Failure> refusal;
  SharedEvent event;
  request.state = Request::State::kLaunching;
  try {
    try {
      stage(request.operands, pool_, request.buffers);
      const WithoutGil released(the_library.needs_device_memory);
      for (const SharedEvent& earlier : awaited)
        call(the_library.aclrtStreamWaitEvent, request.stream, earlier.get());
      queue_uploads(request.buffers, request.stream);
      request.launch(request.operands.data(), comm, request.stream);
    } catch (const PartialRefusal& failure) {
      refusal = failure;
      request.is_queued_in_part = true;
    } catch (const Failure& failure) {
      refusal = failure;
    }
    if (!refusal) queue_downloads(request.buffers, request.stream);
    if (!refusal || request.is_queued_in_part || !request.buffers.empty())
      event = record_event(request.stream);
  } catch (const Failure& failure) {
    // Queued in part, and with no event to say when it is over.
    note_failure(failure);
    is_aborted_ = true;
    may_still_run_ |= !abort_stream(request.stream);
    if (may_still_run_) keep_for_ever(request.shared_from_this());
    refusal = failure_;
  }
  request.event = std::move(event);
  request.state = Request::State::kLaunched;
  if (refusal) {
    for (Operand& operand : request.operands) operand.is_written = false;
  }
  return refusal;
}

// The caller was told that these calls are queued, so a refusal now is a failure.
void Communicator::launch_deferred() {
  while (ordering_.has_deferred() && ordering_.next_to_launch()) {
    RequestPtr next;
    {
      const LaunchLock lock(*this);
      next = ordering_.next_to_launch();
      if (!next) return;
      if (!failure_) {
        if (const std::optional<Failure> refusal = launch(*next)) note_failure(*refusal);
      }
      ordering_.mark_launched(*next);
    }
    CompletionThread::instance().announce_change();
    if (failure_) return cancel(*failure_);
    if (std::exchange(next->is_urgent, false)) make_urgent(*next);
  }
}

// Has the completion thread finish it without delay.
void Communicator::make_urgent(Request& request) {
  if (std::exchange(request.is_urgent, true) || !request.event) return;
  if (the_library.needs_device_memory) return CompletionThread::wake();
  call(the_library.Hccl4pyEventNotify, request.event.get(), CompletionThread::wake);
}

}  // namespace hccl4py
