// What Communicator demands of its arguments. Each rule raises TypeError or ValueError.
#pragma once

#include <span>

#include "abi/arguments.h"
#include "comm/operand.h"

namespace hccl4py {

inline uint32_t to_member(nb::handle object, const char* name, uint32_t size) {
  const uint32_t rank = to_rank(object, name);
  if (rank >= size)
    raise(PyExc_ValueError, name, " is ", rank, ", but the communicator has ranks 0 to ", size - 1);
  return rank;
}

inline void check_divisible(const Operand& x, uint32_t parts) {
  if (parts != 1 && x.array.count % parts != 0) {
    raise(PyExc_ValueError, x.array.name, " has ", x.array.count,
          " elements, which do not divide among ", parts, " ranks; pad it, or use the _v form");
  }
}

inline void check_output(const Operand& x, const Operand& out, size_t count) {
  if (x.array.element != out.array.element) {
    raise(PyExc_TypeError, "x is ", x.array.element->name, " but out is ", out.array.element->name,
          "; give them the same type");
  }
  if (out.array.count != count) {
    raise(PyExc_ValueError, "out has ", out.array.count, " elements, but must have ", count,
          " for an x of ", x.array.count);
  }
}

inline void check_apart(const Operand& x, const Operand& out, bool is_standard_in_place) {
  if (!is_standard_in_place && x.overlaps(out)) {
    raise(
        PyExc_ValueError,
        "x and out overlap, and not in this operator's in-place form; give out memory of its own");
  }
}

// No output may overlap any other operand.
void check_all_apart(std::span<const Operand> operands);

// The array must have exactly the sum of `length` counts, `stride` apart.
void check_total(const Operand& operand, const char* name, const uint64_t* counts, size_t length,
                 size_t stride);

// How an array travels unchanged.
struct Moving {
  explicit Moving(const Operand& operand)
      : type(checked(operand.array.element->moved_as)),
        units(operand.array.element->moved_units),
        count(operand.array.count * units) {}

  HcclDataType type;
  size_t units;  // Of `type`, per element.
  uint64_t count;
};

// The interned "sum".
nb::handle default_operation();
// 'sum', 'prod', 'max', 'min' or 'avg'.
const char* operation_name(nb::handle op);

// How an array is reduced. For an average, this sets the target's divisor.
struct Reducing {
  Reducing(nb::handle operation, const Operand& x, Operand& target, uint32_t divisor)
      : type(x.array.element->reduced_as), units(x.array.element->reduced_units) {
    if (!operation.is(default_operation()) || x.array.element->kind > Element::kComplex)
      choose(operation, x, target, divisor);
  }

  HcclDataType type;
  size_t units;
  HcclReduceOp op = HCCL_REDUCE_SUM;

 private:
  void choose(nb::handle operation, const Operand& x, Operand& target, uint32_t divisor);
};

// The blocks of a V form within one array, in units of the HCCL type.
class Blocks {
 public:
  struct Argument {
    nb::handle object;
    const char* name;
  };
  Blocks(Operand& whole, Argument counts, Argument displs, size_t ranks, size_t units);

  const uint64_t* counts() const { return counts_.data(); }
  const uint64_t* displs() const { return displs_.data(); }
  void check_own(const Operand& own, uint32_t rank) const;

 private:
  void place(Operand& whole, Argument displs, size_t ranks);

  const char* name_;
  size_t units_;
  Counts counts_;
  Counts displs_;
};

}  // namespace hccl4py
