// The names behind a signature's `method` and `element`, which say what the program called where
// HCCL's arguments cannot. Callers register them. A name's number is a digest, so that ranks need
// not agree on it beforehand, and zero stands for none.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace hccl4py::engine {

// As in Hccl4pyRegisterMethod.
struct MethodName {
  std::string name;
  std::string subject;
  uint32_t shows;
};

struct ElementName {
  std::string name;
  uint64_t bytes;
  uint32_t parts;
};

// Fails with PARA if another method has the same number.
uint32_t register_method(const MethodName& method);
uint32_t register_element(const ElementName& element);

// None for a number that only other processes have registered.
std::optional<MethodName> find_method(uint32_t number);
std::optional<ElementName> find_element(uint32_t number);

}  // namespace hccl4py::engine
