#include <arm_neon.h>

#include "kernels/vector.h"

namespace hccl4py::engine {
namespace {

struct Neon {
  static constexpr size_t kBytes = 16;

  static float32x4_t load_fp16(const std::byte* at) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(reinterpret_cast<const uint8_t*>(at))));
  }
  static uint32x4_t pack_fp16(float32x4_t low, float32x4_t high) {
    return vreinterpretq_u32_f16(vcvt_high_f16_f32(vcvt_f16_f32(low), high));
  }
  // Arm cores notice a run of whole-line stores and bypass the cache by themselves.
  static void stream(std::byte* at, VectorOf<uint32_t, kBytes>::Type words) {
    std::memcpy(at, &words, kBytes);
  }
  static void fence() {}
};

}  // namespace

constinit const KernelSet kNeonKernels = VectorKernels<Neon>::make("neon", [] { return true; });

}  // namespace hccl4py::engine
