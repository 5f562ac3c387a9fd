#include "transport/mesh.h"

namespace hccl4py::engine {

Mesh::Mesh(std::shared_ptr<const Topology> topology, const std::shared_ptr<const Segment>& segment,
           std::span<const Probe> probes, std::unique_ptr<Transport> remote)
    : topology_(std::move(topology)),
      local_(segment, *topology_, probes),
      remote_(std::move(remote)),
      collective_ring_(
          segment->staging_ring(topology_->local_rank_of(topology_->rank()), Lane::kCollective)),
      transfer_ring_(
          segment->staging_ring(topology_->local_rank_of(topology_->rank()), Lane::kSendData)) {
  for (size_t lane = 0; lane < kLanes; ++lane) {
    links_[lane].resize(topology_->size());
    for (const Rank peer : topology_->others()) {
      links_[lane][peer] = &route(peer).link(peer, static_cast<Lane>(lane));
    }
  }
}

}  // namespace hccl4py::engine
