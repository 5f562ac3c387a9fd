#include "transport/topology.h"

#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <map>

#include "runtime/devices.h"
#include "support/memory_file.h"
#include "transport/net/buffer_pool.h"

namespace hccl4py::engine {

static_assert(std::has_unique_object_representations_v<Member>);

static Digest kernel_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return Digest().add(boot);
}

// Ranks can share memory exactly when one can reach the other's abstract sockets: on one kernel,
// and in one network namespace.
const Digest& machine_identity() {
  struct Identity {
    Identity() {
      struct stat space{};
      stat("/proc/self/ns/net", &space);
      digest.add(kernel_identity()).add(space.st_ino);
    }
    Digest digest;
  };
  return per_process<Identity>().digest;
}

Member Member::describe_self(int32_t device, uint64_t buffer_ceiling_bytes, uint64_t job_rank) {
  Member self{machine_identity(),
              kernel_identity(),
              process_identity(),
              {},
              read_cpu_quota(),
              cache_sizes(),
              buffer_ceiling_bytes,
              getpid(),
              device,
              engine::physical_device(device),
              static_cast<uint32_t>(job_rank)};
  if (sched_getaffinity(0, sizeof self.cpus, reinterpret_cast<cpu_set_t*>(self.cpus.data())) != 0) {
    self.cpus.fill(UINT64_MAX);  // The machine has more processors than the mask has bits.
  }
  return self;
}

static Crowding crowding_around(const Member& self, std::span<const Member> roster) {
  uint64_t ranks = 0;
  uint64_t ranks_in_quota = 0;
  decltype(Member::cpus) used{};
  for (const Member& member : roster) {
    if (member.kernel != self.kernel) continue;
    ++ranks;
    ranks_in_quota += member.quota.group == self.quota.group ? 1 : 0;
    std::ranges::transform(used, member.cpus, used.begin(), std::bit_or());
  }
  uint64_t cores = 0;
  for (const uint64_t word : used) cores += std::popcount(word);
  cores = std::max<uint64_t>(cores, 1);
  return {
      static_cast<uint16_t>((ranks + cores - 1) / cores),
      self.quota.millicores != 0 && self.quota.millicores < 1000 * std::min(ranks_in_quota, cores)};
}

Topology::Topology(Roster roster, Rank rank)
    : roster_(std::move(roster)), rank_(rank), size_(static_cast<Rank>(roster_->size())) {
  std::map<Digest, size_t> numbers;
  for (Rank r = 0; r < size_; ++r) {
    everyone_.push_back(r);
    if (r != 0) others_.push_back((rank + r) % size_);
    const auto [entry, is_new] = numbers.try_emplace(member(r).machine, machines_.size());
    if (is_new) machines_.emplace_back();
    machine_of_.push_back(entry->second);
    local_rank_of_.push_back(machines_[entry->second].size());
    machines_[entry->second].push_back(r);
  }
  is_consecutive_ = std::ranges::is_sorted(machine_of_);
  const bool is_small = machine_count() == 1 ? size_ <= 16 : size_ == machine_count() && size_ <= 4;
  if (!is_small) tree_.emplace(machines_, rank);
  crowding_ = crowding_around(member(rank), *roster_);
  choose_sizes();
}

void Topology::choose_sizes() {
  caches_ = member(0).caches;
  uint64_t ceiling = UINT64_MAX;
  uint64_t round_trip_us = 0;
  for (const Member& member : *roster_) {
    caches_.core_bytes = std::min(caches_.core_bytes, member.caches.core_bytes);
    caches_.shared_bytes = std::min(caches_.shared_bytes, member.caches.shared_bytes);
    ceiling = std::min(ceiling, std::max<uint64_t>(member.buffer_ceiling_bytes, kMiB));
    round_trip_us = std::max(round_trip_us, member.round_trip_us);
  }
  // A chunk, its source and its destination should fit in the core's cache together. On a network
  // the cost of a message matters more.
  chunk_bytes_ = machine_count() > 1 ? kLargestMessageBytes
                                     : std::clamp<size_t>(std::bit_floor(caches_.core_bytes / 4),
                                                          32 * kKiB, 256 * kKiB);
  transfer_ring_bytes_ = std::min<size_t>(4 * chunk_bytes_, ceiling / 4);
  chunk_bytes_ = std::min(chunk_bytes_, std::bit_floor(transfer_ring_bytes_ / 2));
  if (machine_count() > 1) {
    // The bandwidth is unknown, so a high one is assumed. On a slower link the sender waits for its
    // socket, and the rest of the window goes unused.
    constexpr uint64_t kBytesPerMicrosecond = 12'500;  // 100 Gbit/s.
    const uint64_t bytes =
        std::min(round_trip_us * kBytesPerMicrosecond, std::min(16 * kMiB, ceiling / 12));
    chunks_in_flight_ = std::max<size_t>(bytes / chunk_bytes_, 1);
  }
  // Chunks shrink as ranks grow, so that the footprint does not.
  const size_t most_bytes = size_ <= 8 && machine_count() == 1 ? 2 * kMiB : 8 * kMiB;
  collective_ring_bytes_ =
      std::min<size_t>({3 * chunk_bytes_ * size_, most_bytes, ceiling - transfer_ring_bytes_});
  // Ping-pong buffers hold a reduction's chunk. They gain nothing between ranks that share a core.
  const size_t reduced_chunk_bytes = chunk_bytes(size_);
  const size_t all_buffers_bytes =
      kPingPongBuffers * reduced_chunk_bytes * (ranks_here().size() - 1);
  if (!crowding_.shares_cores() &&
      collective_ring_bytes_ + transfer_ring_bytes_ + all_buffers_bytes <= ceiling &&
      all_buffers_bytes <= 2 * most_bytes) {
    ping_pong_bytes_ = reduced_chunk_bytes;
  }
}

// The slowest rank has at most two rounds outstanding, and the ring may waste a chunk at its end.
size_t Topology::chunk_bytes(size_t staged) const {
  size_t bytes = chunk_bytes_;
  while ((2 * staged + 1) * bytes > collective_ring_bytes_) bytes /= 2;
  return bytes;
}

// A schedule cannot deadlock if every queue holds three rounds of its messages.
size_t Topology::queue_depth() const {
  size_t relayed = 0;
  for (const auto& ranks : machines_)
    relayed += (ranks.size() + ranks_here().size() - 1) / ranks_here().size();
  return std::bit_ceil(std::max<size_t>(16, 3 * relayed));
}

}  // namespace hccl4py::engine
