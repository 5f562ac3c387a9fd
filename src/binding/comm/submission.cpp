// The start of a call: the direct path, or a request that is launched now or deferred.
#include <algorithm>

#include "comm/communicator.h"
#include "comm/completion_thread.h"
#include "comm/work.h"
#include "hooks.h"

namespace hccl4py {
namespace {

void check_reachable(const Array& on_device) {
  if (!the_library.is_engine() || on_device.bytes() == 0) return;
  aclrtPtrAttributes attributes{};
  the_library.aclrtPointerGetAttributes(on_device.data, &attributes);
  if (attributes.location.type != ACL_MEM_LOCATION_TYPE_DEVICE) {
    raise(PyExc_ValueError, on_device.name,
          " is on an NPU, but the back end is the host engine; unset HCCL4PY_BACKEND, or move it "
          "to the CPU");
  }
}

bool is_tensor(const Operand& operand) { return operand.array.kind == Array::Kind::kTensor; }

// A blocking call's caller cannot resize anything, and only torch moves memory behind its back.
bool needs_hold(const Operand& operand, bool is_blocking) {
  return operand.array && (!is_blocking || is_tensor(operand));
}

std::vector<MemoryHold> hold_tensors(Operands operands) {
  std::vector<MemoryHold> holds;
  for (Operand& operand : operands) {
    if (needs_hold(operand, true)) holds.emplace_back(operand.array, operand.is_written);
  }
  return holds;
}

void add_uses(Operands operands, std::vector<MemoryUse>& uses) {
  for (const Operand& operand : operands) {
    const std::byte* const data = operand.array.data;
    operand.for_each_range([&](ByteRange range) {
      uses.push_back({data + range.offset, data + range.offset + range.bytes, operand.is_written});
    });
  }
}

// Polls for a few microseconds with the GIL held, which costs less than holding a tensor's memory.
bool ends_at_once(aclrtStream stream, Operands operands) {
  constexpr size_t kMostBytes = 4096;
  constexpr int kPolls = 64;
  if (std::ranges::any_of(operands, [](const Operand& each) {
        return each.array && each.array.bytes() > kMostBytes;
      }))
    return false;
  aclrtStreamStatus status = ACL_STREAM_STATUS_NOT_READY;
  for (int i = 0; i < kPolls && status != ACL_STREAM_STATUS_COMPLETE; ++i)
    the_library.aclrtStreamQuery(stream, &status);
  return status == ACL_STREAM_STATUS_COMPLETE;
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

bool Communicator::runs_directly(Operands operands, Mode mode) const {
  const auto is_plain = [&](const Operand& operand) {
    const Array& array = operand.array;
    return operand.divisor == 1 &&
           (!array.device || (array.kind == Array::Kind::kDeviceArray && *array.device == device_));
  };
  return mode.blocks() && !the_library.needs_device_memory && ordering_.is_idle() &&
         direct_ == nullptr && std::ranges::all_of(operands, is_plain);
}

// The common case, with no allocation. A call that outlasts one slice, or that another thread comes
// upon, is promoted to a request.
nb::object Communicator::run_directly(LaneId lane, Operands operands, nb::handle result,
                                      const Launch& launch) {
  check_usable();
  const Visit visit(*this);
  DirectCall call{ordering_.lane(lane), operands};
  const WaitTarget target{call.lane.stream.get()};
  const bool has_tensors = std::ranges::any_of(operands, is_tensor);
  // A torch.multiprocessing queue moves a tensor's memory from a thread of its own.
  const bool memory_may_move = has_tensors && has_other_threads();
  if (memory_may_move) {
    for (Operand& operand : operands) operand.array.refresh_address();
  }
  launch(operands.data(), handle_->pointer, target.stream);

  std::vector<MemoryHold> holds;
  direct_ = &call;
  try {
    std::optional<WithoutGil> released;
    if (!memory_may_move) {
      released.emplace();
    } else if (!ends_at_once(target.stream, operands)) {
      holds = hold_tensors(operands);
      released.emplace();
    }
    const bool is_over = target.wait_slice();
    released.reset();
    if (direct_ == &call && is_over) direct_ = nullptr;
    if (direct_ == &call) promote_direct_call();
    if (call.request && has_tensors && holds.empty()) holds = hold_tensors(operands);
  } catch (const Failure& failure) {
    if (direct_ == &call) direct_ = nullptr;
    cancel(failure);
    refuse_use();
  } catch (...) {
    // The operands are about to go, so the call must.
    if (direct_ == &call) direct_ = nullptr;
    cancel(own_failure(HCCL_E_UNAVAIL,
                       "an earlier call was interrupted, which aborted the communicator"));
    throw;
  }
  if (call.request) [[unlikely]] {
    wait(call.request);
    check_succeeded({&call.request, 1});
  }
  for (const MemoryHold& hold : holds) hold.deliver();
  return nb::borrow(result);
}

// Its thread keeps the operands, and waits for the request.
void Communicator::promote_direct_call() {
  const auto request = std::make_shared<Request>();
  request->lane = &direct_->lane;
  request->stream = direct_->lane.stream.get();
  add_uses(direct_->operands, request->uses);
  request->event = record_event(request->stream);
  request->state = Request::State::kLaunched;
  ordering_.add(request);
  std::exchange(direct_, nullptr)->request = request;
}

bool Communicator::takes_whole_batch(Operands operands, Mode mode) const {
  return the_library.needs_device_memory || !mode.stream.is_none() ||
         runs_directly(operands, mode) || std::ranges::any_of(operands, [](const Operand& operand) {
           return operand.array.is_npu_tensor();
         });
}

nb::object Communicator::submit(std::span<Call> calls, nb::handle result, Mode mode) {
  check_usable();
  const Visit visit(*this);
  Work work{nb::find(*this), nb::borrow(result)};
  aclrtStream foreign = foreign_stream(calls, mode);
  nb::object npu_average;
  for (Call& call : calls) {
    for (Operand& operand : call.operands) {
      if (operand.array.is_npu_tensor() && std::exchange(operand.divisor, 1) != 1)
        npu_average = operand.array.object;
    }
    work.requests.push_back(start(call, foreign, mode));
  }
  if (npu_average) {
    // torch divides on the same stream, and an empty call marks the end of that.
    npu_average.attr("div_")(size_);
    Call nothing{LaneId::kCollectives,
                 {},
                 [](const Operand* /*operands*/, HcclComm /*comm*/, aclrtStream /*stream*/) {}};
    work.requests.push_back(start(nothing, stream_of(nb::none()), mode));
  }
  return mode.blocks() ? work.wait() : nb::cast(std::move(work));
}

// The caller's stream, torch's for NPU tensors, or else null. Also refuses arrays that cannot go
// there.
aclrtStream Communicator::foreign_stream(std::span<const Call> calls, Mode mode) const {
  const bool is_given = !mode.stream.is_none();
  bool has_npu_tensor = false;
  for (const Call& call : calls) {
    for (const Operand& operand : call.operands) {
      const Array& array = operand.array;
      if (array.device) {
        if (*array.device != device_) {
          raise(PyExc_ValueError, array.name, " is on device ", *array.device,
                ", but this communicator is on device ", device_, "; move it there");
        }
        if (array.kind != Array::Kind::kDeviceArray) check_reachable(array);
        has_npu_tensor |= array.is_npu_tensor();
      } else if (is_given && array && the_library.needs_device_memory) {
        raise(PyExc_ValueError, array.name,
              " is in host memory, and would need staging, which stream= does not allow; use "
              "comm.empty or an NPU tensor");
      }
      if (is_given && operand.divisor != 1) {
        raise(PyExc_ValueError,
              "op='avg' cannot be used with stream=, since its division would not be on that "
              "stream; sum, and divide there");
      }
    }
  }
  return is_given || has_npu_tensor ? stream_of(mode.stream) : nullptr;
}

// None stands for torch's current stream.
aclrtStream Communicator::stream_of(nb::handle given) const {
  void* const stream = to_address(hooks.stream_address(given, device_), "stream");
  if (stream == nullptr) throw own_failure(HCCL_E_PTR, "stream is null");
  return stream;
}

RequestPtr Communicator::start(Call& call, aclrtStream foreign, Mode mode) {
  const auto request = std::make_shared<Request>();
  request->has_host_work = std::ranges::any_of(call.operands, needs_host_work);
  for (Operand& operand : call.operands) {
    if (!needs_hold(operand, mode.blocks())) continue;
    const Array& array = operand.array;
    // Results for the tensor's former memory reach the present one only as their calls finish.
    if (const ptrdiff_t shift =
            request->holds.emplace_back(operand.array, operand.is_written).shift()) {
      request->uses.push_back({array.data - shift, array.data - shift + array.bytes(), false});
      request->has_host_work = true;
    }
  }
  add_uses(call.operands, request->uses);
  request->operands.assign(std::make_move_iterator(call.operands.begin()),
                           std::make_move_iterator(call.operands.end()));
  request->launch = std::move(call.launch);
  request->lane = &ordering_.lane(call.lane);
  request->stream = foreign != nullptr ? foreign : request->lane->stream.get();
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
    earlier = ordering_.what_defers(*request);
    // The owner of a stream expects the call to be on it when this returns.
    if (earlier && foreign != nullptr) continue;
    if (!earlier) refusal = launch(*request);
    if (earlier || request->event) ordering_.add(request);
    break;
  }
  if (!mode.blocks() || refusal || !request->event) CompletionThread::instance().look_after(*this);
  for (const Prerequisite& each : request->prerequisites) {
    if (each.must_finish) make_urgent(*each.request);
  }
  // Another thread may have closed it during the launch.
  if (is_aborted_ || state_ == State::kClosed)
    cancel(own_failure(HCCL_E_UNAVAIL, "the communicator was aborted"));
  if (refusal) {
    // Its uploads may go on, but need only their buffers.
    if (!may_still_run_)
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
// then still usable, and the request has an event only if its uploads are under way.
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
      std::optional<WithoutGil> released;
      if (the_library.needs_device_memory) released.emplace();
      for (const SharedEvent& earlier : awaited)
        call(the_library.aclrtStreamWaitEvent, request.stream, earlier.get());
      queue_uploads(request.operands, request.stream);
      request.launch(request.operands.data(), comm, request.stream);
    } catch (const Failure& failure) {
      refusal = failure;
    }
    if (!refusal) queue_downloads(request.operands, request.stream);
    if (!refusal || !request.buffers.empty()) event = record_event(request.stream);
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
