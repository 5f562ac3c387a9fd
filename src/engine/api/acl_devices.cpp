// ACL's entry points for the process, devices and contexts.
#include <acl/acl.h>

#include <atomic>

#include "api/boundary.h"
#include "api/group.h"
#include "chip/chip.h"
#include "runtime/devices.h"

using namespace hccl4py::engine;

namespace {

enum class Lifecycle : uint8_t { kFresh, kInitialised, kFinalised };
std::atomic<Lifecycle> lifecycle{Lifecycle::kFresh};  // Any thread; sequentially consistent.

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
  return acl_call([&] { *required(deviceId, "deviceId") = require_device(); }, kProbe);
}

aclError aclrtResetDevice(int32_t deviceId) {
  return acl_call([&] { reset_device(deviceId, false); });
}

aclError aclrtResetDeviceForce(int32_t deviceId) {
  return acl_call([&] { reset_device(deviceId, true); });
}

aclError aclrtGetRunMode(aclrtRunMode* runMode) {
  return acl_call([&] { *required(runMode, "runMode") = ACL_HOST; });
}

aclError aclrtSynchronizeDevice() {
  return acl_call([&] {
    for (const Ref<Stream>& stream : streams_of(current_device()))
      Group::check_holds_nothing_on(*stream);
    synchronize_device(current_device());
  });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  return acl_call([&] { *required(context, "context") = current_context(); }, kProbe);
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return acl_call([&] { bind_context(required(context, "context")); });
}

aclError aclrtCreateContext(aclrtContext* context, int32_t deviceId) {
  return acl_call([&] {
    required(context, "context");
    *context = create_context(deviceId);
  });
}

aclError aclrtDestroyContext(aclrtContext context) {
  return acl_call([&] { destroy_context(required(context, "context")); });
}

aclError aclrtSetDeviceSatMode(aclrtFloatOverflowMode mode) {
  return acl_call([&] {
    if (mode != ACL_RT_OVERFLOW_MODE_INFNAN)
      fail(HCCL_E_NOT_SUPPORT, "the host engine's floats always follow IEEE 754");
  });
}
