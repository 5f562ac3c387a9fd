// hccl4py._core.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "comm/communicator.h"
#include "flat/flat.h"

namespace hccl4py {
namespace {

using Object = nb::handle;

void translate_failure(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Failure& failure) {
    const nb::bytes explanation(failure.explanation.data(), failure.explanation.size());
    const nb::object error = package_attribute("_errors", "make_error")(
        failure.result, failure.function, explanation, failure.acl_code, failure.rank);
    PyErr_SetObject(error.type().ptr(), error.ptr());
  }
}

// The device that a Communicator takes when it is given none.
std::optional<int32_t> current_device() {
  int32_t device = 0;
  if (library().aclrtGetDevice(&device) == ACL_SUCCESS) return device;
  recent_explanation();
  return std::nullopt;
}

void bind_work(nb::module_& module) {
  nb::class_<Work>(module, "Work", nb::is_final(),
                   "A call that has been queued. Its arrays stay alive until it is over, with or "
                   "without this object.")
      .def("wait", &Work::wait,
           "Wait for the call, and return what its blocking form returns.\n\nRaises HcclError if "
           "it failed. Ctrl-C aborts the communicator.")
      .def(
          "is_completed",
          [](const Work& self) {
            if (!self.job->is_finished) nb::cast<Communicator&>(self.communicator).reap();
            return self.job->is_finished;
          },
          "Return whether the call is over, its results in place. If it failed, wait raises the "
          "error.")
      .def_static("__class_getitem__",
                  [](Object item) {
                    return steal_or_raise(Py_GenericAlias(nb::type<Work>().ptr(), item.ptr()));
                  })
      .def_prop_ro("_is_finished", [](const Work& self) { return self.job->is_finished; })
      .def(
          "__await__",
          [](nb::pointer_and_handle<Work> self) {
            return package_attribute("_janitor", "completion")(self.p->communicator, self.h)
                .attr("__await__")();
          },
          "Like wait, but the event loop keeps running. Cancelling it leaves the call queued.");
}

void copy_array(const DeviceMemory& self, Object object, bool to_device) {
  const Array array = host_array(object, "source", to_device ? Role::kInput : Role::kOutput);
  if (array.element != self.element)
    raise(PyExc_TypeError, "source is ", array.element->name, ", but the array is ",
          self.element->name);
  if (array.count != self.count)
    raise(PyExc_ValueError, "source has ", array.count, " elements, but the array has ",
          self.count);

  const ContextScope context(self.context);
  const WithoutGil released;
  if (to_device)
    return copy_now(self.address, array.data, array.bytes(), ACL_MEMCPY_HOST_TO_DEVICE);
  copy_now(array.data, self.address, array.bytes(), ACL_MEMCPY_DEVICE_TO_HOST);
}

void bind_device_memory(nb::module_& module) {
  nb::class_<DeviceMemory>(module, "DeviceMemory", "Owned memory on a communicator's device.")
      .def(
          "__init__",
          [](DeviceMemory* self, Communicator& owner, Object count, const std::string& type,
             size_t element_bytes) {
            owner.check_usable();
            new (self) DeviceMemory(to_count(count, "shape"), Element::named(type, element_bytes),
                                    owner.device(), owner.context());
          },
          "comm"_a, "count"_a, "type"_a, "itemsize"_a)
      .def("_copy", copy_array, "array"_a, "to_device"_a)
      .def_prop_ro(
          "address",
          [](const DeviceMemory& self) { return reinterpret_cast<uintptr_t>(self.address); },
          "The device address, for the flat API.")
      .def_ro("size", &DeviceMemory::count, "The number of elements.")
      .def_ro("device", &DeviceMemory::device, "The device's index.")
      .def_prop_ro(
          "nbytes", [](const DeviceMemory& self) { return self.count * self.element->bytes; },
          "The number of bytes.");
}

void bind_communicator(nb::module_& module) {
  nb::class_<Communicator> type(module, "Communicator", "The data path of hccl4py.Communicator.");
  type.def(
          "__init__",
          [](Communicator* self, Object size, Object root_info, Object table, Object rank,
             Object device, Timeout timeout, Object config) {
            new (self) Communicator(to_rank(size, "size"), root_info, table, to_rank(rank, "rank"),
                                    to_int32(device, "device"), timeout, config);
          },
          any("size"), any("root_info"), any("table"), any("rank"), any("device"), any("timeout"),
          any("config"))
      .def_prop_ro("rank", &Communicator::rank, "This rank's number, from 0.")
      .def_prop_ro("size", &Communicator::size, "The number of ranks.")
      .def_prop_ro("device", &Communicator::device, "The index of this rank's device.")
      .def_prop_ro("timeout", &Communicator::timeout,
                   "The limit on each wait for peers, in seconds, or None.")
      .def_prop_ro("handle", &Communicator::handle, "The HcclComm, for the flat API.")
      .def("close", &Communicator::close,
           "Wait for queued work, then free the communicator. It may be repeated.\n\nRaises "
           "HcclError if queued work failed and nothing has reported that yet.")
      .def("abort", &Communicator::abort,
           "Drop queued work and free the communicator, without waiting for peers.\n\nCalls that "
           "are under way, in any thread, raise HcclError.")
      .def("_abandon", &Communicator::abandon)
      .def("_reap", &Communicator::reap)
      .def(
          "_wait_for_oldest",
          // Looking and starting to wait are one step under the GIL, so no finish is missed.
          [](Communicator& self, const nb::dict& awaited) {
            for (const auto [work, waiters] : awaited) {
              if (nb::cast<const Work&>(work).job->is_finished) return true;
            }
            return !awaited.empty() && self.wait_for_oldest();
          },
          "awaited"_a)
      .def("_dismiss_janitor", &Communicator::dismiss_janitor)
      .def("_get_root_info", [](Communicator& self) {
        self.check_usable();
        const ContextScope context(self.context());
        return package_attribute("_core", "get_root_info")();
      });
  bind_methods(type);
}

}  // namespace
}  // namespace hccl4py

NB_MODULE(_core, module) {
  using namespace hccl4py;
  // Daemon threads and forked children rightly hold objects until the process ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_failure);
  success = immortal(package_attribute("_enums", "HcclResult").attr("HCCL_SUCCESS"));

  module.attr("__version__") = HCCL4PY_VERSION;
  module.def("attach_library", attach_library, "handles"_a);
  module.def("current_device", current_device);
  module.def("needs_device_memory", [] { return library().needs_device_memory; });
  bind_config(module);
  bind_communicator_calls(module);
  bind_operators(module);
  bind_acl(module);
  bind_communicator(module);
  bind_work(module);
  bind_device_memory(module);
}
