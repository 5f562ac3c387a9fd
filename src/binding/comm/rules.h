// What Communicator demands of its arguments. Each rule raises TypeError or ValueError.
#pragma once

#include <functional>
#include <span>

#include "abi/arguments.h"
#include "abi/launch.h"
#include "arrays/operand.h"
#include "data_types.h"
#include "queue/request_queue.h"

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

// A strided or joined array is staged, which keeps `x` and `out` apart.
inline void check_apart(const Operand& x, const Operand& out, bool is_standard_in_place) {
  if (is_standard_in_place || !x.array || !out.array || !x.array.is_packed() ||
      !out.array.is_packed())
    return;
  if (x.array.bytes() != 0 && out.array.bytes() != 0 &&
      std::less()(x.array.data, out.array.data + out.array.bytes()) &&
      std::less()(out.array.data, x.array.data + x.array.bytes())) {
    raise(
        PyExc_ValueError,
        "x and out overlap, and not in this operator's in-place form; give out memory of its own");
  }
}

// Whether `part` starts `offset` bytes into `whole`.
inline bool is_block_of(const Operand& part, const Operand& whole, size_t offset) {
  return part.array.is_packed() && whole.array.is_packed() &&
         part.array.data == whole.array.data + offset;
}

// Calls visit(a, b) for each two operands that share memory, unless both are inputs and
// `only_written`.
void for_each_overlap(Operands operands, bool only_written,
                      const std::function<void(Operand&, Operand&)>& visit);

// The sum of `length` counts, `stride` apart.
uint64_t total_of(const char* name, const uint64_t* counts, size_t length, size_t stride);
// The array must have exactly as many elements as the sum of the counts.
void check_total(const Operand& operand, const char* name, const uint64_t* counts, size_t length,
                 size_t stride);

// `own` must have as many elements as this rank's entry in a list of counts.
void check_entry(const Operand& own, const char* list, uint32_t rank, uint64_t entry);

// What the host engine is told beside an operator's arguments.
struct Described {
  explicit Described(const Mode& mode)
      : description{0, 0, 0, HCCL4PY_REDUCE_AS_GIVEN, mode.origin, nullptr, nullptr, nullptr} {
    if (mode.method != nullptr) [[unlikely]]
      belongs_to(*mode.method, mode.method->root);
  }
  Described(const Element& element, const Mode& mode) : Described(mode) {
    if (!element.is_native()) description.element = element.engine_number();
  }

  template <class... Arguments>
  void launch(const Arguments&... arguments) const {
    const auto& [method, element, tag, reduction, origin, source, sent, received] = description;
    if ((method | element | tag | reduction | origin) == 0 && source == nullptr &&
        sent == nullptr && received == nullptr) [[likely]]
      return hccl4py::launch(arguments...);
    launch_described(&description, arguments...);
  }

  template <class... Arguments>
  static void launch_described(const Hccl4pyCallDescription* descriptions,
                               const Arguments&... arguments) {
    const auto forget = [](const void* /*descriptions*/) {
      the_engine.Hccl4pyDescribeCalls(nullptr);
    };
    const std::unique_ptr<const void, decltype(forget)> scope(descriptions);
    the_engine.Hccl4pyDescribeCalls(descriptions);
    hccl4py::launch(arguments...);
  }

  // Sets the tag, and the method unless the call is already part of another method.
  void belongs_to(const Method& method, uint32_t tag) {
    if (description.method == 0) description.method = method.number();
    description.tag = tag;
  }

  Hccl4pyCallDescription description;
};

// For an input and an output, either of which is joined by rank: leaves the members unstaged, if
// the back end can take their addresses, and if they overlap at most in this rank's own block.
void keep_blocks_apart(Operands pair, uint32_t rank);

// A launch that tells the engine the addresses of the members that keep_blocks_apart left unstaged.
class BlockAddresses {
 public:
  BlockAddresses(const Described& how, const Operand* pair);

  template <class... Arguments>
  void launch(const Arguments&... arguments) const {
    how_.launch(arguments...);
  }

 private:
  Described how_;
  std::array<std::vector<void*>, 2> tables_;
};

// How an array travels unchanged.
struct Moving : Described {
  Moving(const Operand& operand, const Mode& mode)
      : Described(*operand.array.element, mode),
        type(operand.array.element->moved_as),
        units(operand.array.element->moved_units),
        count(operand.array.count * units) {
    if (type >= HCCL_DATA_TYPE_HIF8 && !backend().moves_float8) [[unlikely]] {
      type = HCCL_DATA_TYPE_UINT8;
      description.element = operand.array.element->engine_number();
    }
  }

  HcclDataType type;
  size_t units;  // Of `type`, per element.
  uint64_t count;
};

// The interned "sum".
nb::handle default_operation();
// The first four are HcclReduceOp. The last three are for the torch back end, on the host engine.
enum class Operation : uint32_t { kSum, kProduct, kMax, kMin, kAverage, kAnd, kOr, kXor };
Operation to_operation(nb::handle op, Operation last = Operation::kXor);
const char* name_of(Operation operation);

// How arrays of one type are reduced among `ranks`. It marks the operands that must be converted
// for a chip.
struct Reducing : Described {
  Reducing(nb::handle operation, Operands operands, uint32_t ranks, const Mode& mode)
      : Described(*operands[0].array.element, mode),
        type(operands[0].array.element->reduced_as),
        units(operands[0].array.element->reduced_units) {
    if (!operation.is(default_operation()) || operands[0].array.element->kind > Element::kComplex)
      choose(operation, operands, ranks);
  }

  HcclDataType type;
  size_t units;
  HcclReduceOp op = HCCL_REDUCE_SUM;

 private:
  void choose(nb::handle given, Operands operands, uint32_t ranks);
  void average(Operands operands, uint32_t ranks);
};

// The blocks of a V form within one array, in units of the HCCL type.
class Blocks {
 public:
  struct Argument {
    nb::handle object;
    const char* name;
  };
  Blocks(Operand& whole, Argument counts, Argument displs, size_t ranks, size_t units);

  // Packed, with `count` elements each.
  static Blocks equal(size_t count, size_t ranks, size_t units);
  // `count` units for one rank, and nothing for the others.
  static Blocks only(uint32_t rank, uint64_t count, size_t ranks);

  const uint64_t* counts() const { return counts_.data(); }
  // For a block that stays where it is.
  void skip(uint32_t rank) { counts_[rank] = 0; }
  const uint64_t* displs() const { return displs_.data(); }
  // In bytes, within an array of this type.
  size_t offset_of(uint32_t rank, const Element& element) const {
    return units_ == 0 ? 0 : displs_[rank] / units_ * element.bytes;
  }
  // A chip ignores the displacement when there is one rank. Zeroes the displacement, and returns
  // its former value in bytes.
  size_t take_lone_offset(HcclDataType type, size_t ranks) {
    return ranks == 1 ? std::exchange(displs_[0], 0) * element_bytes(type) : 0;
  }
  void check_own(const Operand& own, uint32_t rank) const;

 private:
  Blocks(size_t ranks, size_t units) : name_(""), units_(units), counts_(ranks), displs_(ranks) {}
  void place(Operand& whole, Argument displs, size_t ranks);

  const char* name_;
  size_t units_;
  Counts counts_;
  Counts displs_;
};

}  // namespace hccl4py
