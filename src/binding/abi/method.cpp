#include "abi/method.h"

#include <nanobind/stl/string.h>

#include "abi/failure.h"

namespace hccl4py {

std::list<Method::Entry>& Method::entries() {
  static auto& all = *new std::list<Entry>;
  return all;
}

Method::Method(std::string name, std::string subject, uint32_t shows)
    : entry_(&entries().emplace_back(Entry{std::move(name), std::move(subject), shows})) {
  register_all();
}

void Method::register_all() {
  if (!the_engine.is_engine()) return;
  for (auto& [name, subject, shows, number] : entries()) {
    if (number == 0)
      call(the_engine.Hccl4pyRegisterMethod, name.c_str(), subject.c_str(), shows, &number);
  }
}

void bind_method_class(nb::module_& module) {
  nb::class_<Method>(module, "_Method", nb::is_final())
      .def(
          "__init__",
          [](Method* self, std::string name, std::string subject, bool elements, bool root) {
            new (self)
                Method(std::move(name), std::move(subject),
                       (elements ? HCCL4PY_SHOW_ELEMENTS : 0) | (root ? HCCL4PY_SHOW_ROOT : 0));
          },
          "name"_a, "subject"_a = "", "shows_elements"_a = false, "shows_root"_a = false)
      .def("with_root", &Method::with_root);
}

}  // namespace hccl4py
