#include "transport/net/channel.h"

namespace hccl4py::engine {

void Channel::deliver(Node from, const Packet& packet, Buffer payload) {
  if (packet.link_kind >= kLinkKinds) fail_corrupt(from);
  Remote& remote = remotes[from];
  Remote::LinkState& link = remote.links[packet.link_kind];
  link.acknowledged = std::max(link.acknowledged, packet.consumed);
  const std::string_view text(reinterpret_cast<const char*>(payload.bytes().data()),
                              payload.bytes().size());
  switch (packet.kind) {
    case Packet::kMessage:
      link.inbox.push_back({packet.header, std::move(payload)});
      remote.status = {.last_call = packet.header, .collectives = packet.collectives};
      break;
    case Packet::kStatus:
      remote.status = {packet.header, packet.detail, packet.is_blocked != 0, packet.collectives,
                       packet.culprit};
      break;
    case Packet::kFailure:
      if (packet.detail == HCCL_SUCCESS) fail_corrupt(from);
      if (!failure) failure = Error::decode(static_cast<HcclResult>(packet.detail), text);
      break;
    case Packet::kGoodbye:
      remote.has_left = true;
      break;
    case Packet::kHello:
      remote.has_said_hello = true;
      break;
    case Packet::kQuestion:
      remote.has_asked = true;
      break;
    case Packet::kNote:
      remote.note = text;
      remote.note_came_at = Clock::now();
      remote.has_been_asked = false;
      break;
    case Packet::kAck:
    case Packet::kReceipt:
      break;
  }
}

}  // namespace hccl4py::engine
