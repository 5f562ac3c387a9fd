// The two 16-bit floats, to and from FP32. Encoding rounds to nearest even, and gives every NaN as
// the canonical quiet one.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace hccl4py {

struct Bfp16 {
  using Stored = uint16_t;

  static float decode(uint16_t stored) { return std::bit_cast<float>(uint32_t{stored} << 16); }

  static uint16_t encode(float value) {
    if (std::isnan(value)) return 0x7FC0;
    const auto bits = std::bit_cast<uint32_t>(value);
    return static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  }
};

struct Fp16 {
  using Stored = uint16_t;

  static float decode(uint16_t stored) {
    const uint32_t sign = uint32_t{stored} >> 15 << 31;
    const uint32_t shifted = (stored & 0x7FFFU) << 13;
    if ((stored & 0x7C00) == 0x7C00) return std::bit_cast<float>(sign | shifted | 0x7F800000);
    // The exponent biases differ by 112; multiplying also normalises subnormals.
    return std::bit_cast<float>(sign | shifted) * 0x1p112F;
  }

  static uint16_t encode(float value) {
    if (std::isnan(value)) return 0x7E00;
    const uint32_t sign = std::bit_cast<uint32_t>(value) >> 31 << 15;
    const float magnitude = std::fabs(value);
    uint32_t rest = 0x7C00;
    if (magnitude < 0x1p-14F) {
      // Floats near 0.5 are spaced like FP16's subnormals, so the addition does the rounding.
      rest = std::bit_cast<uint32_t>(magnitude + 0.5F) - std::bit_cast<uint32_t>(0.5F);
    } else if (magnitude < 65520.0F) {
      const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - (112U << 23);
      rest = (bits + 0xFFF + (bits >> 13 & 1)) >> 13;
    }
    return static_cast<uint16_t>(sign | rest);
  }
};

}  // namespace hccl4py
