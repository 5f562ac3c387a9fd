#include "kernels/running_sum.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace hccl4py::engine {

void reduce_running_sum(const KernelSet& kernels, const Reduction& job, HcclDataType type,
                        HcclReduceOp op, size_t count, bool takes_wide, bool gives_wide) {
  constexpr size_t kBatch = 2048;  // Elements; both buffers stay in the level 1 cache.
  constexpr size_t kNarrow = 2;
  constexpr size_t kWide = 4;
  const ReduceKernel combine = kernels.reducer(HCCL_DATA_TYPE_FP32, op);
  std::array<std::byte, kBatch * kWide> sum;
  std::array<std::byte, kBatch * kWide> term;
  const std::array<const std::byte*, 2> pair{sum.data(), term.data()};

  for (size_t at = 0; at < count; at += kBatch) {
    const size_t batch = std::min(kBatch, count - at);
    if (takes_wide) {
      std::memcpy(sum.data(), job.inputs[0] + at * kWide, batch * kWide);
    } else {
      kernels.widen(type, sum.data(), job.inputs[0] + at * kNarrow, batch);
    }
    for (size_t i = 1; i < job.input_count; ++i) {
      kernels.widen(type, term.data(), job.inputs[i] + at * kNarrow, batch);
      combine({pair.data(), pair.size(), sum.data(), nullptr, false}, 0, batch * kWide);
    }
    if (job.divisor != 1)
      combine({pair.data(), 1, sum.data(), nullptr, false, job.divisor}, 0, batch * kWide);
    for (std::byte* output : {job.output, job.mirror}) {
      if (output == nullptr) continue;
      if (gives_wide) {
        std::memcpy(output + at * kWide, sum.data(), batch * kWide);
      } else {
        kernels.narrow(type, output + at * kNarrow, sum.data(), batch);
      }
    }
  }
}

}  // namespace hccl4py::engine
