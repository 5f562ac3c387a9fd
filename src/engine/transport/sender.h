// The one place that chooses a payload's protocol. A send is reserve, then fill, then send to each
// target.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/heap.h"
#include "transport/links.h"
#include "transport/staging_ring.h"

namespace hccl4py::engine {

// Whether peers may read a payload where it lies, to save staging it.
enum class ZeroCopy : uint8_t {
  kNever,
  kMapped,         // If the peers can map the payload.
  kOrCrossMemory,  // Always; needs Topology::has_cross_memory.
};

struct Reservation {
  Payload payload;
  std::byte* buffer = nullptr;  // For the caller to fill; null if the data is sent as it lies.
};

// One rank's sending side of the links of one kind.
class Sender {
 public:
  Sender(Links& links, StagingRing ring) : links_(links), ring_(std::move(ring)) {}

  // `data` is null for a payload that has yet to be made, or will not outlive its source's pop.
  // If there is no room yet, `awaited` names the peer that holds the space.
  std::optional<Reservation> reserve(std::span<const Rank> targets, const std::byte* data,
                                     size_t bytes, ZeroCopy zero_copy, Rank& awaited) {
    for (const Rank target : targets) {
      if (!links_[target].has_room()) {
        awaited = target;
        return std::nullopt;
      }
    }
    const auto in_place = [&](Protocol protocol) { return Reservation{{protocol, data, bytes}}; };
    const auto copied = [&](Protocol protocol, std::byte* buffer) {
      return Reservation{{protocol, buffer, bytes}, buffer};
    };
    if (bytes <= kInlineBytes)
      return data != nullptr ? in_place(Protocol::kInline)
                             : copied(Protocol::kInline, inline_.data());
    if (copies_at_once(targets)) {
      if (data != nullptr) return in_place(Protocol::kInline);
      scratch_.resize(std::max(scratch_.size(), bytes));
      return copied(Protocol::kInline, scratch_.data());
    }
    if (data != nullptr && zero_copy != ZeroCopy::kNever) {
      if (is_mapped(targets, data, bytes)) return in_place(Protocol::kMapped);
      if (zero_copy == ZeroCopy::kOrCrossMemory) return in_place(Protocol::kCrossMemory);
    }
    if (std::byte* const buffer =
            targets.size() == 1 ? links_[targets[0]].take_buffer(bytes) : nullptr)
      return copied(Protocol::kPingPong, buffer);
    if (std::byte* const buffer = ring_.reserve(bytes, awaited))
      return copied(Protocol::kStaged, buffer);
    return std::nullopt;
  }

  bool copies_at_once(std::span<const Rank> targets) const {
    return std::ranges::all_of(targets,
                               [&](Rank target) { return links_[target].copies_at_once(); });
  }

  void fill(const Reservation& reservation, const std::byte* from) {
    if (reservation.payload.protocol == Protocol::kStaged) {
      ring_.copier().copy(reservation.buffer, from, reservation.payload.bytes);
    } else if (reservation.buffer != nullptr && reservation.payload.bytes != 0) {
      copy_bytes(reservation.buffer, from, reservation.payload.bytes);
    }
  }

  void rewind() { ring_.rewind(); }

  // For a caller that fills the buffer itself.
  bool bypasses_cache(const Reservation& reservation) {
    return reservation.payload.protocol == Protocol::kStaged && ring_.copier().bypasses_cache();
  }

  void send(Rank target, const Header& header, const Reservation& reservation) {
    links_[target].send(header, reservation.payload);
    if (reservation.payload.protocol == Protocol::kStaged) ring_.hold_for(target, links_[target]);
  }

 private:
  bool is_mapped(std::span<const Rank> targets, const std::byte* data, size_t bytes) const {
    return Heap::instance().offset_of(data, bytes) &&
           std::ranges::all_of(targets,
                               [&](Rank target) { return links_[target].peer_maps_heap(); });
  }

  Links& links_;
  StagingRing ring_;
  std::array<std::byte, kInlineBytes> inline_{};
  std::vector<std::byte> scratch_;  // Unlike the ring, it stays in the cache.
};

}  // namespace hccl4py::engine
