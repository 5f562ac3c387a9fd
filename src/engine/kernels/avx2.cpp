#include <immintrin.h>

#include "kernels/vector.h"

namespace hccl4py::engine {
namespace {

struct Avx2 {
  static constexpr size_t kBytes = 32;

  static __m256 load_fp16(const std::byte* at) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)));
  }
  static __m256i pack_fp16(__m256 low, __m256 high) {
    return _mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
  }
  static void stream(std::byte* at, VectorOf<uint32_t, kBytes>::Type words) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(at), reinterpret_cast<__m256i>(words));
  }
  static void fence() { _mm_sfence(); }
};

}  // namespace

constinit const KernelSet kAvx2Kernels = VectorKernels<Avx2>::make("avx2", has_avx2);

}  // namespace hccl4py::engine
