#include "queue/request.h"

namespace hccl4py {

std::vector<MemoryHold> hold_memory(Operands operands, HeldFor call, bool holds_tensors) {
  std::vector<MemoryHold> holds;
  std::vector<std::pair<Operand*, Array*>> held;
  for (Operand& operand : operands) {
    for (Array& array : operand.array.pieces()) {
      // A blocking call's caller cannot resize anything, and only torch moves memory behind its
      // back.
      if (array.kind == Array::Kind::kTensor ? !holds_tensors
                                             : !array || call == HeldFor::kBlockingCall)
        continue;
      holds.emplace_back(array);
      held.emplace_back(&operand, &array);
    }
  }
  for (size_t i = 0; i < held.size(); ++i) {
    const auto [operand, array] = held[i];
    if (!holds[i].secure(*array, call, operand->is_written && !is_staged(*operand)))
      operand->must_stage |= call == HeldFor::kQueuedCall;
  }
  return holds;
}

}  // namespace hccl4py
