// The queue's fast path. A call with nothing else under way needs no request if it blocks, or if it
// is small and turns out to end at once. A call that takes longer, or during which another thread
// uses the queue, is *promoted* to a request.
#include <algorithm>

#include "queue/completion_thread.h"
#include "queue/placement.h"
#include "queue/work.h"

namespace hccl4py {
namespace {

bool is_tensor(const Operand& operand) { return operand.array.kind == Array::Kind::kTensor; }

bool is_small(const Operand& operand) {
  constexpr size_t kMostBytes = 4096;
  return !operand.array || operand.array.bytes() <= kMostBytes;
}

// Polls for a few microseconds with the GIL held, which costs less than holding the memory.
bool ends_at_once(aclrtStream stream, int polls) {
  aclrtStreamStatus status = ACL_STREAM_STATUS_NOT_READY;
  for (int i = 0; i < polls && status != ACL_STREAM_STATUS_COMPLETE; ++i)
    the_library.aclrtStreamQuery(stream, &status);
  return status == ACL_STREAM_STATUS_COMPLETE && WaitTarget{stream}.wait_slice();
}

}  // namespace

bool RequestQueue::is_free_for(Operands operands, const Mode& mode) const {
  const auto is_plain = [&](const Operand& operand) {
    const Array& array = operand.array;
    return array.is_usable() && !operand.must_stage &&
           (!array.device ||
            (array.kind == Array::Kind::kDeviceArray && *array.device == comm_.device));
  };
  return backend().reaches_host_memory && mode.stream.is_none() && !mode.epilogue &&
         ordering_.is_idle() && direct_ == nullptr && std::ranges::all_of(operands, is_plain);
}

bool RequestQueue::is_direct(LaneId lane, Operands operands, const Mode& mode) {
  if (!mode.is_async) [[likely]]
    return is_free_for(operands, mode);
  // A tensor with an alias may have to be staged, and by promotion the call has been launched.
  const auto suits = [&](const Operand& operand) {
    return is_small(operand) && !(comm_.holds_tensors && has_alias(operand.array));
  };
  if (!backend().reaches_host_memory || !std::ranges::all_of(operands, suits)) return false;
  if (!ordering_.is_idle()) {
    comm_.check_usable();
    const UseScope in_use(*this);
    if (const auto& queued = ordering_.lane(lane).requests; queued.size() == 1)
      advance(*RequestPtr(queued.front()));
  }
  return is_free_for(operands, mode);
}

nb::object RequestQueue::run_directly(LaneId lane, Operands operands, nb::handle result,
                                      bool is_async, const Launch& launch) {
  comm_.check_usable();
  const UseScope in_use(*this);
  Lane& own_lane = ordering_.lane(lane);
  DirectCall call{own_lane.shared_from_this(), operands, own_lane.stream.get(),
                  Callbacks::is_inside_one()};
  call.has_tensors = std::ranges::any_of(operands, is_tensor);
  // A torch.multiprocessing queue moves a tensor's memory from a thread of its own.
  call.may_move = call.has_tensors && comm_.holds_tensors && has_other_threads();
  for (Operand& operand : call.may_move ? operands : Operands()) require_storage(operand.array);
  CallId id{};
  try {
    launch(operands.data(), comm_.pointer(), call.stream);
    id = ordering_.count_call(lane);
    try_to_finish(call, is_async);
  } catch (const PartialRefusal& failure) {
    fail_direct_call(call, failure);
  }
  if (!call.request && !is_async) [[likely]]
    return nb::borrow(result);
  Work work{*this, nb::borrow(comm_.object), nb::borrow(result), id};
  if (call.request) work.requests.push_back(std::move(call.request));
  return is_async ? nb::cast(std::move(work)) : work.wait();
}

// Afterwards the call is over, or has a request that owns its operands.
void RequestQueue::try_to_finish(DirectCall& call, bool is_async) {
  const HeldFor purpose = is_async ? HeldFor::kQueuedInPlace : HeldFor::kBlockingCall;
  std::vector<MemoryHold> holds;
  direct_ = &call;
  try {
    // The torch back end passes aliases, whose versions nobody reads.
    if (call.has_tensors && comm_.holds_tensors) bump_versions(tensors_written_by(call.operands));
    const bool polls = is_async || (call.may_move && std::ranges::all_of(call.operands, is_small));
    // A queued receive is usually posted ahead of its send.
    const int most_polls = is_async && is_receive_lane(call.lane->id) ? 1 : 64;
    bool is_over = polls && direct_ == &call && ends_at_once(call.stream, most_polls);
    if (!is_over && (is_async || call.may_move))
      holds = hold_memory(call.operands, purpose, comm_.holds_tensors);
    // With no other thread, letting go of the GIL would only cost time. A thread that starts
    // meanwhile waits 1 ms for the GIL, which is less than Python's default switch interval.
    if (!is_over && !is_async && !has_other_threads())
      is_over = WaitTarget{call.stream}.wait_slice(1);
    if (!is_over && !is_async) {
      const WithoutGil released;
      is_over = WaitTarget{call.stream}.wait_slice();
    }
    if (direct_ == &call && is_over) direct_ = nullptr;
    if (direct_ == &call) promote_direct_call();
    if (call.request && holds.empty())
      holds = hold_memory(call.operands, purpose, comm_.holds_tensors);
  } catch (const Failure& failure) {
    return fail_direct_call(call, failure);
  } catch (...) {
    // The operands are about to be freed, so the call must be aborted.
    if (direct_ == &call) direct_ = nullptr;
    note_interruption();
    throw;
  }
  if (call.request && call.request->is_outstanding()) [[unlikely]] {
    call.request->operands.assign(std::make_move_iterator(call.operands.begin()),
                                  std::make_move_iterator(call.operands.end()));
    call.request->holds = std::move(holds);
    if (is_async) CompletionThread::instance().add(*this);
    return;
  }
  for (const MemoryHold& hold : holds) hold.deliver();
}

// As with a queued call, the failure is raised by the wait.
void RequestQueue::fail_direct_call(DirectCall& call, const Failure& failure) {
  if (direct_ == &call) direct_ = nullptr;
  cancel(failure);
  call.request = std::make_shared<Request>();
  call.request->state = Request::State::kFailed;
}

// The call's own thread still has the operands.
void RequestQueue::promote_direct_call() {
  const auto request = std::make_shared<Request>();
  request->lane = direct_->lane;
  request->stream = direct_->stream;
  request->is_receive = is_receive_lane(direct_->lane->id);
  request->is_from_callback = direct_->is_from_callback;
  request->add_uses(direct_->operands);
  request->event = record_event(request->stream);
  request->state = Request::State::kLaunched;
  ordering_.add(request);
  std::exchange(direct_, nullptr)->request = request;
}

}  // namespace hccl4py
