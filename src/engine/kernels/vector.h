// The vector kernels, written once with the compiler's vector extensions.
//
// Each instruction set includes this from a file of its own, compiled with its own flags, and
// supplies as `Isa` only what compilers do not find by themselves:
//   kBytes                  the register width
//   load_fp16, pack_fp16    conversions between FP16 and FP32
//   stream, fence           a store that bypasses the cache, and the barrier that follows them
// Everything here depends on Isa, which has internal linkage. Otherwise the linker could give an
// AVX-512 copy of some inline function to a caller on a processor without it.
#pragma once

#include <cstring>
#include <type_traits>

#include "kernels/kernels.h"
#include "kernels/select.h"

namespace hccl4py::engine {

template <class T, size_t Bytes>
struct VectorOf {
  using Type [[gnu::vector_size(Bytes)]] = T;
};

template <class Isa>
struct VectorKernels {
  static constexpr size_t kBytes = Isa::kBytes;
  static constexpr size_t kLineBytes = 64;
  // Two cache lines per input and iteration hide the latency of the loop over inputs.
  static constexpr size_t kUnroll = kBytes == 16 ? 4 : 128 / kBytes;

  template <class T>
  using Vector = typename VectorOf<T, kBytes>::Type;
  using Words = Vector<uint32_t>;
  using Floats = Vector<float>;

  // One register of 16-bit floats, widened.
  struct FloatPair {
    Floats first, second;
  };

  template <class V>
  static V load(const std::byte* at) {
    V vector;
    std::memcpy(&vector, at, sizeof vector);
    return vector;
  }

  template <class V>
  static void store(std::byte* at, V vector) {
    std::memcpy(at, &vector, sizeof vector);
  }

  template <class V>
  static auto is_nan(V x) {
    return x != x;  // NOLINT(misc-redundant-expression)
  }

  template <class T>
  static Vector<T> canonical(Vector<T> x) {
    if constexpr (std::is_floating_point_v<T>) {
      return is_nan(x) ? static_cast<T>(__builtin_nan("")) : x;
    } else {
      return x;
    }
  }

  static Words round_to_bfp16(Floats x) {
    const auto bits = reinterpret_cast<Words>(canonical<float>(x));
    return bits + 0x7FFF + (bits >> 16 & 1);
  }

  template <class T>
  static auto decode(const std::byte* at) {
    if constexpr (std::is_same_v<T, Fp16>) {
      return FloatPair{Isa::load_fp16(at), Isa::load_fp16(at + kBytes / 2)};
    } else if constexpr (std::is_same_v<T, Bfp16>) {
      // Even and odd elements part ways, which needs no shuffle in either direction.
      const auto words = load<Words>(at);
      return FloatPair{reinterpret_cast<Floats>(words << 16),
                       reinterpret_cast<Floats>(words & 0xFFFF0000)};
    } else {
      return load<Vector<T>>(at);
    }
  }

  template <class T, class Value>
  static Words encode(Value value) {
    if constexpr (std::is_same_v<T, Fp16>) {
      return reinterpret_cast<Words>(
          Isa::pack_fp16(canonical<float>(value.first), canonical<float>(value.second)));
    } else if constexpr (std::is_same_v<T, Bfp16>) {
      return round_to_bfp16(value.first) >> 16 | (round_to_bfp16(value.second) & 0xFFFF0000);
    } else {
      return reinterpret_cast<Words>(canonical<T>(value));
    }
  }

  template <HcclReduceOp Op, class V>
  static V combine(V a, V b) {
    if constexpr (std::is_same_v<V, FloatPair>) {
      return {combine<Op>(a.first, b.first), combine<Op>(a.second, b.second)};
    } else if constexpr (Op == HCCL_REDUCE_SUM) {
      return a + b;
    } else if constexpr (Op == HCCL_REDUCE_PROD) {
      return a * b;
    } else if constexpr (std::is_integral_v<std::remove_cvref_t<decltype(a[0])>>) {
      return Op == HCCL_REDUCE_MAX ? (a > b ? a : b) : (a < b ? a : b);
    } else if constexpr (Op == HCCL_REDUCE_MAX) {
      return -combine<HCCL_REDUCE_MIN>(-a, -b);
    } else {
      // The two choices differ only for zeros of unlike sign and for NaN. Or-ing their bits gives
      // -0 in the first case and a NaN in the second.
      return reinterpret_cast<V>(reinterpret_cast<Words>(a < b ? a : b) |
                                 reinterpret_cast<Words>(b < a ? b : a));
    }
  }

  template <class Real>
  struct Divider {
    explicit Divider(uint32_t by)
        : multiplies((by & (by - 1)) == 0),
          operand(multiplies ? 1 / static_cast<Real>(by) : static_cast<Real>(by)) {}

    template <class V>
    V operator()(V value) const {
      if constexpr (std::is_same_v<V, FloatPair>) {
        return {(*this)(value.first), (*this)(value.second)};
      } else if constexpr (std::is_floating_point_v<std::remove_cvref_t<decltype(value[0])>>) {
        return multiplies ? value * operand : value / operand;
      } else {
        return value;
      }
    }

    bool multiplies;  // For a power of two, multiplying gives the same bits in far less time.
    Real operand;
  };

  static size_t bytes_to_line(const std::byte* at) {
    return -reinterpret_cast<uintptr_t>(at) % kLineBytes;
  }

  template <class T, HcclDataType Type, HcclReduceOp Op>
  struct Kernel {
    static constexpr size_t kElementBytes = std::is_empty_v<T> ? 2 : sizeof(T);

    static void run(const Reduction& job, size_t begin, size_t end) {
      static const ReduceKernel scalar = kScalarKernels.reducer(Type, Op);
      if (end - begin < kBytes) return scalar(job, begin, end);
      const size_t head = bytes_to_line(job.output + begin);
      if (job.streaming && head % kElementBytes == 0 && head <= end - begin) {
        scalar(job, begin, begin + head);
        begin = sweep<kUnroll, true>(job, begin + head, end);
        Isa::fence();
      }
      begin = sweep<kUnroll, false>(job, begin, end);
      begin = sweep<1, false>(job, begin, end);
      if (begin < end) scalar(job, begin, end);
    }

    // Returns where it stopped. `job` is a copy so that no store can alias it.
    template <size_t Unroll, bool Streaming>
    static size_t sweep(const Reduction job, size_t at, size_t end) {
      const Divider<std::conditional_t<std::is_same_v<T, double>, double, float>> divide(
          job.divisor);
      for (; at + Unroll * kBytes <= end; at += Unroll * kBytes) {
        decltype(decode<T>(nullptr)) values[Unroll];
        const std::byte* input = job.inputs[0] + at;
#pragma GCC unroll 4
        for (size_t u = 0; u < Unroll; ++u) values[u] = decode<T>(input + u * kBytes);
        for (size_t i = 1; i < job.input_count; ++i) {
          input = job.inputs[i] + at;
#pragma GCC unroll 4
          for (size_t u = 0; u < Unroll; ++u) {
            values[u] = combine<Op>(values[u], decode<T>(input + u * kBytes));
          }
        }
#pragma GCC unroll 4
        for (size_t u = 0; u < Unroll; ++u) {
          if (Op == HCCL_REDUCE_SUM && job.divisor != 1) values[u] = divide(values[u]);
          const Words result = encode<T>(values[u]);
          put<Streaming>(job.output + at + u * kBytes, result);
          if (job.mirror != nullptr) store(job.mirror + at + u * kBytes, result);
        }
      }
      return at;
    }
  };

  template <bool Streaming>
  static void put(std::byte* at, Words words) {
    if constexpr (Streaming) {
      Isa::stream(at, words);
    } else {
      store(at, words);
    }
  }

  template <bool Streaming>
  static void copy(std::byte* to, const std::byte* from, size_t bytes) {
    size_t at = bytes < kLineBytes ? 0 : bytes_to_line(to);
    std::memcpy(to, from, at);
    for (; at + kLineBytes <= bytes; at += kLineBytes) {
#pragma GCC unroll 4
      for (size_t part = 0; part < kLineBytes; part += kBytes) {
        put<Streaming>(to + at + part, load<Words>(from + at + part));
      }
    }
    if constexpr (Streaming) Isa::fence();
    std::memcpy(to + at, from + at, bytes - at);
  }

  using HalfWords = typename VectorOf<uint16_t, kBytes / 2>::Type;
  static constexpr size_t kFloats = kBytes / sizeof(float);

  static void widen(HcclDataType type, std::byte* to, const std::byte* from, size_t count) {
    for (; count >= kFloats; count -= kFloats, to += kBytes, from += kBytes / 2) {
      if (type == HCCL_DATA_TYPE_FP16) {
        store(to, canonical<float>(Isa::load_fp16(from)));
      } else {
        const Words bits = __builtin_convertvector(load<HalfWords>(from), Words) << 16;
        store(to, canonical<float>(reinterpret_cast<Floats>(bits)));
      }
    }
    kScalarKernels.widen(type, to, from, count);
  }

  static void narrow(HcclDataType type, std::byte* to, const std::byte* from, size_t count) {
    for (; count >= kFloats; count -= kFloats, to += kBytes / 2, from += kBytes) {
      const auto floats = load<Floats>(from);
      if (type == HCCL_DATA_TYPE_FP16) {
        const Words twice = encode<Fp16>(FloatPair{floats, floats});
        std::memcpy(to, &twice, kBytes / 2);
      } else {
        store(to, __builtin_convertvector(round_to_bfp16(floats) >> 16, HalfWords));
      }
    }
    kScalarKernels.narrow(type, to, from, count);
  }

  static constexpr KernelSet make(const char* name, bool (*runs_here)()) {
    return {name, runs_here, select_kernel<Kernel>, copy<false>, copy<true>, widen, narrow};
  }
};

}  // namespace hccl4py::engine
