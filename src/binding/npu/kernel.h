// In rehearsal, the one kernel that serves torch_npu's operators. It has the engine check the NPU
// tensors, calls a function on CPU views of them, and copies the results into new NPU tensors.
#pragma once

#include "python.h"

namespace hccl4py {

void bind_kernel(nb::module_& module);

}  // namespace hccl4py
