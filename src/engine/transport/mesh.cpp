#include "transport/mesh.h"

namespace hccl4py::engine {

Mesh::Mesh(std::shared_ptr<const Topology> topology, const std::shared_ptr<const Segment>& segment,
           const PeerAccess& access, std::unique_ptr<NetworkTransport> remote)
    : topology_(std::move(topology)),
      local_(segment, *topology_, access),
      remote_(std::move(remote)),
      links_{make_links(LinkKind::kCollective), make_links(LinkKind::kCallbackCollective),
             make_links(LinkKind::kSendData), make_links(LinkKind::kMatching)},
      senders_{make_sender(segment, LinkKind::kCollective),
               make_sender(segment, LinkKind::kCallbackCollective),
               make_sender(segment, LinkKind::kSendData)} {}

Links Mesh::make_links(LinkKind kind) {
  return {topology_->size(),
          [this, kind](Rank peer) -> Link& { return route(peer).link(peer, kind); }};
}

Sender Mesh::make_sender(const std::shared_ptr<const Segment>& segment, LinkKind kind) {
  return {links_[static_cast<size_t>(kind)],
          {segment->staging_ring(topology_->local_rank_of(topology_->rank()), kind),
           [segment](std::span<std::byte> part) { segment->back(part); }}};
}

}  // namespace hccl4py::engine
