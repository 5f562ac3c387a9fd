// Read-only access to the memory of another rank on this machine. Mapping its heap and cross-memory
// reads are both optional: containers and ptrace rules may forbid either, so each is tried while
// the ranks meet. A rank that drops its privileges later loses both.
#pragma once

#include <array>
#include <memory>

#include "runtime/heap.h"
#include "transport/shm/segment.h"

namespace hccl4py::engine {

// Things of known value that a peer can try to reach.
struct Probe {
  uint64_t identity_address;
  int64_t segment_descriptor;
  uint64_t pid_namespace;

  static Probe offer(const Segment& segment);
};

// What the kernel lets this rank do with the memory of the others on its machine.
struct PeerAccess {
  std::bitset<kMaxRanks> maps{};  // By local rank: whether their files can be opened.
  bool reads_all = true;

  // `probes` has every local rank's.
  static PeerAccess find(const Segment& segment, const Topology& topology,
                         std::span<const Probe> probes);
};

std::string path_of_descriptor(int32_t pid, int64_t descriptor);

class PeerMemory {
 public:
  PeerMemory(Rank peer, const Member& member, const Record& record);

  bool can_map(const Probe& probe, const Segment& segment) const;
  bool can_read(const Probe& probe) const;

  // The range of the peer's heap, mapped on first use. Null if the peer has gone, or may not be
  // read.
  const std::byte* map(uint64_t offset, size_t bytes);
  // False, with errno set, on failure.
  bool read(std::byte* to, uint64_t address, size_t bytes) const;

 private:
  bool open_arena(size_t arena);

  Rank peer_;
  const Member& member_;
  const Record& record_;
  bool is_this_process_;
  std::array<Mapping, Heap::kArenas> arenas_;
  uint64_t file_bytes_ = 0;  // The file never shrinks.
};

}  // namespace hccl4py::engine
