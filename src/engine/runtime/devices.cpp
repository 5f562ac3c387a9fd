#include "runtime/devices.h"

#include <array>
#include <map>
#include <mutex>
#include <numeric>
#include <vector>

#include "chip/chip.h"
#include "runtime/device_failures.h"
#include "support/environment.h"

namespace hccl4py::engine {
namespace {

struct Devices {
  struct Device {
    uint64_t uses = 0;
    Ref<Stream> default_stream;
  };
  std::mutex mutex;
  std::array<Device, kMaxDevices> all;
  std::map<aclrtContext, std::unique_ptr<int32_t>>
      created_contexts;  // Each is its device's number.
};

// A device's default context is the address of its entry here.
std::array<char, kMaxDevices> default_contexts;

struct Binding {
  int32_t device = 0;
  aclrtContext context = nullptr;  // Null if the thread has no device.
};
thread_local constinit Binding binding;

// The physical ids of the visible devices.
std::vector<int32_t> visible_devices() {
  const auto present = static_cast<int32_t>(
      environment_number("HCCL4PY_HOST_DEVICES", 1, kMaxDevices).value_or(chip_profile().devices));
  const auto listed = environment_text("ASCEND_RT_VISIBLE_DEVICES");
  std::vector<int32_t> devices;
  if (!listed || !rehearsing()) {
    devices.resize(static_cast<size_t>(present));
    std::iota(devices.begin(), devices.end(), 0);
    return devices;
  }
  std::istringstream items(*listed);
  for (std::string item; std::getline(items, item, ',');) {
    const auto device = parse_number(item);
    // As on a chip, the list ends at the first item that is no device, or is out of order.
    if (!device || *device >= static_cast<uint64_t>(present) ||
        (!devices.empty() && static_cast<int32_t>(*device) <= devices.back()))
      break;
    devices.push_back(static_cast<int32_t>(*device));
  }
  return devices;
}

void check_device(int32_t device) {
  if (device < 0 || device >= device_count()) {
    fail(ACL_ERROR_RT_INVALID_DEVICEID, "device ", device, " does not exist: there are ",
         device_count(), " (HCCL4PY_HOST_DEVICES, or in rehearsal ASCEND_RT_VISIBLE_DEVICES)");
  }
}

Devices::Device& state_of(int32_t device) {
  return per_process<Devices>().all[static_cast<size_t>(device)];
}

}  // namespace

int32_t device_count() { return static_cast<int32_t>(visible_devices().size()); }

int32_t physical_device(int32_t device) {
  return visible_devices().at(static_cast<size_t>(device));
}

void set_device(int32_t device) {
  check_device(device);
  rehearsed_chip();  // A misspelt chip should be reported by a program's first call.
  const std::lock_guard lock(per_process<Devices>().mutex);
  ++state_of(device).uses;
  bind_device(device);
}

void reset_device(int32_t device, bool is_forced) {
  check_device(device);
  {
    const std::lock_guard lock(per_process<Devices>().mutex);
    if (is_forced) state_of(device).uses = 1;
    if (state_of(device).uses == 0) {
      fail(ACL_ERROR_RT_CONTEXT_RELEASE_ERROR, "device ", device, " is reset more often than set");
    }
    if (--state_of(device).uses != 0) return;
    state_of(device).default_stream = {};
  }
  for (const Ref<Stream>& stream : streams_of(device)) {
    stream->wait(stream->queued(), std::nullopt);
    destroy_stream(stream);
  }
  rehearsal::restart_device(device);
  if (binding.device == device) binding = {};
}

void bind_device(int32_t device) {
  binding = {device, &default_contexts[static_cast<size_t>(device)]};
}

aclrtContext current_context() {
  require_device();
  return binding.context;
}

void bind_context(aclrtContext context) {
  const uintptr_t device =
      reinterpret_cast<uintptr_t>(context) - reinterpret_cast<uintptr_t>(default_contexts.data());
  if (device < default_contexts.size()) return bind_device(static_cast<int32_t>(device));
  auto& devices = per_process<Devices>();
  const std::lock_guard lock(devices.mutex);
  const auto found = devices.created_contexts.find(context);
  if (found == devices.created_contexts.end())
    fail(ACL_ERROR_RT_INVALID_HANDLE, "the context ", context, " is not valid");
  binding = {*found->second, context};
}

aclrtContext create_context(int32_t device) {
  check_device(device);
  auto context = std::make_unique<int32_t>(device);
  binding = {device, context.get()};
  const std::lock_guard lock(per_process<Devices>().mutex);
  per_process<Devices>().created_contexts.emplace(binding.context, std::move(context));
  return binding.context;
}

void destroy_context(aclrtContext context) {
  const std::lock_guard lock(per_process<Devices>().mutex);
  if (per_process<Devices>().created_contexts.erase(context) == 0) {
    fail(ACL_ERROR_RT_INVALID_HANDLE, "the context ", context,
         " did not come from aclrtCreateContext, or has been destroyed");
  }
  if (binding.context == context) binding = {};
}

int32_t require_device() {
  if (binding.context != nullptr) return binding.device;
  fail(ACL_ERROR_RT_CONTEXT_NULL,
       "this thread has no device; call aclrtSetDevice (hccl4py.acl.set_device) in it first");
}

int32_t current_device() { return rehearsing() ? require_device() : binding.device; }

int32_t bound_device() { return binding.device; }

Ref<Stream> default_stream() {
  const int32_t device = current_device();
  const std::lock_guard lock(per_process<Devices>().mutex);
  Ref<Stream>& stream = state_of(device).default_stream;
  if (!stream) stream = create_stream(device);
  return stream;
}

std::vector<Ref<Stream>> streams_of(int32_t device) {
  std::vector<Ref<Stream>> streams;
  HandleTable<Stream>::instance().for_each([&](const Ref<Stream>& stream) {
    if (stream->device() == device) streams.push_back(stream);
  });
  return streams;
}

void synchronize_device(int32_t device) {
  const std::vector<Ref<Stream>> streams = streams_of(device);
  for (const Ref<Stream>& stream : streams) stream->wait(stream->queued(), std::nullopt);
  for (const Ref<Stream>& stream : streams) stream->synchronize(std::nullopt);
}

}  // namespace hccl4py::engine
