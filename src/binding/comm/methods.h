// Communicator's methods. Each describes its arrays, applies its size rule, and submits its C call.
#pragma once

#include <cstring>

#include "arrays/tensor.h"
#include "comm/communicator.h"
#include "comm/rules.h"
#include "define.h"

namespace hccl4py {

void bind_communicator(nb::module_& module);
void bind_collectives(nb::handle type);
void bind_uneven_collectives(nb::handle type);
void bind_point_to_point(nb::handle type);

inline bool is_list(nb::handle x) { return PyList_Check(x.ptr()) || PyTuple_Check(x.ptr()); }

// Whether `x` is a list, a tuple or a mapping, whose arrays are used in place, in one call.
inline bool is_several(nb::handle x) {
  constexpr unsigned long kKinds =
      Py_TPFLAGS_LIST_SUBCLASS | Py_TPFLAGS_TUPLE_SUBCLASS | Py_TPFLAGS_MAPPING;
  return PyType_HasFeature(Py_TYPE(x.ptr()), kKinds) != 0;
}
nb::object transfer_list(Communicator& self, nb::handle arrays, HcclSendRecvType direction,
                         uint32_t peer, uint32_t tag, const Mode& mode);
nb::object all_reduce_list(Communicator& self, nb::handle arrays, nb::handle op, const Mode& mode);
nb::object broadcast_list(Communicator& self, nb::handle arrays, uint32_t root, const Mode& mode);

inline void check_number_call(nb::handle out, const Mode& mode) {
  if (!out.is_none() || !mode.blocks())
    raise(PyExc_TypeError, "x is a number, which takes no out, async_op or stream");
}

// An input and an output, in the order that a launch sees them. A missing array is an empty
// Operand.
struct Pair {
  Operand& x() { return both[0]; }
  Operand& out() { return both[1]; }
  std::array<Operand, 2> both;
};

inline nb::handle result_of(const Operand& operand) {
  return operand.array ? nb::handle(operand.array.object) : nb::none();
}

template <class Callable>
nb::object submit(Communicator& self, Operands operands, nb::handle result, const Mode& mode,
                  const Callable& launch) {
  if (Callbacks::is_inside_one()) [[unlikely]]
    Callbacks::check_may_use(self);
  if (operands.size() == 2 && (operands[0].array.is_by_rank || operands[1].array.is_by_rank))
      [[unlikely]]
    keep_blocks_apart(operands, self.rank);
  return self.queue.submit(mode.origin == 0 ? LaneId::kCollectives : LaneId::kCallbackCollectives,
                           operands, result, mode, launch);
}

// Describes `x`, and an output that is `times / parts` as large: `out`, or a new array of x's kind.
Pair scaled_pair(Communicator& self, nb::handle x, nb::handle out, uint32_t times, uint32_t parts);

inline Operand input(nb::handle x) { return {x, "x", Role::kInput}; }
inline Operand output(nb::handle out) { return {out, "out", Role::kOutput}; }

nb::object broadcast_array(Communicator& self, const Mode& mode, nb::handle x, uint32_t root);
nb::object all_gather_array(Communicator& self, const Mode& mode, nb::handle x, nb::handle out);

// Every rank's value, by a blocking call that is part of `method`.
template <class T>
std::vector<T> all_gather_values(Communicator& self, const Mode& mode, const Method& method,
                                 const T& own) {
  std::vector<T> values(self.size, own);
  const nb::bytearray bytes(values.data(), values.size() * sizeof own);
  all_gather_array(self, mode.as(method), nb::bytes(&own, sizeof own), bytes);
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

// Passes `Function` the four parameters that every method ends with, as one Mode.
template <auto Function, class... Objects>
nb::object with_mode(Communicator& self, Objects... objects, nb::handle async_op, nb::handle stream,
                     nb::handle method, nb::handle epilogue) {
  const Mode mode{!async_op.is(Py_False) && to_truth(async_op, "async_op"), stream,
                  method.is_none() ? nullptr : &nb::cast<const Method&>(method),
                  epilogue.is_none() ? nb::handle() : epilogue,
                  Callbacks::is_inside_one() ? Callbacks::origin_on(self) : 0};
  return Function(self, mode, objects...);
}

template <auto Function, class... Objects>
constexpr auto entry_for(nb::object (* /*function*/)(Communicator&, const Mode&, Objects...)) {
  return static_cast<nb::object (*)(Communicator&, Objects..., nb::handle, nb::handle, nb::handle,
                                    nb::handle)>(with_mode<Function, Objects...>);
}

// The package's own Python may also pass `_as`, a Method, and `_then`, an epilogue.
template <auto Function>
void bind_method(nb::handle type, const char* name, const std::string& parameters,
                 const std::string& summary) {
  const std::string doc =
      summary +
      "\n\nWith async_op=True, or on the caller's `stream`, it returns a Work at once.\n"
      "Raises TypeError or ValueError, before anything is sent, for an unsuitable argument,\n"
      "and HcclError if the operation fails.";
  define<entry_for<Function>(Function)>(
      type, name, parameters + ", async_op=False, stream=None, _as=None, _then=None", doc);
}

}  // namespace hccl4py
