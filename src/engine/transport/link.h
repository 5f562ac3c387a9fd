// All that the executor knows of a peer: an ordered queue of messages in each direction.
// Nothing here blocks, and callers hold their communicator's lock.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "support/error.h"

namespace hccl4py::engine {

using Rank = uint32_t;
inline constexpr Rank kNoRank = UINT32_MAX;

// Each pair of ranks has one link of each kind, so the kinds of traffic never block one another.
enum class LinkKind : uint8_t { kCollective, kCallbackCollective, kSendData, kMatching };
inline constexpr size_t kLinkKinds = 4;

// Travels with every message. Transports do not look inside.
using Header = std::array<uint64_t, 3>;

// A payload this small shares a cache line with its header and ready flag.
inline constexpr size_t kInlineBytes = 32;

inline constexpr size_t kLargestZeroCopyBytes = size_t{1} << 20;

// Where a payload lies on its way to a peer. Sender chooses.
enum class Protocol : uint8_t {
  kInline,       // In the message itself, where send copies it.
  kStaged,       // In the sender's staging ring.
  kPingPong,     // In a buffer of the link's own.
  kMapped,       // Zero-copy: in the sender's heap, which the peer maps.
  kCrossMemory,  // Zero-copy: anywhere in the sender, and the peer has the kernel read it.
};

struct Payload {
  Protocol protocol = Protocol::kInline;
  const std::byte* data = nullptr;
  size_t bytes = 0;
};

// A payload that has no address in this process.
class CrossMemorySource {
 public:
  // False if the kernel forbids the read. The link then offers the message again, with its data.
  virtual bool read(std::byte* to) = 0;

 protected:
  ~CrossMemorySource() = default;
};

struct Message {
  Header header;
  size_t bytes;
  const std::byte* data;
  CrossMemorySource* source = nullptr;  // If data is null.
};

class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  virtual bool has_room() = 0;
  // A ping-pong buffer for the next send, if one is free.
  virtual std::byte* take_buffer(size_t /*bytes*/) { return nullptr; }
  virtual bool has_buffer(size_t /*bytes*/) { return false; }
  // A staged payload must stay until it is released, and a zero-copy one until the link is settled.
  virtual void send(const Header& header, const Payload& payload) = 0;
  // Counts of messages: those sent, and those whose memory is free again.
  uint64_t sent() const { return sent_; }
  virtual uint64_t released() = 0;
  // True once what has been sent no longer needs this rank, nor its buffers.
  virtual bool is_settled() = 0;
  // True once what has been sent has left this process, though it may not have arrived.
  virtual bool is_flushed() { return true; }
  bool peer_maps_heap() const { return peer_maps_heap_; }
  // Whether a payload of any size may be inline.
  bool copies_at_once() const { return copies_at_once_; }

  // The oldest message from the peer, valid until pop; null if there is none.
  virtual const Message* peek() = 0;
  // Throws if the message was zero-copy and its sender has given up: what was read may be torn.
  virtual void pop() = 0;
  // How many messages are waiting.
  virtual size_t backlog() = 0;

 protected:
  uint64_t sent_ = 0;
  bool peer_maps_heap_ = false;
  bool copies_at_once_ = false;
};

[[noreturn]] inline void fail_corrupt(Rank peer) {
  blame({peer}, HCCL_E_INTERNAL, "the communicator's rank ", peer,
        " sent a malformed message; its memory may be corrupt");
}

}  // namespace hccl4py::engine
