// A call with nothing else under way, which needs no request: a blocking one, or a small
// asynchronous one that turns out to end at once.
#include <algorithm>

#include "comm/communicator.h"
#include "queue/completion_thread.h"
#include "queue/placement.h"
#include "queue/work.h"

namespace hccl4py {
namespace {

bool is_tensor(const Operand& operand) { return operand.array.kind == Array::Kind::kTensor; }

std::vector<MemoryHold> hold_tensors(Operands operands) {
  std::vector<MemoryHold> holds;
  for (Operand& operand : operands) {
    if (is_tensor(operand)) holds.emplace_back(operand.array, operand.is_written);
  }
  return holds;
}

bool are_small(Operands operands) {
  constexpr size_t kMostBytes = 4096;
  return std::ranges::none_of(
      operands, [](const Operand& each) { return each.array && each.array.bytes() > kMostBytes; });
}

// Polls for a few microseconds with the GIL held, which costs less than holding the memory.
bool ends_at_once(aclrtStream stream) {
  constexpr int kPolls = 64;
  aclrtStreamStatus status = ACL_STREAM_STATUS_NOT_READY;
  for (int i = 0; i < kPolls && status != ACL_STREAM_STATUS_COMPLETE; ++i)
    the_library.aclrtStreamQuery(stream, &status);
  return status == ACL_STREAM_STATUS_COMPLETE;
}

}  // namespace

bool Communicator::is_free_for(Operands operands) const {
  const auto is_plain = [&](const Operand& operand) {
    const Array& array = operand.array;
    return !array.layout && !operand.must_stage &&
           (!array.device || (array.kind == Array::Kind::kDeviceArray && *array.device == device_));
  };
  return !the_library.needs_device_memory && ordering_.is_idle() && direct_ == nullptr &&
         std::ranges::all_of(operands, is_plain);
}

bool Communicator::runs_directly(Operands operands, Mode mode) const {
  return mode.blocks() && is_free_for(operands);
}

bool Communicator::is_eager(LaneId lane, Operands operands, Mode mode) {
  if (!mode.is_async || !mode.stream.is_none() || the_library.needs_device_memory ||
      !are_small(operands))
    return false;
  if (!ordering_.is_idle()) {
    check_usable();
    const UseScope in_use(*this);
    if (const auto& queued = ordering_.lane(lane).requests; queued.size() == 1)
      advance(*RequestPtr(queued.front()));
  }
  return is_free_for(operands);
}

// Launches it, and runs `action` while other threads can find it. That must end or promote it.
template <class Action>
void Communicator::with_direct_call(DirectCall& call, const Launch& launch, const Action& action) {
  const bool has_tensors = std::ranges::any_of(call.operands, is_tensor);
  if (has_tensors && has_other_threads()) {
    for (Operand& operand : call.operands) require_storage(operand.array);
  }
  try {
    launch(call.operands.data(), handle_->pointer, call.lane.stream.get());
  } catch (const PartialRefusal& failure) {
    call.has_failed = true;
    return cancel(failure);
  }
  direct_ = &call;
  try {
    if (has_tensors) bump_versions(tensors_written_by(call.operands));
    action();
  } catch (const Failure& failure) {
    if (direct_ == &call) direct_ = nullptr;
    call.has_failed = true;
    cancel(failure);
  } catch (...) {
    // The operands are about to go, so the call must.
    if (direct_ == &call) direct_ = nullptr;
    cancel(own_failure(HCCL_E_UNAVAIL,
                       "an earlier call was interrupted, which aborted the communicator"));
    throw;
  }
}

// The common case, with no allocation. A call that outlasts one slice, or that another thread comes
// upon, is promoted to a request.
nb::object Communicator::run_directly(LaneId lane, Operands operands, nb::handle result,
                                      const Launch& launch) {
  check_usable();
  const UseScope in_use(*this);
  DirectCall call{ordering_.lane(lane), operands};
  std::vector<MemoryHold> holds;
  with_direct_call(call, launch, [&] {
    const WaitTarget target{call.lane.stream.get()};
    const bool has_tensors = std::ranges::any_of(operands, is_tensor);
    // A torch.multiprocessing queue moves a tensor's memory from a thread of its own.
    const bool memory_may_move = has_tensors && has_other_threads();
    const bool keeps_gil = memory_may_move && are_small(operands) && ends_at_once(target.stream);
    if (memory_may_move && !keeps_gil) holds = hold_tensors(operands);
    const bool is_over = [&] {
      const WithoutGil released(!keeps_gil);
      return target.wait_slice();
    }();
    if (direct_ == &call && is_over) direct_ = nullptr;
    if (direct_ == &call) promote_direct_call();
    if (call.request && has_tensors && holds.empty()) holds = hold_tensors(operands);
  });
  if (call.has_failed) [[unlikely]]
    refuse_use();
  if (call.request) [[unlikely]] {
    wait(call.request);
    check_succeeded({&call.request, 1});
  }
  for (const MemoryHold& hold : holds) hold.deliver();
  return nb::borrow(result);
}

// Ranks in step finish a small call in less time than a request takes to make.
nb::object Communicator::run_eagerly(LaneId lane, Operands operands, nb::handle result,
                                     const Launch& launch) {
  check_usable();
  const UseScope in_use(*this);
  Work work{nb::find(*this), nb::borrow(result), lane};
  DirectCall call{ordering_.lane(lane), operands};
  std::vector<MemoryHold> holds;
  with_direct_call(call, launch, [&] {
    const WaitTarget target{call.lane.stream.get()};
    if (direct_ == &call && ends_at_once(target.stream) && target.wait_slice()) {
      direct_ = nullptr;
      return;
    }
    for (Operand& operand : operands) {
      if (operand.array) holds.emplace_back(operand.array, operand.is_written);
    }
    if (direct_ == &call) promote_direct_call();
  });
  if (call.has_failed) {
    // Like any failure of a queued call, it is for the wait to raise.
    call.request = std::make_shared<Request>();
    call.request->state = Request::State::kFailed;
  } else if (call.request && call.request->is_outstanding()) {
    call.request->operands.assign(std::make_move_iterator(operands.begin()),
                                  std::make_move_iterator(operands.end()));
    call.request->holds = std::exchange(holds, {});
    CompletionThread::instance().add(*this);
  }
  for (const MemoryHold& hold : holds) hold.deliver();
  if (call.request) work.requests.push_back(std::move(call.request));
  return nb::cast(std::move(work));
}

// Its thread still has the operands.
void Communicator::promote_direct_call() {
  const auto request = std::make_shared<Request>();
  request->lane = &direct_->lane;
  request->stream = direct_->lane.stream.get();
  request->add_uses(direct_->operands);
  request->event = record_event(request->stream);
  request->state = Request::State::kLaunched;
  ordering_.add(request);
  std::exchange(direct_, nullptr)->request = request;
}

}  // namespace hccl4py
