// One array of one call.
#pragma once

#include <span>
#include <vector>

#include "arrays/array.h"

namespace hccl4py {

struct StagingBuffer;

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

  bool overlaps(const Operand& other) const {
    return array && other.array && array.bytes() != 0 && other.array.bytes() != 0 &&
           std::less()(array.data, other.array.data + other.array.bytes()) &&
           std::less()(other.array.data, array.data + array.bytes());
  }

  // Calls visit(range) for each part of the array that the call touches.
  template <class Visitor>
  void for_each_range(const Visitor& visit) const {
    if (parts) {
      for (const ByteRange range : *parts) visit(range);
    } else if (array && array.bytes() != 0) {
      visit(ByteRange{0, array.bytes()});
    }
  }

  // What the operator is given.
  std::byte* address() const { return staged_address != nullptr ? staged_address : array.data; }

  Array array;
  bool is_read = false;
  bool is_written = false;
  std::optional<std::vector<ByteRange>> parts;  // If the call touches only these.
  uint32_t divisor = 1;                         // For an average.
  size_t scratch_bytes = 0;                     // With no array: device memory to scribble on.

  // Set when the call is launched. The request owns the buffer.
  const StagingBuffer* staging = nullptr;
  std::byte* staged_address = nullptr;
};

using Operands = std::span<Operand>;

}  // namespace hccl4py
