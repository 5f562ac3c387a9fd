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

  // By NumPy's and torch's name. An unknown one is opaque: it only moves. Needs the GIL.
  static const Element& named(std::string_view name, size_t bytes);
};

// The known types, by name, and their sizes in bytes.
std::map<std::string, size_t> element_sizes();

// Divides floats of type `reduced_as` in host memory, rounding once.
void divide(const Element& element, void* data, size_t bytes, uint32_t divisor);

}  // namespace hccl4py
