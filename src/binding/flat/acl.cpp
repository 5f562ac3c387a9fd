// hccl4py.acl: the little of the runtime that a program needs without pyACL or torch_npu.
#include "abi/arguments.h"
#include "abi/group.h"
#include "abi/monitor.h"
#include "abi/resources.h"
#include "arrays/array.h"
#include "flat/flat.h"

namespace hccl4py::flat {
namespace {

using Object = nb::handle;

template <class Prototype, class... Arguments>
void call_without_gil(const Function<Prototype>& function, Arguments... arguments) {
  const WithoutGil released;
  call(function, arguments...);
}

void set_device(Object device_object) {
  const int32_t device = to_int32(device_object, "i");
  const auto& function = library().aclrtSetDevice;
  const WithoutGil released;
  start_runtime();
  call(function, device);
}

const char* soc_name() {
  require(library().aclrtGetSocName);
  const char* const name = the_library.aclrtGetSocName();
  if (name == nullptr) check(the_library.aclrtGetSocName, ACL_ERROR_INTERNAL_ERROR);
  return name;
}

// On a chip, a wait for a stream whose calls a group holds back would succeed with nothing done.
void check_not_held_back(aclrtStream stream) {
  if (const OpenGroup* group = OpenGroup::current(); group && group->streams.contains(stream)) {
    throw Failure{
        HCCL_E_NOT_SUPPORT, "",
        "this thread's open group holds back calls on the stream; call group_end() first, "
        "even if a call in the group was refused"};
  }
}

void synchronize_stream(Object stream, Object comm) {
  const WaitTarget target{to_address(stream, "stream")};
  const auto monitor = Monitor::of(to_comm(comm, library().aclrtSynchronizeStreamWithTimeout.name));
  const uint64_t newest = monitor ? monitor->position() : 0;
  const bool has_newest = monitor && monitor->stream() == target.stream;
  check_not_held_back(target.stream);
  std::optional<Failure> verdict;
  try {
    for (; !verdict; check_signals()) {
      if (const WithoutGil released; target.wait_slice()) break;
      if (monitor) verdict = monitor->verdict_on(newest, /*is_awaited=*/true);
    }
    if (verdict) abort_stream(target.stream);
    if (!verdict && monitor) {
      verdict = monitor->await_comparisons();
      if (has_newest) monitor->note_finished(newest);
    }
  } catch (Failure& failure) {
    if (monitor) monitor->explain(failure, newest);
    // Another thread may have destroyed the communicator meanwhile.
    const CommHandle* const handle = CommHandle::in(comm);
    throw refine(failure, handle != nullptr ? handle->pointer : to_address(comm, "comm"));
  } catch (const nb::python_error&) {
    abort_stream(target.stream);
    throw;
  }
  if (verdict) throw Failure(*verdict);
}

void destroy_stream(Object stream) {
  void* const pointer = to_address(stream, "stream");
  check_not_held_back(pointer);
  // The C call waits for queued work too, but would not see Ctrl-C.
  std::optional<Failure> unreported;
  try {
    if (pointer != nullptr) synchronize_stream(stream, nb::none());
  } catch (const Failure& failure) {
    unreported = failure;
  }
  call_without_gil(library().aclrtDestroyStream, pointer);
  if (unreported) throw Failure(*unreported);
}

Array contiguous_array(Object object, const char* name, Role role) {
  Array array = host_array(object, name, role);
  if (array.layout) raise(PyExc_ValueError, name, " is not C-contiguous; pass a contiguous one");
  return array;
}

void copy(void* to, const void* from, size_t bytes, aclrtMemcpyKind kind) {
  library();
  const WithoutGil released;
  copy_now(to, from, bytes, kind);
}

uint32_t device_count() {
  uint32_t count = 0;
  call_without_gil(library().aclrtGetDeviceCount, &count);
  return count;
}

uintptr_t new_stream() {
  library();
  const WithoutGil released;
  return reinterpret_cast<uintptr_t>(create_stream().release());
}

uintptr_t allocate(Object bytes) {
  void* address = nullptr;
  call_without_gil(library().aclrtMalloc, &address, to_count(bytes, "nbytes"),
                   ACL_MEM_MALLOC_HUGE_FIRST);
  return reinterpret_cast<uintptr_t>(address);
}

void release(Object address) {
  call_without_gil(library().aclrtFree, to_address(address, "address"));
}

void copy_to_device(Object address, Object source) {
  const Array array = contiguous_array(source, "source", Role::kInput);
  copy(to_address(address, "address"), array.data, array.bytes(), ACL_MEMCPY_HOST_TO_DEVICE);
}

void copy_to_host(Object destination, Object address) {
  const Array array = contiguous_array(destination, "destination", Role::kOutput);
  copy(array.data, to_address(address, "address"), array.bytes(), ACL_MEMCPY_DEVICE_TO_HOST);
}

}  // namespace

void bind_acl(nb::module_& module) {
  define<device_count>(module, "device_count", "",
                       "Return the number of devices. Raises AclError.");
  define<set_device>(
      module, "set_device", "i",
      "Make device `i` this thread's, starting the runtime if need be. Raises AclError.");
  define<soc_name>(module, "soc_name", "",
                   "Return the chip's name, such as 'Ascend910B3'. Raises AclError.");
  define<new_stream>(module, "create_stream", "",
                     "Return a new stream on this thread's device, as an int. Raises AclError.");
  define<synchronize_stream>(
      module, "synchronize_stream", "stream, comm=None",
      "Wait for the work queued on a stream.\n\n"
      "If it failed, raises HcclError with the code of `comm`, or AclError if that has none.\n"
      "Ctrl-C aborts the stream, and so drops its queued work.");
  define<destroy_stream>(
      module, "destroy_stream", "stream",
      "Wait for a stream's work, and destroy it. Raises AclError, also for work that failed "
      "unnoticed.");
  define<allocate>(
      module, "malloc", "nbytes",
      "Return the address of `nbytes` (at least 1) of uninitialised device memory. Raises "
      "AclError.");
  define<release>(module, "free", "address",
                  "Free what malloc returned. It does not wait for queued work. Raises AclError.");
  define<copy_to_device>(
      module, "copy_to_device", "address, source",
      "Copy all of a C-contiguous buffer to device memory. It does not wait for queued "
      "work.\n\nRaises AclError, or ValueError for a strided buffer.");
  define<copy_to_host>(
      module, "copy_to_host", "destination, address",
      "Fill a C-contiguous buffer from device memory. It does not wait for queued work.\n\nRaises "
      "AclError, or ValueError for a strided or read-only buffer.");
}

}  // namespace hccl4py::flat
