// The arithmetic. Every kernel set gives the same bits:
//   - inputs are combined left to right, FP16 and BFP16 in FP32 with one rounding at the end;
//   - integers wrap;
//   - NaN propagates through max and min, and any NaN result is the canonical quiet one;
//   - -0 is less than +0.
#pragma once

#include <hccl/hccl_types.h>

#include <cstddef>

namespace hccl4py::engine {

// No pointer need be aligned. `output` and `mirror` may each equal an input.
struct Reduction {
  const std::byte* const* inputs;
  size_t input_count;
  std::byte* output;
  std::byte* mirror;     // Receives the result too, unless null.
  bool streaming;        // Write `output` past the cache.
  uint32_t divisor = 1;  // Of a sum of floats, before its rounding.
};

// Reduces the bytes [begin, end) of each input.
using ReduceKernel = void (*)(const Reduction& job, size_t begin, size_t end);

struct KernelSet {
  const char* name;
  bool (*runs_here)();
  // Null where the type only moves.
  ReduceKernel (*reducer)(HcclDataType type, HcclReduceOp op);
  void (*copy)(std::byte* to, const std::byte* from, size_t bytes);
  // The same, but the destination bypasses the cache.
  void (*stream_copy)(std::byte* to, const std::byte* from, size_t bytes);
  // For a running sum of 16-bit floats that travels between machines as FP32.
  void (*widen)(HcclDataType type, std::byte* to, const std::byte* from, size_t count);
  void (*narrow)(HcclDataType type, std::byte* to, const std::byte* from, size_t count);
};

extern const KernelSet kScalarKernels;
#if defined(__x86_64__)
extern const KernelSet kAvx2Kernels;
extern const KernelSet kAvx512Kernels;
#elif defined(__aarch64__)
extern const KernelSet kNeonKernels;
#endif

// Any and all, on bytes that are true unless they are zero. The results are 0 and 1.
void reduce_any(const Reduction& job, size_t begin, size_t end);
void reduce_all(const Reduction& job, size_t begin, size_t end);
// Bitwise, and so for integers of any size.
void reduce_and(const Reduction& job, size_t begin, size_t end);
void reduce_or(const Reduction& job, size_t begin, size_t end);
void reduce_xor(const Reduction& job, size_t begin, size_t end);

// The widest set that this processor runs.
const KernelSet& best_kernels();

// The fastest copy here, of any size.
void copy_bytes(std::byte* to, const std::byte* from, size_t bytes, bool streaming = false);

// One part of a memmove of `total_bytes`, of which `done_bytes` are over.
void move_part(std::byte* to, const std::byte* from, size_t total_bytes, size_t done_bytes,
               size_t part_bytes);

bool has_avx2();
bool has_avx512();

}  // namespace hccl4py::engine
