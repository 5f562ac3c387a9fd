// What a failed task does to a chip, and who gets to hear of it. Outside rehearsal, all of this
// does nothing.
#pragma once

#include "runtime/stream.h"

namespace hccl4py::engine::rehearsal {

// From now on, a failed task stops the whole device, until the device is reset. Setting the mode on
// any stream does this, as torch_npu does, and so does HCCL's init on Atlas A3 and Ascend 950.
void stop_on_failure(int32_t device);
void note_failed_task(int32_t device, const Error& error);
void restart_device(int32_t device);

// For a new stream.
void stop_with_its_device(Stream& stream);
// Fails if this thread's device has stopped.
void check_device_runs();

// On Atlas A2, unless the device stops on failure, neither an event nor HcclGetCommAsyncError
// reports a failure.
bool only_streams_report_failures(int32_t device);

// A chip logs errors for each timed synchronise that expires. Says so, once.
void note_expired_wait(const char* call);

}  // namespace hccl4py::engine::rehearsal
