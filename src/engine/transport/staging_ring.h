#pragma once

#include <bit>
#include <deque>
#include <functional>
#include <span>

#include "support/memory_file.h"
#include "transport/link.h"
#include "transport/ring_copier.h"

namespace hccl4py::engine {

// A ring in which a rank stages payloads. One copy serves any number of peers, and its space
// returns when the last of them has released it.
class StagingRing {
 public:
  // `back` is given each part of the memory before its first use.
  StagingRing(std::span<std::byte> memory, std::function<void(std::span<std::byte>)> back)
      : memory_(memory), back_(std::move(back)) {}

  // Null if there is no room yet; `awaited` then names the peer that holds the space.
  std::byte* reserve(size_t bytes, Rank& awaited) {
    bytes = round_up(bytes, kCacheLine);
    if (holds_.size() >= kReclaimAt || !fits(bytes)) {
      reclaim();
      if (!fits(bytes)) {
        awaited = holds_.front().peer;
        return nullptr;
      }
    }
    if (offset_ + bytes > memory_.size()) {
      position_ += memory_.size() - offset_;
      offset_ = 0;
    }
    if (offset_ + bytes > backed_) [[unlikely]]
      back_up_to(offset_ + bytes);
    std::byte* const reserved = memory_.data() + offset_;
    latest_ = position_;
    position_ += bytes;
    offset_ += bytes;
    return reserved;
  }

  // Goes back to the start if all has been released. A large ring has many readers, and each pays
  // for every page that it comes to.
  void rewind() {
    reclaim();
    if (holds_.empty()) offset_ = 0;
  }

  RingCopier& copier() { return copier_; }

  // Keeps the latest reservation until the link has released the last message sent on it.
  void hold_for(Rank peer, Link& link) { holds_.push_back({latest_, &link, link.sent(), peer}); }

 private:
  // Asking a link costs a cache miss, so it is done in bulk.
  static constexpr size_t kReclaimAt = 256;

  struct Hold {
    uint64_t position;
    Link* link;
    uint64_t message;
    Rank peer;
  };

  void reclaim() {
    while (!holds_.empty() && holds_.front().link->released() >= holds_.front().message)
      holds_.pop_front();
  }

  void back_up_to(size_t offset) {
    const size_t end = std::min(memory_.size(), std::bit_ceil(std::max(offset, page_bytes())));
    back_(memory_.subspan(backed_, end - backed_));
    backed_ = end;
  }

  bool fits(size_t bytes) const {
    const size_t skipped = offset_ + bytes > memory_.size() ? memory_.size() - offset_ : 0;
    return holds_.empty() ||
           position_ + skipped + bytes - holds_.front().position <= memory_.size();
  }

  std::span<std::byte> memory_;
  std::function<void(std::span<std::byte>)> back_;
  size_t backed_ = 0;
  uint64_t position_ = 0;  // Counts every byte ever reserved or skipped.
  size_t offset_ = 0;      // The position, within the ring.
  uint64_t latest_ = 0;
  std::deque<Hold> holds_;
  RingCopier copier_;
};

}  // namespace hccl4py::engine
