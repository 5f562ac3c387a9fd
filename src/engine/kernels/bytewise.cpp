#include <algorithm>
#include <array>
#include <cstring>
#include <functional>

#include "kernels/kernels.h"

namespace hccl4py::engine {
namespace {

uint8_t as_truth(std::byte byte) { return byte != std::byte{0} ? 1 : 0; }
uint8_t as_bits(std::byte byte) { return static_cast<uint8_t>(byte); }

// A batch at a time, in loops that compilers vectorise, and so that an output may be an input.
template <template <class> class Operation, auto Read>
void reduce_bytes(const Reduction& job, size_t begin, size_t end) {
  std::array<uint8_t, 1024> batch;
  for (size_t at = begin; at < end; at += batch.size()) {
    const size_t count = std::min(batch.size(), end - at);
    std::transform(job.inputs[0] + at, job.inputs[0] + at + count, batch.begin(), Read);
    for (size_t i = 1; i < job.input_count; ++i) {
      const std::byte* const input = job.inputs[i] + at;
      for (size_t k = 0; k < count; ++k) batch[k] = Operation<uint8_t>()(batch[k], Read(input[k]));
    }
    for (std::byte* output : {job.output, job.mirror}) {
      if (output != nullptr) std::memcpy(output + at, batch.data(), count);
    }
  }
}

}  // namespace

void reduce_any(const Reduction& job, size_t begin, size_t end) {
  reduce_bytes<std::bit_or, as_truth>(job, begin, end);
}

void reduce_all(const Reduction& job, size_t begin, size_t end) {
  reduce_bytes<std::bit_and, as_truth>(job, begin, end);
}

void reduce_and(const Reduction& job, size_t begin, size_t end) {
  reduce_bytes<std::bit_and, as_bits>(job, begin, end);
}

void reduce_or(const Reduction& job, size_t begin, size_t end) {
  reduce_bytes<std::bit_or, as_bits>(job, begin, end);
}

void reduce_xor(const Reduction& job, size_t begin, size_t end) {
  reduce_bytes<std::bit_xor, as_bits>(job, begin, end);
}

}  // namespace hccl4py::engine
