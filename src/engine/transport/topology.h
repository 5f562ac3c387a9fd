// Who the ranks are and where they run. Every rank derives the same sizes from the same roster.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "support/caches.h"
#include "support/control_groups.h"
#include "support/crowding.h"
#include "support/digest.h"
#include "transport/tree.h"

namespace hccl4py::engine {

inline constexpr Rank kMaxRanks = 1024;
// How many buffers each rank of a pair starts with: a reduction has up to this many messages under
// way.
inline constexpr size_t kPingPongBuffers = 4;
// A rank acknowledges the messages of a peer on another machine in batches of this many.
inline constexpr size_t kMessagesPerAck = 8;

// Sent between ranks as it is, so it has no padding.
struct Member {
  Digest machine;  // Equal for ranks that can share memory.
  Digest kernel;   // Equal for ranks that share processors, as containers do.
  Digest process;
  std::array<uint64_t, 16> cpus;  // Its affinity mask.
  CpuQuota quota;
  CacheSizes caches;
  uint64_t buffer_ceiling_bytes;
  int32_t pid;
  int32_t device;
  int32_t physical_device;
  uint32_t job_rank;
  uint64_t job = 0;            // As in Hccl4pyInitOptions.
  uint64_t round_trip_us = 0;  // To the server of the rendezvous.

  static Member describe_self(int32_t device, uint64_t buffer_ceiling_bytes, uint64_t job_rank);
};

using Roster = std::shared_ptr<const std::vector<Member>>;

class Topology {
 public:
  Topology(Roster roster, Rank rank);

  Rank rank() const { return rank_; }
  Rank size() const { return size_; }
  const Member& member(Rank rank) const { return (*roster_)[rank]; }

  // Messages number the ranks as the job does.
  uint32_t job_rank(Rank rank) const { return member(rank).job_rank; }
  std::vector<uint32_t> job_ranks(std::span<const Rank> ranks) const {
    std::vector<uint32_t> numbers(ranks.size());
    std::ranges::transform(ranks, numbers.begin(), [this](Rank rank) { return job_rank(rank); });
    return numbers;
  }

  std::span<const Rank> everyone() const { return everyone_; }
  // Starting after this rank, so that the ranks do not all turn to the same peer first.
  std::span<const Rank> others() const { return others_; }
  std::span<const Rank> only(Rank rank) const { return {&everyone_[rank], 1}; }

  // Machines are numbered in the order of their lowest ranks.
  size_t machine_count() const { return machines_.size(); }
  size_t machine_of(Rank rank) const { return machine_of_[rank]; }
  std::span<const Rank> ranks_on(size_t machine) const { return machines_[machine]; }
  std::span<const Rank> ranks_here() const { return ranks_on(machine_of(rank_)); }
  // A rank's position on its machine.
  size_t local_rank_of(Rank rank) const { return local_rank_of_[rank]; }
  bool is_local(Rank rank) const { return machine_of(rank) == machine_of(rank_); }
  bool is_consecutive() const { return is_consecutive_; }
  // The rank on `machine` that passes on what `source` sends there.
  Rank relay_for(Rank source, size_t machine) const {
    return machines_[machine][local_rank_of(source) % machines_[machine].size()];
  }

  // Null in a job so small that every rank had best hear from every other.
  const Tree* tree() const { return tree_ ? &*tree_ : nullptr; }
  // The ranks with which this rank compares every call.
  std::span<const Rank> neighbours() const { return tree_ ? tree_->neighbours() : others(); }

  Crowding crowding() const { return crowding_; }
  // Every rank can copy out of every other's memory. Known once the ranks have tried.
  bool has_cross_memory() const { return has_cross_memory_; }
  void allow_cross_memory() { has_cross_memory_ = machine_count() == 1; }
  // The smallest among the ranks.
  const CacheSizes& caches() const { return caches_; }

  size_t ring_bytes(LinkKind kind) const {
    if (size_ == 1) return 0;
    return kind == LinkKind::kSendData ? transfer_ring_bytes_ : collective_ring_bytes_;
  }
  // Messages per queue between the ranks of this machine; a power of two.
  size_t queue_depth() const;
  // How many of the largest chunks a rank must have under way to keep its network link busy.
  size_t chunks_in_flight() const { return chunks_in_flight_; }
  // Messages per queue between machines. A plan has up to three messages on a queue in each round,
  // and needs room for the rounds that are in flight, for two more, and for what is consumed but
  // not yet acknowledged.
  size_t window() const { return 3 * (chunks_in_flight_ + 2) + kMessagesPerAck - 1; }
  // Zero if there are to be none.
  size_t ping_pong_bytes() const { return ping_pong_bytes_; }
  // The largest message that is staged; a power of two.
  size_t chunk_bytes() const { return chunk_bytes_; }
  // The same, in a collective where some rank stages `staged` chunks in each round.
  size_t chunk_bytes(size_t staged) const;

 private:
  void choose_sizes();

  Roster roster_;
  Rank rank_;
  Rank size_;
  std::vector<Rank> everyone_;
  std::vector<Rank> others_;
  std::vector<std::vector<Rank>> machines_;
  std::vector<size_t> machine_of_;
  std::vector<size_t> local_rank_of_;
  bool is_consecutive_ = true;
  std::optional<Tree> tree_;
  Crowding crowding_;
  bool has_cross_memory_ = false;
  CacheSizes caches_{};
  size_t collective_ring_bytes_ = 0;
  size_t transfer_ring_bytes_ = 0;
  size_t chunk_bytes_ = 0;
  size_t ping_pong_bytes_ = 0;
  size_t chunks_in_flight_ = 1;
};

const Digest& machine_identity();

}  // namespace hccl4py::engine
