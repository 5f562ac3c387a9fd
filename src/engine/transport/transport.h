// All that the collectives know of how ranks reach one another: ordered queues of messages with
// headers. Nothing here blocks, and callers hold their communicator's lock.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "runtime/task.h"
#include "support/error.h"

namespace hccl4py::engine {

using Rank = uint32_t;
inline constexpr Rank kNoRank = UINT32_MAX;

// Each pair of ranks has one queue per lane and direction, so the kinds never block one another.
enum class Lane : uint8_t { kCollective, kSendData, kRecvReady };
inline constexpr size_t kLanes = 3;

// Travels with every message. Transports do not look inside.
using Header = std::array<uint64_t, 3>;

// A payload this small shares a cache line with its header and ready flag.
inline constexpr size_t kInlineBytes = 32;

struct Message {
  Header header;
  size_t bytes;
  const std::byte* data;  // Null if only Link::read can reach it.
};

// Whether a peer may read a payload where it lies, to save staging it.
enum class ZeroCopy : uint8_t {
  kNever,
  kMapped,         // If the peer can address it.
  kOrCrossMemory,  // Always; needs Topology::has_cross_memory.
};

class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  virtual bool has_room() = 0;
  // Up to kInlineBytes are copied. More must be lendable, fill the spare ping-pong buffer, or stay
  // in the staging ring until released.
  virtual void send(const Header& header, const std::byte* data, size_t bytes) = 0;
  // Memory for the next payload that is better than the staging ring, if the link has any.
  virtual std::byte* spare_buffer(size_t bytes) = 0;
  // Whether send can take the program's own memory, which must then stay unchanged until the link
  // is settled.
  virtual bool can_zero_copy(const std::byte* data, size_t bytes, ZeroCopy zero_copy) = 0;

  // Counts of messages: those sent, and those whose memory is free again.
  uint64_t sent() const { return sent_; }
  virtual uint64_t released() = 0;
  // True once what has been sent no longer needs this rank, nor its buffers.
  virtual bool is_settled() = 0;

  // The oldest message from the peer, valid until pop; null if there is none.
  virtual const Message* peek() = 0;
  // Copies that message's payload, if it has no address.
  virtual void read(std::byte* to) = 0;
  // Throws if the message was lent and its owner has since given up: what was read may be torn.
  virtual void verify() = 0;
  virtual void pop() = 0;
  // How many messages are waiting.
  virtual size_t backlog() = 0;

 protected:
  uint64_t sent_ = 0;
};

enum class PeerState : uint8_t { kPresent, kDestroyed, kDead, kUnreachable };

// What a rank is doing, as far as is known; for explanations only.
struct Status {
  Header last_call{};
  Rank waiting_for = kNoRank;
};

class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  // Tells the peers that this rank has left.
  virtual ~Transport() = default;

  virtual Link& link(Rank peer, Lane lane) = 0;

  // A pass over the links begins with poll and ends with flush, which wakes sleeping peers.
  virtual void poll() = 0;
  virtual void flush() = 0;
  virtual void before_sleep(Sleep& sleep) = 0;

  // Ends the peers' access to this rank's buffers, and tells the peers why it gives up.
  virtual void announce(const Error& error) = 0;
  // The first announcement by any rank. Cheap when there is none.
  virtual std::optional<Error> announcement() = 0;

  virtual PeerState state_of(Rank peer) = 0;
  virtual Status status(Rank peer) = 0;
  virtual void publish(const Status& status) = 0;
};

[[noreturn]] inline void fail_corrupt(Rank peer) {
  fail(HCCL_E_INTERNAL, "rank ", peer, " sent a malformed message; its memory may be corrupt");
}

}  // namespace hccl4py::engine
