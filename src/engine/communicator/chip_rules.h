// What a chip demands of its communicators. Each rule throws the chip's code, and does nothing
// outside rehearsal.
#pragma once

#include "communicator/communicator.h"

namespace hccl4py::engine::rehearsal {

void check_config(const HcclCommConfig& config);
void check_device_has_room(const Identity& wanted);
void check_divisible(const Identity& parent);
void check_destroy(const Identity& communicator);
void check_placement(Operator kind, const Communicator& communicator, int32_t stream_device);

}  // namespace hccl4py::engine::rehearsal
