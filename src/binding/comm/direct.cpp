// A blocking call with nothing else under way, which needs no request.
#include <algorithm>

#include "comm/communicator.h"
#include "comm/placement.h"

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

bool Communicator::runs_directly(Operands operands, Mode mode) const {
  const auto is_plain = [&](const Operand& operand) {
    const Array& array = operand.array;
    return !array.layout && !operand.must_stage &&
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
    for (Operand& operand : operands) {
      require_storage(operand.array);
    }
  }
  try {
    launch(operands.data(), handle_->pointer, target.stream);
  } catch (const PartialRefusal& failure) {
    cancel(failure);
    refuse_use();
  }

  std::vector<MemoryHold> holds;
  direct_ = &call;
  try {
    if (has_tensors) bump_versions(tensors_written_by(operands));
    const bool keeps_gil = memory_may_move && ends_at_once(target.stream, operands);
    if (memory_may_move && !keeps_gil) holds = hold_tensors(operands);
    const bool is_over = [&] {
      const WithoutGil released(!keeps_gil);
      return target.wait_slice();
    }();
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
  request->add_uses(direct_->operands);
  request->event = record_event(request->stream);
  request->state = Request::State::kLaunched;
  ordering_.add(request);
  std::exchange(direct_, nullptr)->request = request;
}

}  // namespace hccl4py
