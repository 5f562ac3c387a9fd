// ACL's entry points for memory.
#include <acl/acl.h>
#include <unistd.h>

#include "api/acl_streams.h"
#include "api/boundary.h"
#include "rehearsal/rules.h"
#include "runtime/copies.h"
#include "runtime/device_failures.h"
#include "runtime/devices.h"
#include "runtime/heap.h"
#include "support/control_groups.h"

using namespace hccl4py::engine;

namespace {

struct Registered {
  std::mutex mutex;
  std::set<void*> addresses;
};

void allocate(void** address, size_t bytes, MemoryKind kind) {
  required(address, "the result pointer");
  if (bytes == 0) fail(ACL_ERROR_INVALID_PARAM, "size is 0; allocate at least one byte");
  *address = Heap::instance().allocate(bytes, kind, current_device());
}

void release(const char* call, void* address, MemoryKind kind) {
  const auto allocation = Heap::instance().find(required(address, "address"));
  if (!allocation || allocation->address != reinterpret_cast<uintptr_t>(address) ||
      allocation->kind != kind) {
    fail(ACL_ERROR_RT_PARAM_INVALID, "address ", address, " did not come from ",
         kind == MemoryKind::kDevice ? "aclrtMalloc" : "aclrtMallocHost",
         " in this process, or has been freed");
  }
  if (rehearsing()) {
    const auto whole =
        hccl4py::Region::of(static_cast<std::byte*>(address), allocation->bytes, nullptr);
    RaceChecker::instance().check(std::array{Use{whole, Access::kWrite, call, "its memory"}},
                                  RaceChecker::kHost);
  }
  Heap::instance().release(*allocation);
}

void check_fits(size_t count, size_t room) {
  if (count > room)
    fail(ACL_ERROR_RT_PARAM_INVALID, "count is ", count, " bytes, but the destination has ", room);
}

void check_copy(size_t count, size_t room, aclrtMemcpyKind kind) {
  if (kind > ACL_MEMCPY_INTER_DEVICE_TO_DEVICE)
    fail(ACL_ERROR_INVALID_PARAM, "kind is not an aclrtMemcpyKind");
  check_fits(count, room);
}

}  // namespace

aclError aclrtMalloc(void** devPtr, size_t size, aclrtMemMallocPolicy /*policy*/) {
  return acl_call([&] { allocate(devPtr, size, MemoryKind::kDevice); });
}

aclError aclrtMallocAlign32(void** devPtr, size_t size, aclrtMemMallocPolicy /*policy*/) {
  return acl_call([&] { allocate(devPtr, size, MemoryKind::kDevice); });
}

// The host engine can reach all of the host's memory in place.
aclError aclrtHostRegister(void* ptr, uint64_t size, aclrtHostRegisterType /*type*/,
                           void** devPtr) {
  return acl_call([&] {
    required(devPtr, "devPtr");
    if (size == 0) fail(ACL_ERROR_INVALID_PARAM, "size is 0; register at least one byte");
    const std::lock_guard lock(per_process<Registered>().mutex);
    if (!per_process<Registered>().addresses.insert(required(ptr, "ptr")).second)
      fail(ACL_ERROR_RT_PARAM_INVALID, "address ", ptr, " is registered already");
    *devPtr = ptr;
  });
}

aclError aclrtHostUnregister(void* ptr) {
  return acl_call([&] {
    const std::lock_guard lock(per_process<Registered>().mutex);
    if (per_process<Registered>().addresses.erase(required(ptr, "ptr")) == 0)
      fail(ACL_ERROR_RT_PARAM_INVALID, "address ", ptr, " is not registered");
  });
}

aclError aclrtFree(void* devPtr) {
  return acl_call([&] { release("aclrtFree", devPtr, MemoryKind::kDevice); });
}

aclError aclrtMallocHost(void** hostPtr, size_t size) {
  return acl_call([&] { allocate(hostPtr, size, MemoryKind::kPinned); });
}

aclError aclrtFreeHost(void* hostPtr) {
  return acl_call([&] { release("aclrtFreeHost", hostPtr, MemoryKind::kPinned); });
}

aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count,
                     aclrtMemcpyKind kind) {
  return acl_call([&] {
    check_copy(count, destMax, kind);
    rehearsal::check_device_runs();
    copy_memory("aclrtMemcpy", dst, src, count, nullptr);
  });
}

aclError aclrtMemcpyAsync(void* dst, size_t destMax, const void* src, size_t count,
                          aclrtMemcpyKind kind, aclrtStream stream) {
  return acl_call([&] {
    check_copy(count, destMax, kind);
    rehearsal::check_queued_copy(dst, src, kind);
    copy_memory("aclrtMemcpyAsync", dst, src, count, &*own_stream_at(stream));
  });
}

aclError aclrtMemset(void* devPtr, size_t maxCount, int32_t value, size_t count) {
  return acl_call([&] {
    check_fits(count, maxCount);
    fill_memory("aclrtMemset", devPtr, value, count, nullptr);
  });
}

aclError aclrtMemsetAsync(void* devPtr, size_t maxCount, int32_t value, size_t count,
                          aclrtStream stream) {
  return acl_call([&] {
    check_fits(count, maxCount);
    fill_memory("aclrtMemsetAsync", devPtr, value, count, &*own_stream_at(stream));
  });
}

aclError aclrtPointerGetAttributes(const void* ptr, aclrtPtrAttributes* attributes) {
  return acl_call([&] {
    aclrtMemLocation location{0, ACL_MEM_LOCATION_TYPE_UNREGISTERED};
    if (const auto allocation = Heap::instance().find(required(ptr, "ptr"))) {
      location.type = ACL_MEM_LOCATION_TYPE_HOST;
      if (allocation->kind == MemoryKind::kDevice)
        location = {static_cast<uint32_t>(allocation->device), ACL_MEM_LOCATION_TYPE_DEVICE};
    }
    *required(attributes, "attributes") = {location, static_cast<uint32_t>(page_bytes()), {}};
  });
}

aclError aclrtGetMemInfo(aclrtMemAttr /*attr*/, size_t* freeBytes, size_t* totalBytes) {
  return acl_call([&] {
    required(totalBytes, "total");
    if (rehearsing()) {
      *totalBytes = device_memory_bytes();
      *required(freeBytes, "free") = *totalBytes - Heap::instance().bytes_on(bound_device());
      return;
    }
    *totalBytes = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * page_bytes();
    *required(freeBytes, "free") = std::min(*totalBytes, available_memory_bytes());
  });
}
