// The definition of every result, one element at a time. The vector kernels must equal it, and
// use it for their ragged ends.
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "kernels/kernels.h"
#include "kernels/select.h"

namespace hccl4py::engine {
namespace {

// How a type is stored, and the type that it is computed in.
template <class T>
struct Format {
  using Stored = T;
  static T decode(T stored) { return stored; }
  static T encode(T value) {
    if constexpr (std::is_floating_point_v<T>) {
      if (std::isnan(value)) return std::numeric_limits<T>::quiet_NaN();
    }
    return value;
  }
};

template <>
struct Format<Fp16> : Fp16 {};
template <>
struct Format<Bfp16> : Bfp16 {};

template <class T>
auto load(const std::byte* at) {
  typename Format<T>::Stored stored;
  std::memcpy(&stored, at, sizeof stored);
  return Format<T>::decode(stored);
}

template <class T, class Value>
void store(std::byte* at, Value value) {
  const auto stored = Format<T>::encode(value);
  std::memcpy(at, &stored, sizeof stored);
}

template <HcclReduceOp Op, class Value>
Value combine(Value a, Value b) {
  // Without this, 16-bit operands would be promoted to int, whose product overflows.
  using Wide = std::common_type_t<Value, unsigned>;
  if constexpr (Op == HCCL_REDUCE_SUM) {
    return static_cast<Value>(Wide{a} + Wide{b});
  } else if constexpr (Op == HCCL_REDUCE_PROD) {
    return static_cast<Value>(Wide{a} * Wide{b});
  } else {
    bool a_is_less = a < b;
    if constexpr (std::is_floating_point_v<Value>) {
      if (std::isunordered(a, b)) return std::numeric_limits<Value>::quiet_NaN();
      if (a == b) a_is_less = std::signbit(a);
    }
    return a_is_less == (Op == HCCL_REDUCE_MIN) ? a : b;
  }
}

template <class T, HcclDataType, HcclReduceOp Op>
struct ScalarKernel {
  static void run(const Reduction& job, size_t begin, size_t end) {
    for (size_t at = begin; at < end; at += sizeof(typename Format<T>::Stored)) {
      auto value = load<T>(job.inputs[0] + at);
      for (size_t i = 1; i < job.input_count; ++i) {
        value = combine<Op>(value, load<T>(job.inputs[i] + at));
      }
      if constexpr (Op == HCCL_REDUCE_SUM && std::is_floating_point_v<decltype(value)>) {
        if (job.divisor != 1) value /= static_cast<decltype(value)>(job.divisor);
      }
      store<T>(job.output + at, value);
      if (job.mirror != nullptr) store<T>(job.mirror + at, value);
    }
  }
};

template <class From, class To>
void convert(std::byte* to, const std::byte* from, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    store<To>(to + i * sizeof(typename Format<To>::Stored),
              load<From>(from + i * sizeof(typename Format<From>::Stored)));
  }
}

void plain_copy(std::byte* to, const std::byte* from, size_t bytes) {
  std::memcpy(to, from, bytes);
}

}  // namespace

const KernelSet kScalarKernels{
    .name = "scalar",
    .runs_here = [] { return true; },
    .reducer = select_kernel<ScalarKernel>,
    .copy = plain_copy,
    .stream_copy = plain_copy,
    .widen =
        [](HcclDataType type, std::byte* to, const std::byte* from, size_t count) {
          (type == HCCL_DATA_TYPE_FP16 ? convert<Fp16, float> : convert<Bfp16, float>)(to, from,
                                                                                       count);
        },
    .narrow =
        [](HcclDataType type, std::byte* to, const std::byte* from, size_t count) {
          (type == HCCL_DATA_TYPE_FP16 ? convert<float, Fp16> : convert<float, Bfp16>)(to, from,
                                                                                       count);
        },
};

}  // namespace hccl4py::engine
