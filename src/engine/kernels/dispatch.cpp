#include <cstring>

#include "kernels/kernels.h"

namespace hccl4py::engine {

#if defined(__x86_64__)

// Every processor with AVX2 has F16C too.
bool has_avx2() { return __builtin_cpu_supports("avx2"); }

bool has_avx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
}

const KernelSet& best_kernels() {
  if (has_avx512()) return kAvx512Kernels;
  return has_avx2() ? kAvx2Kernels : kScalarKernels;
}

// The string instruction that memcpy uses is several times slower on AMD when the destination lies
// a few bytes further into its page than the source, as a NumPy array does beside a shared buffer.
static bool memcpy_has_cliffs() { return __builtin_cpu_is("amd"); }

#else

const KernelSet& best_kernels() { return kNeonKernels; }

static bool memcpy_has_cliffs() { return false; }

#endif

void move_part(std::byte* to, const std::byte* from, size_t total_bytes, size_t done_bytes,
               size_t part_bytes) {
  // Backwards, if the destination begins inside the source.
  const auto distance = reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from);
  const size_t at = distance < total_bytes ? total_bytes - done_bytes - part_bytes : done_bytes;
  std::memmove(to + at, from + at, part_bytes);
}

void copy_bytes(std::byte* to, const std::byte* from, size_t bytes, bool streaming) {
  constexpr size_t kLeastStringBytes = 2048;
  if (streaming) {
    best_kernels().stream_copy(to, from, bytes);
  } else if (bytes >= kLeastStringBytes && memcpy_has_cliffs()) {
    best_kernels().copy(to, from, bytes);
  } else {
    std::memcpy(to, from, bytes);
  }
}

}  // namespace hccl4py::engine
