// The Python suite holds the results to NumPy's. This holds each vector kernel to the scalar one.
#include "kernels/kernels.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <vector>

#include "algorithms/call.h"
#include "data_types.h"
#include "kernels/running_sum.h"
#include "kernels/vector.h"

namespace hccl4py::engine {
namespace {

using Bytes = std::vector<std::byte>;

// AVX-512's width without its instructions, so that any processor tests the logic at that width.
struct Portable64 {
  static constexpr size_t kBytes = 64;
  using Floats = VectorOf<float, kBytes>::Type;
  using Halves = VectorOf<uint16_t, kBytes>::Type;

  static Floats load_fp16(const std::byte* at) {
    std::array<uint16_t, 16> halves{};
    std::memcpy(halves.data(), at, sizeof halves);
    Floats floats{};
    for (size_t i = 0; i < 16; ++i) floats[i] = Fp16::decode(halves[i]);
    return floats;
  }
  static Halves pack_fp16(Floats low, Floats high) {
    Halves halves{};
    for (size_t i = 0; i < 32; ++i) halves[i] = Fp16::encode(i < 16 ? low[i] : high[i - 16]);
    return halves;
  }
  static void stream(std::byte* at, VectorOf<uint32_t, kBytes>::Type words) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(at) % kBytes, 0U);
    std::memcpy(at, &words, kBytes);
  }
  static void fence() {}
};

template <HcclDataType Type, class T>
ReduceKernel portable_kernel(HcclReduceOp op) {
  return select_operation<VectorKernels<Portable64>::Kernel, Type, T>(op);
}

// One type of each kind is enough here, and compiles far sooner than all twelve.
const KernelSet kPortable64{.name = "portable64",
                            .runs_here = [] { return true; },
                            .reducer =
                                [](HcclDataType type, HcclReduceOp op) {
                                  if (type == HCCL_DATA_TYPE_FP16)
                                    return portable_kernel<HCCL_DATA_TYPE_FP16, Fp16>(op);
                                  if (type == HCCL_DATA_TYPE_BFP16)
                                    return portable_kernel<HCCL_DATA_TYPE_BFP16, Bfp16>(op);
                                  return type == HCCL_DATA_TYPE_UINT32
                                             ? portable_kernel<HCCL_DATA_TYPE_UINT32, uint32_t>(op)
                                             : nullptr;
                                },
                            .copy = VectorKernels<Portable64>::copy<false>,
                            .stream_copy = VectorKernels<Portable64>::copy<true>,
                            .widen = VectorKernels<Portable64>::widen,
                            .narrow = VectorKernels<Portable64>::narrow};

// Random bits, half of them replaced by zeros, subnormals, infinities, NaNs and extremes.
Bytes awkward(HcclDataType type, size_t count, uint32_t seed) {
  const size_t width = element_bytes(type);
  const unsigned fraction_bits = type == HCCL_DATA_TYPE_FP16 ? 10
                                 : width == 2                ? 7
                                 : width == 4                ? 23
                                 : width == 8                ? 52
                                                             : 3;
  const uint64_t sign = uint64_t{1} << (8 * width - 1);
  const uint64_t fraction = (uint64_t{1} << fraction_bits) - 1;
  const uint64_t infinity = (sign - 1) & ~fraction;
  const std::array<uint64_t, 8> special{0,        0,           1, fraction, infinity, infinity + 1,
                                        sign - 1, infinity - 1};
  std::mt19937_64 random(seed);
  Bytes bytes(count * width);
  for (size_t i = 0; i < count; ++i) {
    const uint64_t bits =
        random() % 2 == 0 ? random() : special[random() % special.size()] | (random() & sign);
    std::memcpy(&bytes[i * width], &bits, width);
  }
  return bytes;
}

std::byte* on_a_line(Bytes& bytes) {
  return bytes.data() + -reinterpret_cast<uintptr_t>(bytes.data()) % 64;
}

class Kernels : public testing::TestWithParam<const KernelSet*> {
 protected:
  void SetUp() override {
    if (!GetParam()->runs_here()) GTEST_SKIP() << "this processor lacks the instructions";
  }
};

void compare(ReduceKernel kernel, HcclDataType type, HcclReduceOp op) {
  const size_t width = element_bytes(type);
  const std::array<Bytes, 3> data{awkward(type, 500, 1), awkward(type, 500, 2),
                                  awkward(type, 500, 3)};
  const auto run = [&](ReduceKernel which, size_t shift, size_t bytes, size_t variant) {
    const size_t input_shift = variant % 5 == 0 ? shift % 8 : shift / width * width;
    const std::array inputs{data[0].data() + input_shift, data[1].data() + input_shift,
                            data[2].data() + input_shift};
    Bytes memory(1400, std::byte{0xA5});
    std::byte* const line = on_a_line(memory);
    which({inputs.data(), 1 + variant % 3, line + shift, variant % 4 < 2 ? line + 643 : nullptr,
           variant % 2 == 1, std::array{1U, 1U, 3U, 4U, 1U, 1000U, 1U}[variant / 3 % 7]},
          0, bytes);
    return Bytes(line, line + 1300);
  };
  const ReduceKernel scalar = kScalarKernels.reducer(type, op);
  size_t variant = 0;
  for (size_t shift = 0; shift < 64; ++shift) {
    // Every tail length at each alignment, after a body that varies.
    for (size_t tail = 0; tail < 64; tail += width, ++variant) {
      const size_t bytes = tail + 64 * (variant % 7 % 5);
      ASSERT_EQ(run(kernel, shift, bytes, variant), run(scalar, shift, bytes, variant))
          << name_of(type) << " " << name_of(op) << ", " << bytes << " bytes at +" << shift;
    }
  }
}

TEST_P(Kernels, EqualTheScalarOnesAtEveryAlignmentAndTail) {
  size_t compared = 0;
  for (unsigned code = 0; code < 4 * kTypes.size(); ++code) {
    const auto type = static_cast<HcclDataType>(code / 4);
    const auto op = static_cast<HcclReduceOp>(code % 4);
    if (const ReduceKernel kernel = GetParam()->reducer(type, op)) {
      compare(kernel, type, op);
      ++compared;
    }
  }
  EXPECT_EQ(compared, GetParam() == &kPortable64 ? 12U : 48U);
}

TEST_P(Kernels, ConvertEverySixteenBitFloatAndRoundAlike) {
  constexpr size_t kCount = 65536 + 7;
  std::vector<uint16_t> halves(kCount);
  for (size_t i = 0; i < kCount; ++i) halves[i] = static_cast<uint16_t>(i);
  for (const HcclDataType type : {HCCL_DATA_TYPE_FP16, HCCL_DATA_TYPE_BFP16}) {
    Bytes ours(4 * kCount);
    Bytes expected(4 * kCount);
    GetParam()->widen(type, ours.data(), reinterpret_cast<std::byte*>(halves.data()), kCount);
    kScalarKernels.widen(type, expected.data(), reinterpret_cast<std::byte*>(halves.data()),
                         kCount);
    ASSERT_EQ(ours, expected);
    // Each value plus exactly half a step, and one bit to either side of that.
    for (const uint32_t nudge : {0U, 1U, UINT32_MAX}) {
      std::vector<uint32_t> floats(kCount);
      std::memcpy(floats.data(), expected.data(), expected.size());
      for (uint32_t& bits : floats) bits += (type == HCCL_DATA_TYPE_FP16 ? 0x1000 : 0x8000) + nudge;
      Bytes rounded(2 * kCount);
      Bytes by_scalar(2 * kCount);
      GetParam()->narrow(type, rounded.data(), reinterpret_cast<std::byte*>(floats.data()), kCount);
      kScalarKernels.narrow(type, by_scalar.data(), reinterpret_cast<std::byte*>(floats.data()),
                            kCount);
      ASSERT_EQ(rounded, by_scalar);
    }
  }
}

TEST_P(Kernels, CopyExactly) {
  const Bytes source = awkward(HCCL_DATA_TYPE_UINT8, 400, 4);
  for (size_t shift = 0; shift < 64; ++shift) {
    for (size_t bytes = 0; bytes < 260; ++bytes) {
      Bytes found(400);
      Bytes expected(400);
      (bytes % 2 == shift % 2 ? GetParam()->copy : GetParam()->stream_copy)(&found[shift],
                                                                            &source[3], bytes);
      std::copy_n(&source[3], bytes, &expected[shift]);
      ASSERT_EQ(found, expected);
    }
  }
}

#if defined(__x86_64__)
const std::array kSets{&kAvx2Kernels, &kAvx512Kernels, &kPortable64};
#else
const std::array kSets{&kNeonKernels, &kPortable64};
#endif
INSTANTIATE_TEST_SUITE_P(Each, Kernels, testing::ValuesIn(kSets),
                         [](const auto& set) { return std::string(set.param->name); });

TEST(RunningSum, EqualsOneReductionOfAllTheInputs) {
  constexpr size_t kCount = 5003;
  for (unsigned code = 0; code < 8; ++code) {
    const HcclDataType type = code < 4 ? HCCL_DATA_TYPE_FP16 : HCCL_DATA_TYPE_BFP16;
    const auto op = static_cast<HcclReduceOp>(code % 4);
    const std::array data{awkward(type, kCount, 1), awkward(type, kCount, 2),
                          awkward(type, kCount, 3)};
    const std::array all{data[0].data(), data[1].data(), data[2].data()};
    Bytes expected(2 * kCount);
    Bytes found(2 * kCount);
    Bytes wide(4 * kCount);
    kScalarKernels.reducer(type, op)({all.data(), 3, expected.data(), nullptr, false}, 0,
                                     2 * kCount);
    reduce_running_sum(best_kernels(), {all.data(), 2, wide.data(), nullptr, false}, type, op,
                       kCount, false, true);
    const std::array<const std::byte*, 2> rest{wide.data(), all[2]};
    reduce_running_sum(best_kernels(), {rest.data(), 2, found.data(), nullptr, false}, type, op,
                       kCount, true, false);
    EXPECT_EQ(found, expected);
  }
}

}  // namespace
}  // namespace hccl4py::engine
