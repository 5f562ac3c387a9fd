// The types of array elements, and what HCCL calls them.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "abi/library.h"

namespace hccl4py {

// There is one Element for each type, so two arrays have the same type if they have the same one.
struct Element {
  enum Kind : uint8_t { kInteger, kFloat, kComplex, kBool, kOpaque };

  std::string name;
  size_t bytes;
  Kind kind;
  HcclDataType moved_as;    // UINT8 for what HCCL lacks.
  HcclDataType reduced_as;  // For a complex number, the type of its parts.
  size_t moved_units;       // How many of each make one element.
  size_t reduced_units;
  mutable uint32_t number = 0;

  // Whether HCCL has a type for it, so that the ranks need compare nothing more.
  bool is_native() const { return moved_as == reduced_as; }
  // Its number in the host engine; 0 on a chip. Needs the GIL.
  uint32_t engine_number() const;

  // By NumPy's and torch's name. An unknown one is opaque: it only moves. Needs the GIL.
  static const Element& named(std::string_view name, size_t bytes);
};

// The known types, by name, and their sizes in bytes.
std::map<std::string, size_t> element_sizes();

// Lets the engine name these types in errors, whichever rank has used them.
void register_known_elements();

// Makes every byte that is not 0 a 1.
void normalise_truths(std::byte* data, size_t count);

// Floats of HCCL's type `type`, in host memory and in place. 16-bit ones are widened to FP32, so
// the memory has room for that.
void widen(HcclDataType type, std::byte* data, size_t count);
// Divides them, and narrows 16-bit ones again, with one rounding.
void divide_and_narrow(HcclDataType type, std::byte* data, size_t count, uint32_t divisor);

}  // namespace hccl4py
