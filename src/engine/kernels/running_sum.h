#pragma once

#include "kernels/kernels.h"

namespace hccl4py::engine {

// Reduces 16-bit floats where the first input, the output, or both are FP32 running sums.
// The bits are those of one reduction over all the machines' inputs.
void reduce_running_sum(const KernelSet& kernels, const Reduction& job, HcclDataType type,
                        HcclReduceOp op, size_t count, bool takes_wide, bool gives_wide);

}  // namespace hccl4py::engine
