// How ranks reach one another: the links to a set of peers, and what is known of those peers.
// Nothing here blocks, and callers hold their communicator's lock.
#pragma once

#include <optional>

#include "runtime/task.h"
#include "transport/link.h"

namespace hccl4py::engine {

enum class PeerState : uint8_t { kPresent, kDestroyed, kDead, kUnreachable };

// What a rank is doing, as far as is known; for explanations only.
struct Status {
  Header last_call{};
  Rank waiting_for = kNoRank;
  bool is_blocked = false;   // The program waits for that call, and has not merely queued it.
  uint32_t collectives = 0;  // The number of the last collective that the rank has begun.
  // The rank at the end of this rank's waits. Ranks pass the culprit on, since across machines no
  // rank sees all the others.
  Rank culprit = kNoRank;
};

class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  // Tells the peers that this rank has left.
  virtual ~Transport() = default;

  // Made on the first call. It lasts as long as the transport.
  virtual Link& link(Rank peer, LinkKind kind) = 0;

  // A pass over the links begins with poll and ends with flush, which wakes sleeping peers.
  virtual void poll() = 0;
  virtual void flush() = 0;
  virtual void before_sleep(Sleep& sleep) = 0;
  // `awaited` is the one peer whose news matters, or kNoRank.
  virtual void before_blocking(Rank awaited, WakeSource& source) = 0;

  // Ends the peers' access to this rank's buffers, and tells the peers why it gives up.
  virtual void announce(const Error& error) = 0;
  // The first announcement by any rank. Cheap when there is none.
  virtual std::optional<Error> announcement() = 0;

  virtual PeerState state_of(Rank peer) = 0;
  virtual Status status(Rank peer) = 0;
  virtual void publish(const Status& status) = 0;
};

}  // namespace hccl4py::engine
