// hccl4py._core.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays/device_memory.h"
#include "comm/methods.h"
#include "comm/objects.h"
#include "flat/flat.h"
#include "npu/kernel.h"
#include "queue/completion_thread.h"
#include "queue/work.h"

namespace hccl4py {
namespace {

void translate_failure(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Failure&) {
    raise_in_python(thrown);
  }
}

// The device that a Communicator takes when it is given none.
std::optional<int32_t> current_device() {
  int32_t device = 0;
  if (library().aclrtGetDevice(&device) == ACL_SUCCESS) return device;
  recent_explanation();
  return std::nullopt;
}

void make_device_memory(DeviceMemory* self, Communicator& owner, nb::handle count,
                        const std::string& type, size_t element_bytes) {
  owner.check_usable();
  new (self) DeviceMemory(to_count(count, "shape"), Element::named(type, element_bytes),
                          owner.device, owner.context);
}

}  // namespace
}  // namespace hccl4py

NB_MODULE(_core, module) {
  using namespace hccl4py;
  // Daemon threads and forked children rightly hold objects until the process ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_failure);
  count_forks();

  bind_config(module);
  flat::bind_communicator_calls(module);
  flat::bind_management_calls(module);
  flat::bind_operators(module);
  nb::list flat_api;
  for (const nb::handle name : module.attr("__dict__")) {
    if (!text_of(name).starts_with('_')) flat_api.append(name);
  }
  module.attr("__all__") = flat_api;

  module.attr("__version__") = HCCL4PY_VERSION;
  module.def("attach_library", attach_library, "handles"_a);
  module.def("current_device", current_device);
  module.def("needs_device_memory", [] { return library().is_chip; });
  module.def("is_engine", [] { return the_library.is_engine(); });
  module.def("element_sizes", element_sizes);
  module.def("stop_threads", [] {
    CompletionThread::instance().stop();
    Callbacks::stop_threads();
  });
  module.def("set_hooks", set_hooks, "hooks"_a);
  flat::bind_acl(module);
  flat::bind_engine_calls(module);
  flat::bind_timing(module);
  bind_communicator(module);
  bind_objects(module);
  bind_work(module);
  bind_method_class(module);
  bind_kernel(module);
  nb::class_<JoinedArrays>(module, "_Joined", nb::is_final())
      .def(nb::init<nb::list, bool>(), "members"_a, "is_by_rank"_a = false);
  bind_device_memory(module).def("__init__", make_device_memory, "comm"_a, "count"_a, "type"_a,
                                 "itemsize"_a);
}
