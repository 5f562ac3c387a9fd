// The one place that describes an array, whatever library it comes from.
#pragma once

#include <optional>
#include <vector>

#include "abi/buffer.h"
#include "arrays/dlpack.h"
#include "arrays/element.h"
#include "layout.h"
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

  // Makes this a *joined* array: several arrays of one type, which staging puts one after another.
  void append(Array member);

  // The members of a joined array, or else the array itself.
  std::span<Array> pieces() { return members.empty() ? std::span(this, 1) : members; }
  std::span<const Array> pieces() const { return const_cast<Array*>(this)->pieces(); }
  // Whether its elements lie one after another from `data`.
  bool is_packed() const { return !layout && members.empty(); }
  // Whether an operator can use it with no copy.
  bool is_usable() const { return is_packed() || lies_apart; }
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
  bool is_held = false;  // Its memory stays valid even if torch moves the tensor elsewhere.
  std::vector<Array> members;
  bool is_by_rank = false;  // Each member is one rank's block.
  bool lies_apart = false;  // The operator is told each member's address.

  Buffer buffer;
  nb::object keeper;          // A DLPack capsule, or a torch tensor's storage.
  size_t storage_offset = 0;  // In bytes.
};

// How the package's Python passes a joined array. It has at least one member.
struct JoinedArrays {
  nb::list members;
  bool is_by_rank;
};

// The same as Array's constructor, for an array that must be in host memory.
Array host_array(nb::handle source, const char* argument, Role role);

bool is_number(nb::handle object);
// NumPy's scalars are both numbers and arrays.
bool is_numpy_scalar(nb::handle object);

// For the describers. `strides` are in units of `stride_bytes`; null means C order.
void set_shape(Array& array, std::span<const int64_t> shape, const int64_t* strides,
               size_t stride_bytes);
void read_dlpack(Array& array, const dlpack::Tensor& tensor);

}  // namespace hccl4py
