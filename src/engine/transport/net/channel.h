// What the nodes say to one another, and what one communicator has heard.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "transport/net/wire.h"
#include "transport/transport.h"

namespace hccl4py::engine {

// The prefix of every message on the wire.
struct Packet {
  enum Kind : uint8_t {
    kMessage,
    kAck,
    kStatus,
    kFailure,
    kGoodbye,
    kHello,
    kQuestion,
    kNote,
    kReceipt,  // Of no channel: it only carries `received_bytes`.
  };

  Kind kind{};
  uint8_t link_kind = 0;
  uint8_t wants_receipt = 0;
  uint8_t is_blocked = 0;  // Of kStatus, as is `culprit`.
  Rank culprit = 0;
  uint32_t detail = 0;  // kStatus: the awaited rank. kFailure: the code.
  uint32_t collectives = 0;
  uint64_t channel = 0;
  Header header{};
  // How many of the receiver's messages on this link the sender has finished with.
  uint64_t consumed = 0;
  // How much of all that the receiver has sent has reached the sender's process.
  uint64_t received_bytes = 0;
};
static_assert(std::has_unique_object_representations_v<Packet>);

// What a channel knows of one node.
struct Remote {
  struct Arrival {
    Header header;
    Buffer payload;
  };
  struct LinkState {
    std::deque<Arrival> inbox;
    uint64_t acknowledged = 0;  // Messages of this node's that the other has finished with.
  };

  std::array<LinkState, kLinkKinds> links;
  Status status;
  bool has_left = false;
  bool has_said_hello = false;
  // Beside the links, each node has one note, which its next note replaces, and may ask for the
  // other node's note.
  std::string note;
  Instant note_came_at;
  bool has_asked = false;
  bool has_been_asked = false;
};

struct Channel {
  std::map<Node, Remote> remotes;  // The nodes that have been in contact.
  std::optional<Error> failure;

  // Throws if the packet is malformed.
  void deliver(Node from, const Packet& packet, Buffer payload);
};

}  // namespace hccl4py::engine
