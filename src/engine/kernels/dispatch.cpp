#include <cstring>

#include "kernels/kernels.h"

namespace hccl4py {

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

}  // namespace hccl4py
