// Devices are labels: they all share this machine's memory and cores. The plain engine works with
// none set; rehearsal applies the per-device rules of a chip.
#pragma once

#include <cstdint>
#include <optional>

#include "runtime/stream.h"

namespace hccl4py::engine {

inline constexpr int32_t kMaxDevices = 1024;

int32_t device_count();
// In rehearsal, ASCEND_RT_VISIBLE_DEVICES renumbers the devices.
int32_t physical_device(int32_t device);

// Binds this thread, and counts as a use of the device until reset_device.
void set_device(int32_t device);
void reset_device(int32_t device, bool is_forced);
// Binds this thread without counting.
void bind_device(int32_t device);

aclrtContext current_context();
void bind_context(aclrtContext context);
// A context is one more name for its device. Making a context binds this thread.
aclrtContext create_context(int32_t device);
void destroy_context(aclrtContext context);

// Fails if this thread is bound to no device.
int32_t require_device();
// This thread's device. With none bound, it fails in rehearsal, and is 0 otherwise.
int32_t current_device();
// This thread's device, or 0 if none is bound. It never fails.
int32_t bound_device();

Ref<Stream> default_stream();
std::vector<Ref<Stream>> streams_of(int32_t device);
void synchronize_device(int32_t device);

}  // namespace hccl4py::engine
