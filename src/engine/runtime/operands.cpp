// What a chip demands of the memory behind a pointer.
#include "runtime/operands.h"

#include "runtime/devices.h"
#include "runtime/heap.h"

namespace hccl4py::engine {

std::byte* Operands::resolve_strictly(const char* argument, const void* address, size_t bytes,
                                      Access access, size_t alignment,
                                      const std::shared_ptr<const Layout>& layout) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  const auto allocation = Heap::instance().find(address);
  if (rule_ != Rule::kAnyMemory) {
    if (!allocation || allocation->kind != MemoryKind::kDevice) {
      fail(HCCL_E_PARA, argument, " (", address,
           ") is not device memory, and a chip takes no other; "
           "allocate it with aclrtMalloc (hccl4py.acl.malloc)");
    }
    if (rule_ == Rule::kDeviceMemory && allocation->device != require_device()) {
      fail(HCCL_E_PARA, argument, " is memory of device ", allocation->device,
           ", but this thread's device is ", require_device());
    }
  }
  if (!allocation) {
    if (Heap::instance().is_shadow(address)) {
      fail(HCCL_E_PARA, argument, " (", address, ") is device memory that is not allocated");
    }
    return static_cast<std::byte*>(const_cast<void*>(address));
  }
  allocation->check_holds(argument, address, bytes);
  if (begin % alignment != 0) {
    fail(HCCL_E_PARA, argument, " (", address, ") is not aligned to its ", alignment,
         "-byte elements, which a chip needs in order to reduce");
  }
  Heap::instance().commit(*allocation, begin - allocation->address, bytes);
  uses_.push_back(
      {Region::of(static_cast<const std::byte*>(address), bytes, layout), access, call_, argument});
  return allocation->data + (begin - allocation->address);
}

}  // namespace hccl4py::engine
