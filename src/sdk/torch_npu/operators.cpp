// libopapi.so for torch_npu: the three operators that its C++ calls below torch's dispatcher. All
// are copies, which Python computes. An operator is two calls: the first makes an executor, and the
// second runs and frees the executor.
#include <hccl4py/host.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "forward.h"
#include "stand_in.h"

namespace {

using Integers = std::vector<int64_t>;

// By aclDataType; 0 for a type that torch lacks, or that has less than a byte.
constexpr std::array<uint8_t, 38> kElementBytes{4, 2, 1, 4, 1,  0, 2, 2, 4, 8, 8, 8, 1,
                                                0, 0, 0, 8, 16, 0, 0, 0, 0, 0, 0, 0, 0,
                                                0, 2, 0, 0, 0,  0, 0, 4, 0, 1, 1, 1};

struct Tensor {
  Hccl4pyKernelOperand operand(const char* name, bool is_written) const {
    return {name,         address,        kElementBytes[type],
            shape.data(), strides.data(), static_cast<int32_t>(shape.size()),
            !is_written,  is_written,     nullptr};
  }
  HostTensor on_host(void* data) const {
    return {data, type, static_cast<int32_t>(shape.size()), shape.data(), strides.data()};
  }

  const std::byte* address;
  int32_t type;
  Integers shape;
  Integers strides;
};

struct Scalar {
  bool is_zero;
};

struct Executor {
  const char* name;
  Tensor out;
  Tensor x;
  Integers padding;
};

std::atomic<CopyFunction> copy_function{nullptr};  // Set once, by Python; release/acquire.

bool is_known(int32_t type) {
  return type >= 0 && static_cast<size_t>(type) < kElementBytes.size() && kElementBytes[type] != 0;
}

aclError prepare(const char* name, const void* out, const void* x, const Integers& padding,
                 uint64_t* workspace_bytes, void** executor) {
  if (out == nullptr || x == nullptr) return ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
  *workspace_bytes = 0;
  *executor =
      new Executor{name, *static_cast<const Tensor*>(out), *static_cast<const Tensor*>(x), padding};
  return ACL_SUCCESS;
}

aclError execute(Executor* given, aclrtStream stream) {
  const std::unique_ptr<Executor> executor(given);
  const auto& [name, out, x, padding] = *executor;
  const CopyFunction copy = copy_function.load(std::memory_order_acquire);
  if (copy == nullptr) return ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
  std::array operands{out.operand("out", true), x.operand("self", false)};
  if (const aclError code = IN_ENGINE(Hccl4pyBeginKernel)(stream, name, operands.data(), 2, -1))
    return code;
  const HostTensor to = out.on_host(operands[0].data);
  const HostTensor from = x.on_host(operands[1].data);
  return copy(&to, &from, padding.data(), padding.size()) ? ACL_SUCCESS
                                                          : ACL_ERROR_RT_INTERNAL_ERROR;
}

template <class Object>
aclError destroy(const Object* object) {
  delete object;
  return ACL_SUCCESS;
}

}  // namespace

void Hccl4pySetCopyFunction(CopyFunction copy) {
  copy_function.store(copy, std::memory_order_release);
}

HCCL4PY_API void* aclCreateTensor(const int64_t* shape, uint64_t dimensions, int32_t type,
                                  const int64_t* strides, int64_t offset, int32_t /*format*/,
                                  const int64_t* /*storage_shape*/, uint64_t /*storage_dimensions*/,
                                  const std::byte* storage) {
  if (!is_known(type)) return nullptr;
  return new Tensor{storage + offset * kElementBytes[type],
                    type,
                    {shape, shape + dimensions},
                    {strides, strides + dimensions}};
}
HCCL4PY_API void* aclCreateIntArray(const int64_t* values, uint64_t count) {
  return new Integers(values, values + count);
}
HCCL4PY_API void* aclCreateScalar(const char* value, int32_t type) {
  return new Scalar{is_known(type) &&
                    std::count(value, value + kElementBytes[type], 0) == kElementBytes[type]};
}
HCCL4PY_API aclError aclDestroyTensor(const void* tensor) {
  return destroy(static_cast<const Tensor*>(tensor));
}
HCCL4PY_API aclError aclDestroyIntArray(const void* array) {
  return destroy(static_cast<const Integers*>(array));
}
HCCL4PY_API aclError aclDestroyScalar(const void* scalar) {
  return destroy(static_cast<const Scalar*>(scalar));
}

HCCL4PY_API aclError aclnnInplaceCopyGetWorkspaceSize(const void* out, const void* x,
                                                      uint64_t* bytes, void** executor) {
  return prepare("aclnnInplaceCopy", out, x, {}, bytes, executor);
}
HCCL4PY_API aclError aclnnCastGetWorkspaceSize(const void* x, int32_t /*type*/, const void* out,
                                               uint64_t* bytes, void** executor) {
  return prepare("aclnnCast", out, x, {}, bytes, executor);
}
HCCL4PY_API aclError aclnnConstantPadNdGetWorkspaceSize(const void* x, const void* padding,
                                                        const void* value, const void* out,
                                                        uint64_t* bytes, void** executor) {
  if (!static_cast<const Scalar*>(value)->is_zero) return ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
  return prepare("aclnnConstantPadNd", out, x, *static_cast<const Integers*>(padding), bytes,
                 executor);
}

#define EXECUTE(name)                                                                \
  HCCL4PY_API aclError name(void* /*workspace*/, uint64_t /*bytes*/, void* executor, \
                            aclrtStream stream) {                                    \
    return execute(static_cast<Executor*>(executor), stream);                        \
  }
EXECUTE(aclnnInplaceCopy)
EXECUTE(aclnnCast)
EXECUTE(aclnnConstantPadNd)
