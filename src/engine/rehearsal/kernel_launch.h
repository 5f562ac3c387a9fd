// Kernels in rehearsal. The engine has none: their caller computes them, on the memory behind the
// device's addresses, once the stream has got that far.
#pragma once

#include <hccl4py/host.h>

#include "runtime/stream.h"

namespace hccl4py::engine::rehearsal {

// As in Hccl4pyBeginKernel. False if the time ran out.
bool begin_kernel(Stream& stream, const char* name, std::span<Hccl4pyKernelOperand> operands,
                  Timeout timeout);

}  // namespace hccl4py::engine::rehearsal
