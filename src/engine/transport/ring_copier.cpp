#include "transport/ring_copier.h"

#include <algorithm>

#include "kernels/kernels.h"
#include "support/clock.h"
#include "support/memory_file.h"

namespace hccl4py::engine {
namespace {

constexpr size_t kLeastTimedBytes = 16 * kKiB;
constexpr uint64_t kTrialInterval = 32;
// Bypassing also makes the peer read from memory, which the sender's timing does not show.
constexpr double kMargin = 1.5;

}  // namespace

void RingCopier::copy(std::byte* to, const std::byte* from, size_t bytes) {
  if (bytes < kLeastTimedBytes) return copy_bytes(to, from, bytes);
  const bool bypasses = bypasses_ != (++copies_ % kTrialInterval == 0);
  const Instant start = Clock::now();
  copy_bytes(to, from, bytes, bypasses);
  const double timing = std::chrono::duration<double, std::nano>(Clock::now() - start).count() /
                        static_cast<double>(bytes);
  Cost& cost = bypasses ? bypassing_ : cached_;
  cost = {timing, std::min(timing, cost.latest)};
  bypasses_ = bypassing_.lower > 0 && cached_.lower > kMargin * bypassing_.lower;
}

}  // namespace hccl4py::engine
