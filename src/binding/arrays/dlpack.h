// The parts of the DLPack ABI, versions 0.8 to 1.x, that a consumer needs.
#pragma once

#include <cstdint>

namespace hccl4py::dlpack {

enum DeviceType : int32_t { kCpu = 1, kCudaHost = 3, kExtension = 12, kAscend = 21 };

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t dimensions;
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;  // In elements; null means C order.
  uint64_t byte_offset;
};

// What a capsule named "dltensor_versioned" holds. A "dltensor" capsule starts with its Tensor.
struct VersionedTensor {
  static constexpr uint64_t kReadOnly = 1;
  static constexpr uint64_t kCopied = 2;

  uint32_t major;
  uint32_t minor;
  void* context;
  void (*deleter)(VersionedTensor* self);
  uint64_t flags;
  Tensor tensor;
};

// What a type's __dlpack_c_exchange_api__ holds.
struct ExchangeApi {
  uint32_t major;
  uint32_t minor;
  void* previous;
  void* allocate;
  void* export_managed;
  int (*import_managed)(VersionedTensor* tensor, void** object);
  int (*view)(void* object, Tensor* tensor);
};

}  // namespace hccl4py::dlpack
