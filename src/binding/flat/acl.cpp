// hccl4py.acl: the little of the runtime that a program needs without pyACL or torch_npu.
#include "abi/arguments.h"
#include "abi/resources.h"
#include "arrays/array.h"
#include "flat/flat.h"

namespace hccl4py {
namespace {

using Object = nb::handle;

template <class Signature, class... Arguments>
void call_without_gil(const Function<Signature>& function, Arguments... arguments) {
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

void synchronize_stream(Object stream, Object comm) {
  const WaitTarget target{to_address(stream, "stream")};
  to_comm(comm, library().aclrtSynchronizeStreamWithTimeout.name);
  try {
    for (;; check_signals()) {
      const WithoutGil released;
      if (target.wait_slice()) return;
    }
  } catch (const Failure& failure) {
    // Another thread may have destroyed the communicator meanwhile.
    const CommHandle* const handle = CommHandle::in(comm);
    throw refine(failure, handle != nullptr ? handle->pointer : to_address(comm, "comm"));
  } catch (const nb::python_error&) {
    abort_stream(target.stream);
    throw;
  }
}

void destroy_stream(Object stream) {
  void* const pointer = to_address(stream, "stream");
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

void copy(void* to, const void* from, size_t bytes, aclrtMemcpyKind kind) {
  library();
  const WithoutGil released;
  copy_now(to, from, bytes, kind);
}

}  // namespace

void bind_acl(nb::module_& module) {
  module.def(
      "device_count",
      [] {
        uint32_t count = 0;
        call_without_gil(library().aclrtGetDeviceCount, &count);
        return count;
      },
      "Return the number of devices. Raises AclError.");
  module.def("set_device", set_device, any("i"),
             "Make device `i` this thread's, starting the runtime if need be. Raises AclError.");
  module.def("soc_name", soc_name,
             "Return the chip's name, such as 'Ascend910B3'. Raises AclError.");
  module.def(
      "create_stream",
      [] {
        library();
        const WithoutGil released;
        return reinterpret_cast<uintptr_t>(create_stream().release());
      },
      "Return a new stream on this thread's device, as an int. Raises AclError.");
  module.def(
      "synchronize_stream", synchronize_stream, any("stream"), any("comm") = nb::none(),
      "Wait for the work queued on a stream.\n\n"
      "If it failed, raises HcclError with the code of `comm`, or AclError if that has none.\n"
      "Ctrl-C aborts the stream, and so drops its queued work.");
  module.def("destroy_stream", destroy_stream, any("stream"),
             "Wait for a stream's work, and destroy it. Raises AclError, also for work that failed "
             "unnoticed.");
  module.def(
      "malloc",
      [](Object bytes) {
        void* address = nullptr;
        call_without_gil(library().aclrtMalloc, &address, to_count(bytes, "nbytes"),
                         ACL_MEM_MALLOC_HUGE_FIRST);
        return reinterpret_cast<uintptr_t>(address);
      },
      any("nbytes"),
      "Return the address of `nbytes` (at least 1) of uninitialised device memory. Raises "
      "AclError.");
  module.def(
      "free",
      [](Object address) { call_without_gil(library().aclrtFree, to_address(address, "address")); },
      any("address"),
      "Free what malloc returned. It does not wait for queued work. Raises AclError.");
  module.def(
      "copy_to_device",
      [](Object address, Object source) {
        const Array array = host_array(source, "source", Role::kInput);
        copy(to_address(address, "address"), array.data, array.bytes(), ACL_MEMCPY_HOST_TO_DEVICE);
      },
      any("address"), any("source"),
      "Copy all of a C-contiguous buffer to device memory. It does not wait for queued "
      "work.\n\nRaises AclError, or ValueError for a strided buffer.");
  module.def(
      "copy_to_host",
      [](Object destination, Object address) {
        const Array array = host_array(destination, "destination", Role::kOutput);
        copy(array.data, to_address(address, "address"), array.bytes(), ACL_MEMCPY_DEVICE_TO_HOST);
      },
      any("destination"), any("address"),
      "Fill a C-contiguous buffer from device memory. It does not wait for queued work.\n\nRaises "
      "AclError, or ValueError for a strided or read-only buffer.");
}

}  // namespace hccl4py
