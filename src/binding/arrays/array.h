// The one place that describes an array, whatever library it comes from.
#pragma once

#include <optional>

#include "arrays/buffer.h"
#include "arrays/element.h"
#include "python.h"

namespace hccl4py {

enum class Role : uint8_t { kInput, kOutput };

// C-contiguous memory, and whatever keeps it alive. Made and destroyed with the GIL held.
struct Array {
  enum class Kind : uint8_t { kOther, kNumpy, kTensor, kDeviceArray };

  // No array at all.
  Array() = default;
  // Raises TypeError or ValueError, naming the argument and the fix. It never copies.
  Array(nb::handle source, const char* argument, Role role);

  // Another thread may have moved a tensor's storage, if Python code has run since it was
  // described.
  void refresh_address();
  // The NumPy array whose memory this one views.
  nb::handle numpy_owner() const;

  bool is_torch_tensor() const;
  bool is_npu_tensor() const { return device && kind == Kind::kTensor; }
  size_t bytes() const { return count * element->bytes; }
  explicit operator bool() const { return element != nullptr; }

  const char* name = nullptr;
  nb::object object;
  std::byte* data = nullptr;
  size_t count = 0;
  const Element* element = nullptr;
  std::optional<int32_t> device;  // None for host memory.
  Kind kind = Kind::kOther;

  Buffer buffer;
  nb::object keeper;
};

// The same, for an array that must be in host memory.
Array host_array(nb::handle source, const char* argument, Role role);

bool is_number(nb::handle object);

}  // namespace hccl4py
