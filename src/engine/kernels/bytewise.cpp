#include <algorithm>
#include <array>
#include <cstring>
#include <functional>

#include "kernels/kernels.h"

namespace hccl4py::engine {
namespace {

// A batch at a time, in loops that compilers vectorise, and so that an output may be an input.
template <class Operation>
void reduce_truths(const Reduction& job, size_t begin, size_t end, uint8_t neutral) {
  std::array<uint8_t, 1024> truths;
  for (size_t at = begin; at < end; at += truths.size()) {
    const size_t count = std::min(truths.size(), end - at);
    std::fill_n(truths.begin(), count, neutral);
    for (size_t i = 0; i < job.input_count; ++i) {
      const std::byte* const input = job.inputs[i] + at;
      for (size_t k = 0; k < count; ++k)
        truths[k] = Operation()(truths[k], input[k] != std::byte{0});
    }
    for (std::byte* output : {job.output, job.mirror}) {
      if (output != nullptr) std::memcpy(output + at, truths.data(), count);
    }
  }
}

}  // namespace

void reduce_any(const Reduction& job, size_t begin, size_t end) {
  reduce_truths<std::bit_or<uint8_t>>(job, begin, end, 0);
}

void reduce_all(const Reduction& job, size_t begin, size_t end) {
  reduce_truths<std::bit_and<uint8_t>>(job, begin, end, 1);
}

}  // namespace hccl4py::engine
