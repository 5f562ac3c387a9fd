#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "transport/shm/segment.h"

namespace hccl4py::engine {

// One rank's view of the buffers that it and a peer pass back and forth.
//
// Whoever reads a ping-pong buffer keeps it, and sends its next payload in it. The cache lines have
// just come to that core, so they cross once for each payload, where a ring's must also be fetched
// back before they are rewritten. That halves the cost of an exchange between dies. When traffic
// runs one way the sender soon holds no buffer, and uses its staging ring.
class PingPong {
 public:
  PingPong(const Segment& segment, size_t local_rank, size_t peer_local_rank, size_t bytes)
      : segment_(segment), bytes_(bytes) {
    const size_t low = std::min(local_rank, peer_local_rank);
    const size_t high = std::max(local_rank, peer_local_rank);
    for (size_t i = 0; i < kPingPongBuffers; ++i) {
      all_[i] = segment.ping_pong(low, high) + i * bytes;
      all_[kPingPongBuffers + i] = segment.ping_pong(high, low) + i * bytes;
      keep(local_rank == low ? i : kPingPongBuffers + i);
    }
  }

  bool has(size_t bytes) const { return count_ != 0 && bytes <= bytes_; }
  // Takes the buffer that arrived last, which is the likeliest to be in the cache.
  std::byte* take(size_t bytes) {
    if (!has(bytes)) return nullptr;
    const size_t number = held_[count_ - 1];
    if (bytes > backed_[number]) [[unlikely]] {
      const size_t wanted = std::min(bytes_, std::bit_ceil(std::max(bytes, page_bytes())));
      segment_.back({all_[number], wanted});
      backed_[number] = wanted;
    }
    --count_;
    return all_[number];
  }
  uint64_t number_of(const std::byte* buffer) const {
    return static_cast<uint64_t>(std::ranges::find(all_, buffer) - all_.begin());
  }

  // Null if the peer cannot have sent this.
  const std::byte* arriving(uint64_t number, size_t bytes) const {
    return number < all_.size() && bytes <= bytes_ && count_ < held_.size() ? all_[number]
                                                                            : nullptr;
  }
  void keep(uint64_t number) {
    if (count_ < held_.size()) held_[count_++] = static_cast<uint8_t>(number);
  }

 private:
  const Segment& segment_;
  size_t bytes_;
  std::array<size_t, 2 * kPingPongBuffers> backed_{};
  std::array<std::byte*, 2 * kPingPongBuffers> all_{};
  std::array<uint8_t, 2 * kPingPongBuffers> held_{};
  size_t count_ = 0;
};

}  // namespace hccl4py::engine
