#include "transport/shm/peer_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>

namespace hccl4py::engine {
namespace {

uint64_t pid_namespace() {
  struct stat space{};
  stat("/proc/self/ns/pid", &space);
  return space.st_ino;
}

}  // namespace

std::string path_of_descriptor(int32_t pid, int64_t descriptor) {
  return concat("/proc/", pid, "/fd/", descriptor);
}

PeerAccess PeerAccess::find(const Segment& segment, const Topology& topology,
                            std::span<const Probe> probes) {
  PeerAccess access;
  std::optional<Digest> probed;
  bool maps = false;
  for (size_t local_rank = 0; local_rank < probes.size(); ++local_rank) {
    const Rank rank = topology.ranks_here()[local_rank];
    const Member& member = topology.member(rank);
    // Ranks that are threads of one process are alike.
    if (probed != member.process) {
      const PeerMemory memory(rank, member, segment.record(local_rank));
      maps = memory.can_map(probes[local_rank], segment);
      access.reads_all &= memory.can_read(probes[local_rank]);
      probed = member.process;
    }
    access.maps[local_rank] = maps;
  }
  return access;
}

Probe Probe::offer(const Segment& segment) {
  return {reinterpret_cast<uint64_t>(&process_identity()), segment.file().get(),
          engine::pid_namespace()};
}

PeerMemory::PeerMemory(Rank peer, const Member& member, const Record& record)
    : peer_(peer),
      member_(member),
      record_(record),
      is_this_process_(member.process == process_identity()) {}

// Each probe checks what it found, since a pid from another namespace names some other process.
bool PeerMemory::can_map(const Probe& probe, const Segment& segment) const {
  if (is_this_process_) return true;
  struct stat found{};
  return stat(path_of_descriptor(member_.pid, probe.segment_descriptor).c_str(), &found) == 0 &&
         found.st_ino == status_of(segment.file()).inode && probe.pid_namespace == pid_namespace();
}

bool PeerMemory::can_read(const Probe& probe) const {
  Digest found;
  return read(reinterpret_cast<std::byte*>(&found), probe.identity_address, sizeof found) &&
         found == member_.process;
}

const std::byte* PeerMemory::map(uint64_t offset, size_t bytes) {
  if (offset >= Heap::arena_offset(Heap::kArenas)) fail_corrupt(peer_);
  const size_t arena = Heap::arena_at(offset);
  const uint64_t inside = offset - Heap::arena_offset(arena);
  if (bytes > Heap::arena_bytes(arena) - inside) fail_corrupt(peer_);
  if (is_this_process_) {
    const std::byte* const data = Heap::instance().arena_data(arena);
    if (data == nullptr) fail_corrupt(peer_);
    return data + inside;
  }
  if (arenas_[arena].data() == nullptr || offset + bytes > file_bytes_) {
    if (!open_arena(arena)) return nullptr;
    if (offset + bytes > file_bytes_) fail_corrupt(peer_);
  }
  return arenas_[arena].data() + inside;
}

bool PeerMemory::open_arena(size_t arena) {
  const std::string path =
      path_of_descriptor(member_.pid, record_.heap_descriptor.load(std::memory_order_relaxed));
  const Descriptor file =
      Descriptor::try_open([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
  if (!file && errno == EMFILE) fail_system(errno, "open a peer's device memory");
  if (!file || status_of(file).inode != record_.heap_inode.load(std::memory_order_relaxed))
    return false;
  file_bytes_ = status_of(file).bytes;
  if (arenas_[arena].data() == nullptr) {
    arenas_[arena] = Mapping(file, Heap::arena_offset(arena), Heap::arena_bytes(arena), PROT_READ);
    madvise(arenas_[arena].data(), arenas_[arena].size(), MADV_DONTFORK);
  }
  return true;
}

bool PeerMemory::read(std::byte* to, uint64_t address, size_t bytes) const {
  const iovec local{to, bytes};
  const iovec remote{reinterpret_cast<void*>(address), bytes};
  errno = EFAULT;  // For a short read.
  return process_vm_readv(member_.pid, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(bytes);
}

}  // namespace hccl4py::engine
