// Communicator's methods. Each describes its arrays, applies its size rule, and submits its C call.
#pragma once

#include "comm/communicator.h"
#include "comm/rules.h"

namespace hccl4py {

void bind_communicator(nb::module_& module);
void bind_collectives(nb::class_<Communicator>& type);
void bind_point_to_point(nb::class_<Communicator>& type);

inline Operand input(nb::handle x) { return {x, "x", Role::kInput}; }
inline Operand output(nb::handle out) { return {out, "out", Role::kOutput}; }

template <class Method, class... Parameters>
void bind_method(nb::class_<Communicator>& type, const char* name, Method method,
                 const std::string& summary, const Parameters&... parameters) {
  const std::string doc =
      summary +
      "\n\nWith async_op=True, or on the caller's `stream`, it returns a Work at once.\n"
      "Raises TypeError or ValueError, before anything is sent, for an unsuitable argument,\n"
      "and HcclError if the operation fails.";
  type.def(name, method, parameters..., "async_op"_a = false, any("stream") = nb::none(),
           doc.c_str());
}

}  // namespace hccl4py
