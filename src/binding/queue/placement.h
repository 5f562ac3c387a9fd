// Where a call's arrays are, and which streams the call can therefore use.
#pragma once

#include "arrays/operand.h"
#include "arrays/tensor.h"

namespace hccl4py {

// Refuses arrays on another device, and those that cannot go on a stream that the caller gave.
void check_placement(Operands operands, int32_t device, bool is_stream_given);
bool has_npu_tensor(Operands operands);
nb::list tensors_written_by(Operands operands);

// Staging for NPU tensors, which torch does on its current stream, so that the host need not wait.
class NpuStaging {
 public:
  // Replaces the tensors that the operator cannot use as they lie.
  void stage(Operands operands);
  // After the launch. Returns whether it queued anything.
  bool deliver() const;

 private:
  struct Result {
    nb::list tensors;
    nb::object staged;
    uint32_t divisor;
  };
  std::vector<Result> results_;
};

}  // namespace hccl4py
