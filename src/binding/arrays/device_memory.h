#pragma once

#include "arrays/element.h"
#include "fork.h"
#include "python.h"

namespace hccl4py {

// The base of Python's DeviceArray: it owns memory from aclrtMalloc.
struct DeviceMemory {
  DeviceMemory(size_t elements, const Element& type, int32_t on_device, aclrtContext in_context);
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory();

  // Fails in a forked child, where the memory is still the parent's.
  void check_process() const;

  void* address = nullptr;
  size_t count;
  const Element* element;
  int32_t device;
  aclrtContext context;
  unsigned forks = fork_count;
};

// Binds all of the class but its constructor, which needs a communicator.
nb::class_<DeviceMemory> bind_device_memory(nb::module_& module);

}  // namespace hccl4py
