// A communicator of some of its parent's ranks, made with no rendezvous. The parent has the
// members' descriptions and the network. All that is new is a memory file on each machine, which
// the first member there makes, and which the others open through /proc.
#pragma once

#include "rendezvous/connect.h"

namespace hccl4py::engine {

// As in Hccl4pyCommSplit: every member's word, or none if any member's is 0.
using WordExchange = std::function<std::vector<uint64_t>(uint64_t own)>;

// What a split takes from its parent.
struct Inheritance {
  Membership membership;
  Topology topology;
  PeerAccess access;
};

// `ranks` are the members in the parent. Every member gets a connection, or none does.
std::optional<Connection> connect_split(const Inheritance& parent, std::span<const Rank> ranks,
                                        const WordExchange& exchange);

}  // namespace hccl4py::engine
