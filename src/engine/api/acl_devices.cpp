// ACL's entry points for the process, devices and contexts.
#include <acl/acl.h>

#include <array>
#include <atomic>

#include "api/boundary.h"
#include "rehearsal/chip.h"
#include "runtime/devices.h"

using namespace hccl4py::engine;

namespace {

enum class Lifecycle : uint8_t { kFresh, kInitialised, kFinalised };
std::atomic<Lifecycle> lifecycle{Lifecycle::kFresh};  // Any thread; sequentially consistent.

// A context is the address of its device's entry.
std::array<char, kMaxDevices> contexts;

}  // namespace

aclError aclInit(const char* /*configPath*/) {
  return lifecycle.exchange(Lifecycle::kInitialised) == Lifecycle::kInitialised
             ? ACL_ERROR_REPEAT_INITIALIZE
             : ACL_SUCCESS;
}

// Programs finalise without initialising, and reset devices afterwards, so this frees nothing.
aclError aclFinalize() {
  return lifecycle.exchange(Lifecycle::kFinalised) == Lifecycle::kFinalised
             ? ACL_ERROR_REPEAT_FINALIZE
             : ACL_SUCCESS;
}

const char* aclrtGetSocName() {
  const char* name = nullptr;
  acl_call([&] { name = chip_profile().soc; });
  return name;
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  return acl_call([&] { *required(count, "count") = static_cast<uint32_t>(device_count()); });
}

aclError aclrtSetDevice(int32_t deviceId) {
  return acl_call([&] { set_device(deviceId); });
}

aclError aclrtGetDevice(int32_t* deviceId) {
  return acl_call([&] { *required(deviceId, "deviceId") = require_device(); });
}

aclError aclrtResetDevice(int32_t deviceId) {
  return acl_call([&] { reset_device(deviceId); });
}

aclError aclrtSynchronizeDevice() {
  return acl_call([&] { synchronize_device(current_device()); });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  return acl_call(
      [&] { *required(context, "context") = &contexts[static_cast<size_t>(require_device())]; });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return acl_call([&] {
    const uintptr_t device = reinterpret_cast<uintptr_t>(required(context, "context")) -
                             reinterpret_cast<uintptr_t>(contexts.data());
    if (device >= contexts.size())
      fail(ACL_ERROR_RT_INVALID_HANDLE, "the context ", context, " is not valid");
    bind_device(static_cast<int32_t>(device));
  });
}

aclError aclrtSetDeviceSatMode(aclrtFloatOverflowMode mode) {
  return acl_call([&] {
    if (mode != ACL_RT_OVERFLOW_MODE_INFNAN)
      fail(HCCL_E_NOT_SUPPORT, "the host engine's floats always follow IEEE 754");
  });
}
