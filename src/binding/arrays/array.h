// The one place that describes an array, whatever library it comes from.
#pragma once

#include <optional>

#include "arrays/buffer.h"
#include "arrays/dlpack.h"
#include "arrays/element.h"
#include "arrays/layout.h"
#include "python.h"

namespace hccl4py {

enum class Role : uint8_t { kInput, kOutput };

// Memory, and whatever keeps it alive. Made and destroyed with the GIL held.
struct Array {
  enum class Kind : uint8_t { kOther, kNumpy, kTensor, kDeviceArray };

  // No array at all.
  Array() = default;
  // Raises TypeError or ValueError, naming the argument and the fix. It never copies.
  Array(nb::handle source, const char* argument, Role role);

  // The NumPy array whose memory this one views.
  nb::handle numpy_owner() const;
  Region region() const { return Region::of(data, bytes(), layout); }

  // For an array in host memory: its elements, to and from C order.
  void pack(std::byte* packed) const;
  void unpack(const std::byte* packed) const;

  bool is_npu_tensor() const { return device && kind == Kind::kTensor; }
  size_t bytes() const { return count * element->bytes; }
  explicit operator bool() const { return element != nullptr; }

  const char* name = nullptr;
  nb::object object;
  std::byte* data = nullptr;  // Of element 0.
  size_t count = 0;
  const Element* element = nullptr;
  std::shared_ptr<const Layout> layout;  // Null for C order.
  std::optional<int32_t> device;         // None for host memory.
  Kind kind = Kind::kOther;
  // Those of the Part that it came in, if any.
  const char* method = nullptr;
  uint32_t method_root = 0;

  Buffer buffer;
  nb::object keeper;          // A DLPack capsule, or a torch tensor's storage.
  size_t storage_offset = 0;  // In bytes.
};

// An array that travels for a method written in Python, which the ranks compare and errors show.
struct Part {
  nb::object array;
  const char* method;  // Immortal.
  uint32_t root;       // The method's, where the operator has none.
};

// The same as Array's constructor, for an array that must be in host memory.
Array host_array(nb::handle source, const char* argument, Role role);

bool is_number(nb::handle object);
// NumPy's scalars are both numbers and arrays.
bool is_numpy_scalar(nb::handle object);

void bind_part(nb::module_& module);

// For the describers. `strides` are in units of `stride_bytes`; null means C order.
void set_shape(Array& array, std::span<const int64_t> shape, const int64_t* strides,
               size_t stride_bytes);
void read_dlpack(Array& array, const dlpack::Tensor& tensor);

}  // namespace hccl4py
