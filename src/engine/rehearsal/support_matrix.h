// Which types and operations each operator takes, on each chip and on the plain engine.
#pragma once

#include "algorithms/call.h"
#include "chip/chip.h"

namespace hccl4py::engine {

// Fails with NOT_SUPPORT. `op` counts only if the operator reduces.
void check_support(Chip chip, Operator kind, HcclDataType type, HcclReduceOp op,
                   const char* argument = "data_type");

}  // namespace hccl4py::engine
