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

#else

const KernelSet& best_kernels() { return kNeonKernels; }

#endif

}  // namespace hccl4py
