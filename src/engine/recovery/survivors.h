// How the ranks of a failed communicator agree on who goes on.
//
// A *view* is a round and a set of excluded ranks. Each machine keeps a view in shared memory,
// which only ever grows. The machine's ranks send that view to the other machines, which merge it
// into their own. A view is agreed once all the ranks that it keeps have acknowledged it, if they
// are a quorum: on machines that had most of the ranks, or else the only ones still alive. Two
// quorums share a machine, so of two agreed views one contains the other, and two jobs never run at
// once.
//
// The communicators that come of shrinking share the original communicator's Survivors, and ranks
// here are numbered as in the original. So a death at any moment leaves the others a place to try
// again.
#pragma once

#include <bitset>

#include "rendezvous/connect.h"

namespace hccl4py::engine {

// Sent between machines as it is.
struct View {
  uint64_t round = 0;
  std::bitset<kMaxRanks> excluded;

  bool operator==(const View&) const = default;
};

// One thread at a time.
class Survivors {
 public:
  Survivors(Membership membership, Rank rank, std::shared_ptr<const Segment> segment);
  Survivors(const Survivors&) = delete;
  Survivors& operator=(const Survivors&) = delete;
  ~Survivors();

  const Topology& topology() const { return topology_; }

  void enter(uint64_t round);
  // Takes in what the other machines have sent, and returns this machine's view.
  View exchange();
  void acknowledge(const View& view);
  // The round in which a rank was last heard.
  uint64_t round_of(Rank rank) const;
  bool has_acknowledged(Rank rank, const View& view) const;
  // Also true of a rank on another machine whose connection is lost.
  bool is_dead(Rank rank) const;
  // Whether its machine has answered nothing for this long, nor any of several probes.
  bool is_cut_off(Rank rank, Duration silence) const;

  bool is_quorum(const View& view) const;
  void exclude(const std::bitset<kMaxRanks>& ranks);
  // This rank gives up.
  void withdraw();

  std::vector<Rank> members_of(const View& view) const;
  Membership membership_of(const View& view) const;

 private:
  View read() const;

  const Membership membership_;
  const Topology topology_;
  const std::shared_ptr<const Segment> segment_;
  const uint64_t channel_id_;
  Channel* channel_ = nullptr;  // Null on one machine.
  std::vector<View> heard_;     // By rank, from other machines.
  View acknowledged_;
};

}  // namespace hccl4py::engine
