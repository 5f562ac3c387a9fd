#pragma once

#include <array>

#include "transport/shm/segment.h"

namespace hccl4py::engine {

// One rank's view of the buffers that it and a peer pass back and forth.
//
// Whoever reads a shuttle keeps it, and sends its next payload in it. The cache lines have just
// come to that core, so they cross once for each payload, where a ring's must also be fetched back
// before they are rewritten. That halves the cost of an exchange between dies. When traffic runs
// one way the sender soon holds none, and uses its outbox.
class Shuttles {
 public:
  Shuttles(const Segment& segment, size_t seat, size_t peer_seat, size_t bytes) : bytes_(bytes) {
    const size_t low = std::min(seat, peer_seat);
    const size_t high = std::max(seat, peer_seat);
    for (size_t i = 0; i < kShuttles; ++i) {
      all_[i] = segment.shuttles(low, high) + i * bytes;
      all_[kShuttles + i] = segment.shuttles(high, low) + i * bytes;
      keep(seat == low ? i : kShuttles + i);
    }
  }

  // The one that arrived last, which is the likeliest to be in the cache.
  std::byte* spare(size_t bytes) const {
    return count_ != 0 && bytes <= bytes_ ? all_[held_[count_ - 1]] : nullptr;
  }
  // Returns the number of the spare one.
  uint64_t give_away() { return held_[--count_]; }

  // Null if the peer cannot have sent this.
  const std::byte* arriving(uint64_t number, size_t bytes) const {
    return number < all_.size() && bytes <= bytes_ && count_ < held_.size() ? all_[number]
                                                                            : nullptr;
  }
  void keep(uint64_t number) {
    if (count_ < held_.size()) held_[count_++] = static_cast<uint8_t>(number);
  }

 private:
  size_t bytes_;
  std::array<std::byte*, 2 * kShuttles> all_{};
  std::array<uint8_t, 2 * kShuttles> held_{};
  size_t count_ = 0;
};

}  // namespace hccl4py::engine
