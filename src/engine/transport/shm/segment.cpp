#include "transport/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <map>
#include <mutex>

namespace hccl4py::engine {
namespace {

flock lock_on(size_t local_rank) {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = static_cast<off_t>(local_rank);
  lock.l_len = 1;
  return lock;
}

}  // namespace

// One per process, for all its ranks. Closing any descriptor of a file drops all of the process's
// locks on that file, so every duplicate stays open until the last rank has left.
struct Segment::SharedFile {
  Descriptor file;
  std::vector<Descriptor> duplicates;
  Mapping mapping;

  static std::shared_ptr<SharedFile> adopt(Descriptor file, size_t bytes) {
    struct Registry {
      std::mutex mutex;
      std::map<uint64_t, std::weak_ptr<SharedFile>> by_inode;
    };
    auto& registry = per_process<Registry>();
    const std::lock_guard lock(registry.mutex);
    std::erase_if(registry.by_inode, [](const auto& entry) { return entry.second.expired(); });
    auto& entry = registry.by_inode[status_of(file).inode];
    if (auto shared = entry.lock()) {
      shared->duplicates.push_back(std::move(file));
      return shared;
    }
    auto shared = std::make_shared<SharedFile>();
    shared->mapping = Mapping(file, 0, bytes, PROT_READ | PROT_WRITE);
    shared->file = std::move(file);
    madvise(shared->mapping.data(), bytes, MADV_DONTFORK);
    entry = shared;
    return shared;
  }
};

Segment::Segment(Descriptor file, const Topology& topology)
    : local_size_(topology.ranks_here().size()),
      queue_depth_(topology.queue_depth()),
      queue_bytes_(sizeof(Receipt) + queue_depth_ * sizeof(Cell)),
      header_bytes_(page_bytes()),
      rings_offset_(
          round_up(sizeof(Record) + kLinkKinds * local_size_ * queue_bytes_, page_bytes())),
      ring_bytes_{topology.ring_bytes(LinkKind::kCollective),
                  topology.ring_bytes(LinkKind::kSendData)},
      ping_pong_bytes_(topology.ping_pong_bytes()),
      rare_offset_(round_up(rings_offset_ + ring_bytes_[0] + ring_bytes_[1] +
                                (local_size_ - 1) * kPingPongBuffers * ping_pong_bytes_,
                            page_bytes())),
      area_bytes_(rare_offset_ +
                  (topology.size() > 1
                       ? round_up(ring_bytes_[0] + kLargestZeroCopyBytes, page_bytes())
                       : 0)),
      shared_(SharedFile::adopt(std::move(file), header_bytes_ + local_size_ * area_bytes_)),
      base_(shared_->mapping.data()) {
  back({base_, header_bytes_});
  back({area(topology.local_rank_of(topology.rank())), sizeof(Record)});
}

void Segment::check_affordable() const {
  // Among very many ranks, each uses little of its area.
  if (local_size_ <= 64) check_available(rare_offset_);
}

void Segment::back(std::span<std::byte> part) const {
  reserve_pages(shared_->file, static_cast<uint64_t>(part.data() - base_), part.size());
}

std::span<std::byte> Segment::queue(size_t local_rank, size_t peer_local_rank,
                                    LinkKind kind) const {
  return {area(local_rank) + sizeof(Record) +
              (static_cast<size_t>(kind) * local_size_ + peer_local_rank) * queue_bytes_,
          queue_bytes_};
}

Receipt& Segment::receipt(size_t local_rank, size_t peer_local_rank, LinkKind kind) const {
  return *reinterpret_cast<Receipt*>(queue(local_rank, peer_local_rank, kind).data());
}

Cell* Segment::cells(size_t local_rank, size_t peer_local_rank, LinkKind kind) const {
  return reinterpret_cast<Cell*>(queue(local_rank, peer_local_rank, kind).data() + sizeof(Receipt));
}

std::span<std::byte> Segment::staging_ring(size_t local_rank, LinkKind kind) const {
  std::byte* const first = area(local_rank) + rings_offset_;
  if (kind == LinkKind::kCollective) return {first, ring_bytes_[0]};
  if (kind == LinkKind::kCallbackCollective)
    return {area(local_rank) + rare_offset_, ring_bytes_[0]};
  return {first + ring_bytes_[0], ring_bytes_[1]};
}

std::span<std::byte> Segment::fetch_buffer(size_t local_rank) const {
  return {area(local_rank) + rare_offset_ + ring_bytes_[0], kLargestZeroCopyBytes};
}

std::byte* Segment::ping_pong(size_t local_rank, size_t peer_local_rank) const {
  const size_t index = peer_local_rank - (peer_local_rank > local_rank ? 1 : 0);
  return area(local_rank) + rings_offset_ + ring_bytes_[0] + ring_bytes_[1] +
         index * kPingPongBuffers * ping_pong_bytes_;
}

const Descriptor& Segment::file() const { return shared_->file; }

void Segment::occupy(size_t local_rank) const {
  flock lock = lock_on(local_rank);
  if (fcntl(file().get(), F_SETLK, &lock) != 0) fail_system(errno, "lock shared memory");
}

bool Segment::is_occupied(size_t local_rank) const {
  flock lock = lock_on(local_rank);
  return fcntl(file().get(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace hccl4py::engine
