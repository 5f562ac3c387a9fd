// The names behind a signature's `method` and `element`, which say what the program called where
// HCCL's arguments cannot. Zero stands for none.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace hccl4py::engine {

struct MethodName {
  enum Shows : uint8_t { kNothing = 0, kElements = 1, kRoot = 2, kList = 4, kOp = 8 };

  const char* name;
  const char* subject;  // Shown before the arguments, unless empty.
  uint8_t shows;
};

// Fails with PARA for an unknown one.
uint8_t method_number(std::string_view key);
const MethodName* find_method(uint8_t number);

struct ElementName {
  std::string name;
  uint64_t bytes;
  uint32_t parts;
};

// A digest of the name, so that ranks need not agree on it beforehand.
uint32_t register_element(const ElementName& element);
// None for a type that only other processes have used.
std::optional<ElementName> find_element(uint32_t number);

}  // namespace hccl4py::engine
