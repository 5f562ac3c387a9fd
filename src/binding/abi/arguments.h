// Python objects to the C values of the flat API. Numbers never wrap.
#pragma once

#include <array>
#include <limits>
#include <vector>

#include "abi/failure.h"
#include "python.h"

namespace hccl4py {

uint64_t to_unsigned_slowly(nb::handle object, const char* name, uint64_t most);

template <class T>
T to_unsigned(nb::handle object, const char* name) {
  if (PyLong_Check(object.ptr())) [[likely]] {
    int overflow = 0;
    const long value = PyLong_AsLongAndOverflow(object.ptr(), &overflow);
    if (value >= 0 && static_cast<uint64_t>(value) <= std::numeric_limits<T>::max()) [[likely]] {
      return static_cast<T>(value);
    }
  }
  return static_cast<T>(to_unsigned_slowly(object, name, std::numeric_limits<T>::max()));
}

bool to_truth(nb::handle object, const char* name);
int32_t to_int32(nb::handle object, const char* name);

inline uint64_t to_count(nb::handle object, const char* name) {
  return to_unsigned<uint64_t>(object, name);
}
inline uint32_t to_rank(nb::handle object, const char* name) {
  return to_unsigned<uint32_t>(object, name);
}

inline HcclDataType to_data_type(nb::handle object, const char* name = "data_type") {
  return checked(static_cast<HcclDataType>(to_unsigned<uint32_t>(object, name)));
}

inline HcclReduceOp to_reduce_op(nb::handle object) {
  return static_cast<HcclReduceOp>(to_unsigned<uint32_t>(object, "reduce_op"));
}

// A str, bytes or a PathLike, as the file system spells it.
std::string to_path(nb::handle object);

void* to_address_slowly(nb::handle object, const char* name);

// An int, a ctypes.c_void_p or None.
inline void* to_address(nb::handle object, const char* name) {
  if (PyLong_CheckExact(object.ptr())) [[likely]]
    return reinterpret_cast<void*>(to_unsigned<uintptr_t>(object, name));
  return to_address_slowly(object, name);
}

// Python's HcclComm. The pointer is guarded by the GIL, and is null once destroyed.
struct CommHandle {
  HcclComm pointer = nullptr;

  static inline nb::handle type;
  static CommHandle* in(nb::handle object) {
    return object.type().is(type) ? nb::inst_ptr<CommHandle>(object) : nullptr;
  }
};

[[noreturn, gnu::cold]] void throw_cleared(const char* function);

// An HcclComm, or an address.
inline HcclComm to_comm(nb::handle object, const char* function) {
  const CommHandle* const handle = CommHandle::in(object);
  if (handle == nullptr) return to_address(object, "hccl_comm");
  if (handle->pointer == nullptr) throw_cleared(function);
  return handle->pointer;
}

// One number per rank, or per pair of ranks, from a sequence or an integer array.
class Counts {
 public:
  enum class Shape : uint8_t { kList, kMatrix };
  Counts(nb::handle object, const char* name, size_t ranks, Shape shape = Shape::kList);
  // Zeros.
  explicit Counts(size_t length);

  const uint64_t* data() const { return large_.empty() ? small_.data() : large_.data(); }
  uint64_t* data() { return large_.empty() ? small_.data() : large_.data(); }
  uint64_t& operator[](size_t index) { return data()[index]; }
  uint64_t operator[](size_t index) const { return data()[index]; }

 private:
  bool read_buffer(nb::handle object, size_t ranks, size_t length);

  std::array<uint64_t, 16> small_{};
  std::vector<uint64_t> large_;
};

// Whether the flat API should pass `object` on as an address, in place of reading it as counts.
bool is_address(nb::handle object);

}  // namespace hccl4py
