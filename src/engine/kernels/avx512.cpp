#include <immintrin.h>

#include "kernels/vector.h"

namespace hccl4py::engine {
namespace {

// The zero-masked conversions cost the same, and GCC 12 warns falsely about the unmasked ones.
struct Avx512 {
  static constexpr size_t kBytes = 64;
  static constexpr __mmask16 kAll = 0xFFFF;

  static __m512 load_fp16(const std::byte* at) {
    return _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at)));
  }
  static __m512i pack_fp16(__m512 low, __m512 high) {
    const __m256i first = _mm512_maskz_cvtps_ph(kAll, low, _MM_FROUND_TO_NEAREST_INT);
    const __m256i second = _mm512_maskz_cvtps_ph(kAll, high, _MM_FROUND_TO_NEAREST_INT);
    return _mm512_maskz_inserti64x4(0xFF, _mm512_castsi256_si512(first), second, 1);
  }
  static void stream(std::byte* at, VectorOf<uint32_t, kBytes>::Type words) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(at), reinterpret_cast<__m512i>(words));
  }
  static void fence() { _mm_sfence(); }
};

}  // namespace

constinit const KernelSet kAvx512Kernels = VectorKernels<Avx512>::make("avx512", has_avx512);

}  // namespace hccl4py::engine
