// The start of a call: a request, which is launched now or deferred.
#include <algorithm>
#include <tuple>

#include "hooks.h"
#include "queue/completion_thread.h"
#include "queue/placement.h"
#include "queue/work.h"

namespace hccl4py {

bool RequestQueue::takes_whole_batch(Operands operands, const Mode& mode) const {
  return backend().has_one_order || !mode.stream.is_none() ||
         (!mode.is_async && !comm_.selects_by_tag && is_free_for(operands, mode)) ||
         has_npu_tensor(operands);
}

nb::object RequestQueue::submit(std::span<Call> calls, nb::handle result, const Mode& mode) {
  comm_.check_usable();
  backend().before_call(comm_.context, comm_.device);
  comm_.check_usable();
  const UseScope in_use(*this);
  StreamOwner owner = mode.stream.is_none() ? StreamOwner::kQueue : StreamOwner::kCaller;
  for (const Call& call : calls)
    check_placement(call.operands, comm_.device, !mode.stream.is_none());
  if (backend().has_one_order) await_turn_on_device();
  NpuStaging npu_staging;
  for (const Call& call : calls) {
    if (!has_npu_tensor(call.operands)) continue;
    if (owner == StreamOwner::kQueue) owner = StreamOwner::kTorch;
    npu_staging.stage(call.operands);
  }
  aclrtStream foreign = owner == StreamOwner::kQueue ? nullptr : stream_of(mode.stream);
  Work work{*this, nb::borrow(comm_.object), nb::borrow(result)};
  const auto queue = [&](Call& call, aclrtStream stream) {
    const nb::list written = tensors_written_by(call.operands);
    const RequestPtr request =
        make_request(call, mode, &call == &calls.back() ? mode.epilogue : nb::handle());
    request->stream = stream;
    request->stream_owner = owner;
    start(request, mode.blocks());
    work.requests.push_back(request);
    bump_versions(written);
  };
  if (foreign != nullptr && is_being_captured(foreign)) {
    capture(calls, foreign);
    npu_staging.deliver();
  } else {
    for (Call& call : calls) queue(call, foreign);
    // An empty call marks the end of what torch has queued.
    Call nothing{LaneId::kCollectives,
                 {},
                 [](const Operand* /*operands*/, HcclComm /*comm*/, aclrtStream /*stream*/) {}};
    if (npu_staging.deliver()) queue(nothing, stream_of(nb::none()));
  }
  work.id = ordering_.count_call(calls.empty() ? LaneId::kBatches : calls.front().lane);
  return mode.blocks() ? work.wait() : nb::cast(std::move(work));
}

void RequestQueue::await_receives_into(nb::handle array) {
  if (std::ranges::none_of(ordering_.newest(), &Request::is_receive)) return;
  const UseScope in_use(*this);
  Operand operand(array, "an item", Role::kInput);
  Request reader;
  reader.add_uses({&operand, 1});
  ordering_.find_prerequisites(reader);
  for (const Prerequisite& each : reader.prerequisites) wait(each.request);
  comm_.check_usable();
}

// None stands for torch's current stream.
aclrtStream RequestQueue::stream_of(nb::handle given) const {
  void* const stream = to_address(hooks.stream_address(given, comm_.device), "stream");
  if (stream == nullptr) throw comm_.own_failure(HCCL_E_PTR, "stream is null");
  return stream;
}

// Nothing runs now, so there is nothing to wait for. Whoever replays the graph keeps the arrays.
void RequestQueue::capture(std::span<Call> calls, aclrtStream stream) {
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
  Monitor::stop(comm_.pointer(), "it cannot follow calls in a captured graph");
  for (Call& call : calls) {
    bump_versions(tensors_written_by(call.operands));
    HcclComm comm = comm_.pointer();
    const auto lock = backend().lock_launches(comm_.device);
    const WithoutGil released;
    call.launch(call.operands.data(), comm, stream);
  }
}

RequestPtr RequestQueue::make_request(Call& call, const Mode& mode, nb::handle epilogue) {
  const auto request = std::make_shared<Request>();
  // There can be no staging on the caller's stream, so its truth values must be 0 or 1.
  for (Operand& operand : call.operands) operand.is_truth &= mode.stream.is_none();
  // A staged tensor's address is looked up again at each copy. So a blocking call needs no holds if
  // all its arrays are staged and no other request is outstanding.
  const auto is_copied = [](const Operand& operand) {
    return !operand.array || is_staged(operand);
  };
  if (!(mode.blocks() && ordering_.is_idle() && std::ranges::all_of(call.operands, is_copied))) {
    const HeldFor purpose = mode.blocks()           ? HeldFor::kBlockingCall
                            : mode.stream.is_none() ? HeldFor::kQueuedCall
                                                    : HeldFor::kQueuedInPlace;
    request->holds = hold_memory(call.operands, purpose, comm_.holds_tensors);
  }
  request->add_uses(call.operands);
  request->has_host_work = epilogue || std::ranges::any_of(call.operands, is_staged);
  for (const MemoryHold& hold : request->holds) {
    // Results written to a moved tensor's former memory reach its present memory only as their
    // calls finish.
    if (hold.former_region()) request->uses.push_back({*hold.former_region(), true});
    request->has_host_work |= hold.former_region().has_value();
  }
  if (epilogue) {
    request->epilogue = epilogue[0];
    for (const nb::handle array : nb::object(epilogue[1])) {
      Operand written(array, "out", Role::kOutput);
      request->add_uses({&written, 1});
    }
  }
  request->operands.assign(std::make_move_iterator(call.operands.begin()),
                           std::make_move_iterator(call.operands.end()));
  request->launch = std::move(call.launch);
  request->prepare = std::move(call.prepare);
  request->lane = ordering_.lane(call.lane).shared_from_this();
  request->is_receive = is_receive_lane(call.lane);
  request->is_from_callback = Callbacks::is_inside_one();
  return request;
}

void RequestQueue::start(const RequestPtr& request, bool blocks) {
  const bool is_foreign = request->stream_owner != StreamOwner::kQueue;
  // So that a program which never waits does not pile up arrays.
  if (!request->lane->requests.empty()) advance(*RequestPtr(request->lane->requests.back()));

  std::optional<Failure> refusal;
  for (RequestPtr earlier;; wait(Ordering::obstacle_of(*earlier))) {
    const auto lock = backend().lock_launches(comm_.device);
    if (direct_ != nullptr) promote_direct_call();
    comm_.check_usable();
    ordering_.find_prerequisites(*request);
    if (request->prepare && !request->lane->requests.empty())
      request->prerequisites.push_back({request->lane->requests.back(), true});
    if (!is_foreign) Ordering::choose_stream(*request);
    earlier = ordering_.what_defers(*request);
    // The owner of a stream expects the call to be on it when this returns.
    if (earlier && is_foreign) continue;
    if (!earlier) refusal = launch(*request, lock.owns_lock());
    if (earlier || request->event) ordering_.add(request);
    break;
  }
  if (!blocks || refusal || !request->event) CompletionThread::instance().add(*this);
  for (const Prerequisite& each : request->prerequisites) {
    if (each.must_finish) make_urgent(*each.request);
  }
  // Another thread may have closed the communicator during the launch.
  if (is_aborted_ || comm_.is_closed)
    cancel(comm_.own_failure(HCCL_E_UNAVAIL, "the communicator was aborted"));
  if (refusal) {
    // The refused call's uploads may go on, but they need only the staging buffers.
    if (!may_still_run_ && !request->is_queued_in_part)
      std::ignore =
          std::pair(std::exchange(request->operands, {}), std::exchange(request->holds, {}));
    // A refusal leaves the communicator usable, unless the ranks have disagreed.
    if (const auto monitor = comm_.monitor()) {
      if (const std::optional<Failure> disagreement = monitor->disagreement())
        cancel(*disagreement);
    }
    if (comm_.failure) comm_.refuse_use();
    throw Failure(*refusal);
  }
}

// HCCL wants the calls of all communicators on a device launched in the same order on every rank.
// So a call follows the calls that earlier callbacks may make, and the deferred calls of other
// communicators.
void RequestQueue::await_turn_on_device() {
  await_callbacks([&] { return callbacks_.is_turn_of_caller(); });
  for (const auto& [other, owner] : CompletionThread::instance().queues()) {
    if (other == this || other->comm_.device != comm_.device) continue;
    while (other->ordering_.has_deferred())
      other->wait(Ordering::obstacle_of(*other->ordering_.newest().front()));
  }
}

// Needs the back end's lock on launches. Returns the library's refusal, if it refuses the call: the
// communicator is then still usable, and the request has an event only if some of it is under way.
std::optional<Failure> RequestQueue::launch(Request& request, bool releases_gil) {
  std::vector<SharedEvent> awaited;
  const auto follow = [&](const Request* earlier) {
    if (earlier != nullptr && earlier->event && earlier->stream != request.stream)
      awaited.push_back(earlier->event);
  };
  follow(request.lane->last_launched());
  for (const Prerequisite& each : request.prerequisites) follow(each.request.get());

  HcclComm comm = comm_.pointer();
  std::optional<Failure> refusal;
  SharedEvent event;
  request.state = Request::State::kLaunching;
  try {
    try {
      if (request.prepare) std::exchange(request.prepare, nullptr)(request.operands);
      stage(request.operands, pool_, request.buffers);
      const WithoutGil released(releases_gil);
      for (const SharedEvent& earlier : awaited)
        call(the_library.aclrtStreamWaitEvent, request.stream, earlier.get());
      queue_copies(request.buffers, ACL_MEMCPY_HOST_TO_DEVICE, request.stream);
      request.launch(request.operands.data(), comm, request.stream);
    } catch (const PartialRefusal& failure) {
      refusal = failure;
      request.is_queued_in_part = true;
    } catch (const Failure& failure) {
      refusal = failure;
    }
    if (!refusal) queue_copies(request.buffers, ACL_MEMCPY_DEVICE_TO_HOST, request.stream);
    if (!refusal || request.is_queued_in_part || !request.buffers.empty())
      event = record_event(request.stream);
  } catch (const Failure& failure) {
    // Part of the call may be queued, with no event to say when that part is over.
    comm_.note_failure(failure);
    is_aborted_ = true;
    may_still_run_ |= !abort_stream(request.stream);
    if (may_still_run_) keep_for_ever(request.shared_from_this());
    refusal = comm_.failure;
  }
  if (const auto monitor = comm_.monitor()) request.twin_position = monitor->position();
  request.event = std::move(event);
  request.state = Request::State::kLaunched;
  request.is_refused = refusal.has_value();
  return refusal;
}

// The caller was told that these calls are queued, so a refusal now is a failure.
void RequestQueue::launch_deferred() {
  while (ordering_.has_deferred() && ordering_.next_to_launch()) {
    RequestPtr next;
    {
      const auto lock = backend().lock_launches(comm_.device);
      next = ordering_.next_to_launch();
      if (!next) return;
      if (!comm_.failure) {
        if (const std::optional<Failure> refusal = launch(*next, lock.owns_lock()))
          comm_.note_failure(*refusal);
      }
      ordering_.mark_launched(*next);
    }
    CompletionThread::instance().announce_change();
    if (comm_.failure) return cancel(*comm_.failure);
    if (std::exchange(next->is_urgent, false)) make_urgent(*next);
  }
}

// Has the completion thread finish the request as soon as its event passes.
void RequestQueue::make_urgent(Request& request) {
  if (std::exchange(request.is_urgent, true) || !request.event) return;
  if (backend().notify(request.event.get(), CompletionThread::wake)) return;
  needs_polling_ = true;
  CompletionThread::wake();
}

}  // namespace hccl4py
