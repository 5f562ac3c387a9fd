#include "arrays/device_memory.h"

#include "abi/resources.h"
#include "arrays/array.h"

namespace hccl4py {
namespace {

void copy_array(const DeviceMemory& self, nb::handle object, bool to_device) {
  self.check_process();
  const Array array = host_array(object, "source", to_device ? Role::kInput : Role::kOutput);
  if (array.element != self.element)
    raise(PyExc_TypeError, "source is ", array.element->name, ", but the array is ",
          self.element->name);
  if (array.count != self.count)
    raise(PyExc_ValueError, "source has ", array.count, " elements, but the array has ",
          self.count);

  // A chip reduces truth values as numbers.
  const bool normalises = to_device && array.element->kind == Element::kBool && the_library.is_chip;
  std::vector<std::byte> packed(array.layout || normalises ? array.bytes() : 0);
  if (!packed.empty()) array.pack(packed.data());
  if (normalises) normalise_truths(packed.data(), packed.size());
  const ContextScope context(self.context);
  const WithoutGil released;
  if (!to_device)
    return copy_now(array.data, self.address, array.bytes(), ACL_MEMCPY_DEVICE_TO_HOST);
  copy_now(self.address, packed.empty() ? array.data : packed.data(), array.bytes(),
           ACL_MEMCPY_HOST_TO_DEVICE);
}

}  // namespace

DeviceMemory::DeviceMemory(size_t elements, const Element& type, int32_t on_device,
                           aclrtContext in_context)
    : count(elements), element(&type), device(on_device), context(in_context) {
  size_t bytes = 0;
  if (__builtin_mul_overflow(count, type.bytes, &bytes))
    raise(PyExc_OverflowError, "the array is too large");
  const ContextScope scope(context);
  const WithoutGil released;
  call(the_library.aclrtMalloc, &address, std::max<size_t>(bytes, 1), ACL_MEM_MALLOC_HUGE_FIRST);
}

DeviceMemory::~DeviceMemory() {
  if (forks != fork_count) return;
  const ContextScope scope(context);
  AclReleaser<&Library::aclrtFree>()(address);
}

void DeviceMemory::check_process() const {
  if (forks == fork_count) return;
  throw Failure{HCCL_E_UNAVAIL, "",
                "the DeviceArray belongs to the parent process and cannot be used after fork; copy "
                "it with to_numpy() beforehand"};
}

nb::class_<DeviceMemory> bind_device_memory(nb::module_& module) {
  return nb::class_<DeviceMemory>(module, "DeviceMemory",
                                  "Owned memory on a communicator's device.")
      .def("_copy", copy_array, "array"_a, "to_device"_a)
      .def_prop_ro(
          "address",
          [](const DeviceMemory& self) {
            self.check_process();
            return reinterpret_cast<uintptr_t>(self.address);
          },
          "The device address, for the flat API.")
      .def_ro("size", &DeviceMemory::count, "The number of elements.")
      .def_ro("device", &DeviceMemory::device, "The device's index.")
      .def_prop_ro(
          "nbytes", [](const DeviceMemory& self) { return self.count * self.element->bytes; },
          "The number of bytes.");
}

}  // namespace hccl4py
