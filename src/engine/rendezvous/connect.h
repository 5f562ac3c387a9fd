// From an endpoint to a mesh.
#pragma once

#include <memory>

#include "rendezvous/client.h"
#include "transport/mesh.h"
#include "transport/net/network.h"

namespace hccl4py::engine {

// What a communicator's members know of one another, which is enough to connect any subset of them.
struct Membership {
  Endpoint endpoint;
  Roster roster;
  // Empty when all ranks are on one machine.
  std::shared_ptr<Network> network{};
  std::vector<Node> nodes{};

  Membership subset(std::span<const Rank> ranks, const Digest& purpose) const;
};

struct Connection {
  std::unique_ptr<Mesh> mesh;
  Membership membership;
};

std::unique_ptr<Mesh> make_mesh(const std::shared_ptr<Topology>& topology,
                                const std::shared_ptr<const Segment>& segment,
                                const PeerAccess& access, const Membership& membership);

// Waits for all the ranks.
Connection connect(const Endpoint& endpoint, Rank size, Rank rank, const Member& self,
                   const InitDeadline& deadline);

// For a Membership::subset. Waits only for the ranks on this machine.
std::unique_ptr<Mesh> connect_sub(const Membership& membership, Rank rank, const Member& self,
                                  const InitDeadline& deadline);

}  // namespace hccl4py::engine
