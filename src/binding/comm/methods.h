// Communicator's methods. Each describes its arrays, applies its size rule, and submits its C call.
#pragma once

#include "comm/communicator.h"
#include "comm/rules.h"
#include "define.h"

namespace hccl4py {

void bind_communicator(nb::module_& module);
void bind_collectives(nb::handle type);
void bind_point_to_point(nb::handle type);

inline Operand input(nb::handle x) { return {x, "x", Role::kInput}; }
inline Operand output(nb::handle out) { return {out, "out", Role::kOutput}; }

template <auto Method>
void bind_method(nb::handle type, const char* name, const std::string& parameters,
                 const std::string& summary) {
  const std::string doc =
      summary +
      "\n\nWith async_op=True, or on the caller's `stream`, it returns a Work at once.\n"
      "Raises TypeError or ValueError, before anything is sent, for an unsuitable argument,\n"
      "and HcclError if the operation fails.";
  define<Method>(type, name, parameters + ", async_op=False, stream=None", doc);
}

}  // namespace hccl4py
