#include "rendezvous/connect.h"

#include <algorithm>
#include <map>
#include <set>

#include "rehearsal/chip.h"
#include "rendezvous/interface.h"
#include "transport/net/network_transport.h"

namespace hccl4py::engine {
namespace {

// Runs `body`, and tells the meeting if it fails.
template <class Body>
auto attending(Guest& guest, const Body& body) {
  try {
    return body();
  } catch (const std::exception&) {
    guest.abandon(current_error());
    throw;
  }
}

void check_devices_differ(const std::vector<Member>& roster) {
  std::map<std::pair<Digest, int32_t>, size_t> users;
  for (size_t rank = 0; rank < roster.size(); ++rank) {
    const auto [other, is_first] =
        users.emplace(std::pair(roster[rank].machine, roster[rank].device), rank);
    if (!is_first) {
      fail(HCCL_E_PARA, "ranks ", other->second, " and ", rank, " are both on device ",
           roster[rank].device, ", and a chip needs one device for each rank");
    }
  }
}

struct Meshed {
  std::unique_ptr<Mesh> mesh;
  NetworkTransport* remote;
};

// `guest` is in a meeting of this machine's ranks, just after its first round.
Meshed share_memory(Guest& guest, const std::shared_ptr<Topology>& topology,
                    const Lineage& lineage) {
  Descriptor file = guest.take_file();
  if (!file) fail_protocol();
  const auto segment = std::make_shared<const Segment>(std::move(file), *topology);
  const std::vector<Probe> probes = guest.gather_values(Probe::offer(*segment));
  std::unique_ptr<NetworkTransport> remote;
  if (topology->machine_count() > 1) {
    remote = std::make_unique<NetworkTransport>(lineage.network, lineage.invitation.token.words[0],
                                                *topology, lineage.nodes, segment);
  }
  Meshed meshed{nullptr, remote.get()};
  meshed.mesh = std::make_unique<Mesh>(topology, segment, probes, std::move(remote));
  const auto abilities = guest.gather(meshed.mesh->pulls_from_all() ? "pulls" : "", true);
  if (std::ranges::count(abilities, "") == 0) topology->allow_pulling();
  return meshed;
}

Meshed meet_on_this_machine(const std::shared_ptr<Topology>& topology, const Lineage& lineage,
                            const Patience& patience) {
  const auto ranks = topology->local_ranks();
  Guest guest(lineage.invitation.derive(Digest().add("machine"), {ranks.begin(), ranks.end()}),
              static_cast<Rank>(ranks.size()),
              static_cast<Rank>(topology->seat_of(topology->rank())), patience);
  return attending(guest, [&] {
    guest.gather("");
    return share_memory(guest, topology, lineage);
  });
}

std::shared_ptr<Network> open_network(Guest& guest, const Topology& topology, const Digest& token) {
  const auto interface = chosen_interface();
  if (!interface) {
    fail(HCCL_E_PARA, "the job spans machines, but rank ", topology.rank(),
         " has neither HCCL_IF_IP nor HCCL_SOCKET_IFNAME set");
  }
  auto network = std::make_shared<Network>(topology.rank(), topology.size(), token, interface->name,
                                           interface->address.family() == AF_INET6);
  const std::vector<std::string> addresses = guest.gather(network->address());
  for (const Rank peer : topology.others()) {
    if (!topology.is_local(peer)) network->connect(peer, addresses[peer]);
  }
  return network;
}

void await_greetings(NetworkTransport& remote, Rank rank, const Patience& patience) {
  remote.greet();
  for (remote.poll(); !remote.ungreeted().empty(); remote.poll()) {
    try {
      patience.check();
    } catch (const Error& reason) {
      if (reason.result() != HCCL_E_TIMEOUT) throw;
      fail(HCCL_E_TIMEOUT, "init timed out on rank ", rank, " (", reason.what(),
           "); UCX did not reach ", name_ranks(remote.ungreeted()));
    }
    std::this_thread::sleep_for(200us);
  }
}

}  // namespace

Lineage Lineage::part(std::span<const Rank> ranks, const Digest& purpose) const {
  Lineage part{invitation.derive(purpose, {}), {}};
  std::set<Digest> machines;
  for (const Rank rank : ranks) {
    part.roster.push_back(roster[rank]);
    machines.insert(roster[rank].machine);
  }
  if (machines.size() > 1) {
    part.network = network;
    for (const Rank rank : ranks) part.nodes.push_back(nodes[rank]);
  }
  return part;
}

Connection connect(const Invitation& invitation, Rank size, Rank rank, const Member& self,
                   const Patience& patience) {
  struct Introduction {
    Member member;
    uint64_t is_remote;
  };
  Guest guest(invitation, size, rank, patience);
  return attending(guest, [&]() -> Connection {
    Lineage lineage{invitation, {}};
    bool all_have_the_file = true;
    for (const Introduction& each :
         guest.gather_values(Introduction{self, invitation.remote ? 1U : 0U})) {
      lineage.roster.push_back(each.member);
      all_have_the_file &= each.is_remote == 0;
    }
    if (rehearsing()) check_devices_differ(lineage.roster);
    const auto topology = std::make_shared<Topology>(lineage.roster, rank);
    if (all_have_the_file) return {share_memory(guest, topology, lineage).mesh, lineage};

    if (topology->machine_count() > 1) {
      lineage.network = open_network(guest, *topology, invitation.token);
      lineage.nodes.assign(topology->everyone().begin(), topology->everyone().end());
    }
    Patience watchful = patience;
    watchful.watch = [&] {
      if (patience.watch) patience.watch();
      guest.check();
    };
    Meshed meshed = meet_on_this_machine(topology, lineage, watchful);
    if (meshed.remote != nullptr) {
      await_greetings(*meshed.remote, rank, watchful);
      lineage.network->withhold_from_children();
    }
    guest.gather("", true);
    return {std::move(meshed.mesh), lineage};
  });
}

std::unique_ptr<Mesh> connect_part(const Lineage& lineage, Rank rank, const Member& self,
                                   const Patience& patience) {
  if (!lineage.network)
    return connect(lineage.invitation, static_cast<Rank>(lineage.roster.size()), rank, self,
                   patience)
        .mesh;
  return meet_on_this_machine(std::make_shared<Topology>(lineage.roster, rank), lineage, patience)
      .mesh;
}

}  // namespace hccl4py::engine
