// The types of array elements, and what HCCL calls them.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "abi/library.h"

namespace hccl4py {

// There is one Element for each type, so types are compared by the Element's address.
struct Element {
  enum Kind : uint8_t { kInteger, kFloat, kComplex, kBool, kOpaque };

  std::string name;
  size_t bytes;
  Kind kind;
  HcclDataType moved_as;    // UINT8 for what HCCL lacks.
  HcclDataType reduced_as;  // For a complex number, the type of its parts.
  size_t moved_units;       // How many of moved_as, and of reduced_as, make one element.
  size_t reduced_units;
  mutable uint32_t number = 0;

  // Whether HCCL has a type for it, so that the ranks need compare nothing more.
  bool is_native() const { return moved_as == reduced_as; }
  // Its number in the host engine; 0 until the engine has been loaded. Needs the GIL.
  uint32_t engine_number() const;

  // By NumPy's and torch's name. A type with an unknown name is opaque: it can be moved, but not
  // reduced. Needs the GIL.
  static const Element& named(std::string_view name, size_t bytes);
};

// The known types, by name, and their sizes in bytes.
std::map<std::string, size_t> element_sizes();

// Lets the engine name the known types in errors, whichever rank has used them.
void register_known_elements();

// Makes every byte that is not 0 a 1.
void normalise_truths(std::byte* data, size_t count);

// Widens 16-bit floats to FP32 in place, in host memory, so `data` must have room for the result.
// Does nothing for other types.
void widen(HcclDataType type, std::byte* data, size_t count);
// Divides floats in place. For a 16-bit `type`, they are FP32 and are narrowed with one rounding.
void divide_and_narrow(HcclDataType type, std::byte* data, size_t count, uint32_t divisor);

}  // namespace hccl4py
