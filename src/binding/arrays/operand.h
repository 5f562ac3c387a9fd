// One array of one call.
#pragma once

#include <span>
#include <vector>

#include "arrays/array.h"

namespace hccl4py {

struct ByteRange {
  size_t offset;
  size_t bytes;
};

struct Operand {
  Operand() = default;
  Operand(nb::handle source, const char* name, Role role)
      : array(source, name, role),
        is_read(role == Role::kInput),
        is_written(role == Role::kOutput) {}

  // Calls visit(region) for each part of the array that the call touches.
  template <class Visitor>
  void for_each_region(const Visitor& visit) const {
    if (parts) {
      for (const ByteRange range : *parts)
        visit(Region{array.data + range.offset, array.data + range.offset + range.bytes});
      return;
    }
    for (const Array& piece : array.pieces()) {
      if (piece && piece.bytes() != 0) visit(piece.region());
    }
  }

  // The address that the operator is given. For members that lie apart, it need only be unique.
  std::byte* address() const {
    if (staged_address != nullptr) return staged_address;
    return array.lies_apart ? reinterpret_cast<std::byte*>(const_cast<Array*>(array.members.data()))
                            : array.data;
  }

  Array array;
  bool is_read = false;
  bool is_written = false;
  std::optional<std::vector<ByteRange>> parts;  // If the call touches only these ranges.
  // With no array: the size of a scratch buffer on the device.
  size_t scratch_bytes = 0;
  // Even where the operator could use the array as it lies.
  bool must_stage = false;

  // A chip has no average: it sums, in FP32 if `widens`, and the host divides.
  bool widens = false;
  uint32_t divisor = 1;
  bool is_truth = false;  // A chip reduces truth values as numbers, so they must be 0 or 1.

  // Set when the call is launched, if it is staged. The request owns the memory.
  std::byte* staged_address = nullptr;
  std::byte* staged_on_host = nullptr;  // Null if the array is copied straight to the device.
};

using Operands = std::span<Operand>;

}  // namespace hccl4py
