#include "transport/mesh.h"

namespace hccl4py::engine {

Mesh::Mesh(std::shared_ptr<const Topology> topology, const std::shared_ptr<const Segment>& segment,
           std::span<const Probe> probes, std::unique_ptr<NetworkTransport> remote)
    : topology_(std::move(topology)),
      local_(segment, *topology_, probes),
      remote_(std::move(remote)),
      links_{make_links(Lane::kCollective), make_links(Lane::kSendData),
             make_links(Lane::kRecvReady)},
      collective_sender_(make_sender(segment, Lane::kCollective)),
      transfer_sender_(make_sender(segment, Lane::kSendData)) {}

Links Mesh::make_links(Lane lane) {
  return {topology_->size(),
          [this, lane](Rank peer) -> Link& { return route(peer).link(peer, lane); }};
}

Sender Mesh::make_sender(const std::shared_ptr<const Segment>& segment, Lane lane) {
  return {links_[static_cast<size_t>(lane)],
          {segment->staging_ring(topology_->local_rank_of(topology_->rank()), lane),
           [segment](std::span<std::byte> part) { segment->back(part); }}};
}

}  // namespace hccl4py::engine
