#include "rendezvous/connect.h"

#include <algorithm>
#include <set>

#include "rehearsal/rules.h"
#include "sockets/interface.h"
#include "support/environment.h"

namespace hccl4py::engine {
namespace {

// Runs `body`, and tells the rendezvous if it fails.
template <class Body>
auto reporting_failure(RendezvousClient& client, const Body& body) {
  try {
    return body();
  } catch (const std::exception&) {
    client.abandon(current_error());
    throw;
  }
}

// `client` is in a rendezvous of this machine's ranks, just after its first round.
std::unique_ptr<Mesh> share_memory(RendezvousClient& client,
                                   const std::shared_ptr<Topology>& topology,
                                   const Membership& membership) {
  Descriptor file = client.take_file();
  if (!file) fail_protocol();
  const auto segment = std::make_shared<const Segment>(std::move(file), *topology);
  segment->check_affordable();
  const PeerAccess access =
      PeerAccess::find(*segment, *topology, client.gather_values(Probe::offer(*segment)));
  std::unique_ptr<Mesh> mesh = make_mesh(topology, segment, access, membership);
  const auto abilities = client.gather(access.reads_all ? "reads" : "", true);
  if (std::ranges::count(abilities, "") == 0) topology->allow_cross_memory();
  return mesh;
}

std::unique_ptr<Mesh> connect_machine(const std::shared_ptr<Topology>& topology,
                                      const Membership& membership, const InitDeadline& deadline) {
  const auto ranks = topology->ranks_here();
  RendezvousClient client(
      membership.endpoint.derive(Digest().add("machine"), {ranks.begin(), ranks.end()},
                                 topology->job_ranks(ranks)),
      static_cast<Rank>(ranks.size()), static_cast<Rank>(topology->local_rank_of(topology->rank())),
      deadline);
  return reporting_failure(client, [&] {
    client.gather("");
    return share_memory(client, topology, membership);
  });
}

std::shared_ptr<Network> open_network(RendezvousClient& client, const Topology& topology,
                                      const Digest& token, bool encrypts) {
  const auto interface = chosen_interface();
  if (!interface) {
    fail(HCCL_E_PARA, "the job spans machines, but rank ", topology.job_rank(topology.rank()),
         " has neither HCCL_IF_IP nor HCCL_SOCKET_IFNAME set");
  }
  auto network = std::make_shared<Network>(topology.rank(), token, encrypts, *interface);
  network->learn_addresses(client.gather(network->address()));
  return network;
}

void await_hellos(NetworkTransport& remote, const Topology& topology,
                  const InitDeadline& deadline) {
  remote.connect_eagerly();
  for (remote.poll(); !remote.unreached().empty(); remote.poll()) {
    if (const auto refusal = remote.refusal()) {
      // The peer may have died, or left because another did. The rendezvous will say so.
      for (const Instant end = Clock::now() + 1s; Clock::now() < end; deadline.sleep())
        deadline.watch();
      throw Error(*refusal);
    }
    try {
      deadline.check();
    } catch (const Error& reason) {
      if (reason.result() != HCCL_E_TIMEOUT) throw;
      blame(remote.unreached(), HCCL_E_TIMEOUT, "init timed out on rank ",
            topology.job_rank(topology.rank()), " (", reason.what(), "); UCX did not reach ",
            name_ranks(topology.job_ranks(remote.unreached())));
    }
    std::this_thread::sleep_for(200us);
  }
}

// If the members are of different jobs, or share a job rank as threads do, their job ranks become
// their ranks in this communicator.
void settle_job_ranks(std::vector<Member>& members) {
  std::set<uint32_t> claimed;
  for (const Member& member : members) {
    if (member.job == members.front().job) claimed.insert(member.job_rank);
  }
  if (claimed.size() == members.size()) return;
  for (Rank rank = 0; rank < members.size(); ++rank) members[rank].job_rank = rank;
}

}  // namespace

std::unique_ptr<Mesh> make_mesh(const std::shared_ptr<Topology>& topology,
                                const std::shared_ptr<const Segment>& segment,
                                const PeerAccess& access, const Membership& membership) {
  std::unique_ptr<NetworkTransport> remote;
  if (topology->machine_count() > 1) {
    remote = std::make_unique<NetworkTransport>(
        membership.network, membership.endpoint.job.words[0], *topology, membership.nodes);
  }
  return std::make_unique<Mesh>(topology, segment, access, std::move(remote));
}

Membership Membership::subset(std::span<const Rank> ranks, const Digest& purpose) const {
  Membership subset{endpoint.derive(purpose, {}, {}), {}};
  std::set<Digest> machines;
  std::vector<Member> members;
  for (const Rank rank : ranks) {
    machines.insert(members.emplace_back((*roster)[rank]).machine);
    subset.endpoint.labels.push_back(members.back().job_rank);
  }
  subset.roster = std::make_shared<const std::vector<Member>>(std::move(members));
  if (machines.size() > 1) {
    subset.network = network;
    for (const Rank rank : ranks) subset.nodes.push_back(nodes[rank]);
  }
  return subset;
}

Connection connect(const Endpoint& endpoint, Rank size, Rank rank, const Member& self,
                   const InitDeadline& deadline) {
  struct Introduction {
    Member member;
    uint32_t is_remote;
    uint32_t encrypts;
  };
  Introduction own{self, endpoint.remote ? 1U : 0U,
                   static_cast<uint32_t>(environment_number("HCCL4PY_ENCRYPT", 0, 1).value_or(1))};
  RendezvousClient client(endpoint, size, rank, deadline);
  return reporting_failure(client, [&]() -> Connection {
    own.member.round_trip_us = client.round_trip() / 1us;
    std::vector<Rank> unencrypted;
    std::vector<Member> members;
    members.reserve(size);
    bool all_have_the_file = true;
    for (const Introduction& each : client.gather_values(own)) {
      if (each.encrypts == 0) unencrypted.push_back(static_cast<Rank>(members.size()));
      members.push_back(each.member);
      all_have_the_file &= each.is_remote == 0;
    }
    rehearsal::check_devices_differ(members);
    settle_job_ranks(members);
    Membership membership{endpoint,
                          std::make_shared<const std::vector<Member>>(std::move(members))};
    const auto topology = std::make_shared<Topology>(membership.roster, rank);
    if (all_have_the_file) return {share_memory(client, topology, membership), membership};

    if (topology->machine_count() > 1) {
      if (!unencrypted.empty() && unencrypted.size() != size) {
        blame(unencrypted, HCCL_E_PARA,
              "the ranks disagree on encryption: HCCL4PY_ENCRYPT is 0 only on ",
              name_ranks(topology->job_ranks(unencrypted)), "; set it on every rank, or on none");
      }
      membership.network = open_network(client, *topology, endpoint.token, own.encrypts != 0);
      membership.nodes.assign(topology->everyone().begin(), topology->everyone().end());
    }
    InitDeadline watchful = deadline;
    watchful.watch = [&] {
      if (deadline.watch) deadline.watch();
      client.check();
    };
    std::unique_ptr<Mesh> mesh = connect_machine(topology, membership, watchful);
    if (mesh->remote() != nullptr) await_hellos(*mesh->remote(), *topology, watchful);
    client.gather("", true);
    return {std::move(mesh), membership};
  });
}

std::unique_ptr<Mesh> connect_sub(const Membership& membership, Rank rank, const Member& self,
                                  const InitDeadline& deadline) {
  if (!membership.network)
    return connect(membership.endpoint, static_cast<Rank>(membership.roster->size()), rank, self,
                   deadline)
        .mesh;
  return connect_machine(std::make_shared<Topology>(membership.roster, rank), membership, deadline);
}

}  // namespace hccl4py::engine
