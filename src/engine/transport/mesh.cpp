#include "transport/mesh.h"

namespace hccl4py::engine {

Mesh::Mesh(std::shared_ptr<const Topology> topology, const std::shared_ptr<const Segment>& segment,
           std::span<const Probe> probes, std::unique_ptr<Transport> remote)
    : topology_(std::move(topology)),
      local_(segment, *topology_, probes),
      remote_(std::move(remote)),
      links_{route_all(Lane::kCollective), route_all(Lane::kSendData), route_all(Lane::kRecvReady)},
      collective_sender_(make_sender(*segment, Lane::kCollective)),
      transfer_sender_(make_sender(*segment, Lane::kSendData)) {}

std::vector<Link*> Mesh::route_all(Lane lane) {
  std::vector<Link*> links(topology_->size());
  for (const Rank peer : topology_->others()) links[peer] = &route(peer).link(peer, lane);
  return links;
}

Sender Mesh::make_sender(const Segment& segment, Lane lane) const {
  return {links_[static_cast<size_t>(lane)],
          segment.staging_ring(topology_->local_rank_of(topology_->rank()), lane)};
}

}  // namespace hccl4py::engine
