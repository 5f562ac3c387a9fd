// From an invitation to a mesh.
#pragma once

#include <memory>

#include "rendezvous/client.h"
#include "transport/mesh.h"
#include "transport/net/network.h"

namespace hccl4py::engine {

// What a communicator's members know of one another, which is enough to connect any part of them.
struct Lineage {
  Invitation invitation;
  std::vector<Member> roster;
  // Empty when all ranks are on one machine.
  std::shared_ptr<Network> network{};
  std::vector<Node> nodes{};

  Lineage part(std::span<const Rank> ranks, const Digest& purpose) const;
};

struct Connection {
  std::unique_ptr<Mesh> mesh;
  Lineage lineage;
};

// Waits for all the ranks.
Connection connect(const Invitation& invitation, Rank size, Rank rank, const Member& self,
                   const Patience& patience);

// For a Lineage::part. Waits only for the ranks on this machine.
std::unique_ptr<Mesh> connect_part(const Lineage& lineage, Rank rank, const Member& self,
                                   const Patience& patience);

}  // namespace hccl4py::engine
