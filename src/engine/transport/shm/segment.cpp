#include "transport/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <map>
#include <mutex>

namespace hccl4py::engine {
namespace {

flock lock_on(size_t seat) {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = static_cast<off_t>(seat);
  lock.l_len = 1;
  return lock;
}

}  // namespace

// One per process, for all its ranks. Closing any descriptor of a file drops all of the process's
// locks on it, so every duplicate stays open until the last rank has left.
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
    : seats_(topology.local_ranks().size()),
      queue_depth_(topology.queue_depth()),
      queue_bytes_(sizeof(Receipt) + queue_depth_ * sizeof(Cell)),
      header_bytes_(page_bytes()),
      outboxes_offset_(round_up(sizeof(Record) + kLanes * seats_ * queue_bytes_, page_bytes())),
      outbox_bytes_{topology.outbox_bytes(Lane::kCollective),
                    topology.outbox_bytes(Lane::kSendData)},
      shuttle_bytes_(topology.shuttle_bytes()),
      area_bytes_(round_up(outboxes_offset_ + outbox_bytes_[0] + outbox_bytes_[1] +
                               (seats_ - 1) * kShuttles * shuttle_bytes_,
                           page_bytes())),
      shared_(SharedFile::adopt(std::move(file), header_bytes_ + seats_ * area_bytes_)),
      base_(shared_->mapping.data()) {
  const size_t seat = topology.seat_of(topology.rank());
  const size_t begin = seat == 0 ? 0 : header_bytes_ + seat * area_bytes_;
  check_available(area_bytes_);
  reserve_pages(shared_->file, begin, header_bytes_ + (seat + 1) * area_bytes_ - begin);
}

std::byte* Segment::queue(size_t seat, size_t peer_seat, Lane lane) const {
  return area(seat) + sizeof(Record) +
         (static_cast<size_t>(lane) * seats_ + peer_seat) * queue_bytes_;
}

Receipt& Segment::receipt(size_t seat, size_t peer_seat, Lane lane) const {
  return *reinterpret_cast<Receipt*>(queue(seat, peer_seat, lane));
}

Cell* Segment::cells(size_t seat, size_t peer_seat, Lane lane) const {
  return reinterpret_cast<Cell*>(queue(seat, peer_seat, lane) + sizeof(Receipt));
}

std::span<std::byte> Segment::outbox(size_t seat, Lane lane) const {
  std::byte* const first = area(seat) + outboxes_offset_;
  if (lane == Lane::kCollective) return {first, outbox_bytes_[0]};
  return {first + outbox_bytes_[0], outbox_bytes_[1]};
}

std::byte* Segment::shuttles(size_t seat, size_t peer_seat) const {
  const size_t index = peer_seat - (peer_seat > seat ? 1 : 0);
  return area(seat) + outboxes_offset_ + outbox_bytes_[0] + outbox_bytes_[1] +
         index * kShuttles * shuttle_bytes_;
}

const Descriptor& Segment::file() const { return shared_->file; }

void Segment::occupy(size_t seat) const {
  flock lock = lock_on(seat);
  if (fcntl(file().get(), F_SETLK, &lock) != 0) fail_system(errno, "lock shared memory");
}

bool Segment::is_occupied(size_t seat) const {
  flock lock = lock_on(seat);
  return fcntl(file().get(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace hccl4py::engine
