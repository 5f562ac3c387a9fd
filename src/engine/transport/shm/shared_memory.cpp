#include "transport/shm/shared_memory.h"

#include <cstring>

#include "transport/shm/ping_pong.h"

namespace hccl4py::engine {
namespace {

void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(address));  // Compilers emit it only under -mprfchw.
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace

struct SharedMemoryTransport::Peer {
  Rank rank;
  size_t seat;
  const Record& record;
  PeerMemory memory;
  Shuttles shuttles;
  std::array<std::unique_ptr<Queue>, kLanes> queues{};
  uint32_t naps_rung = 0;
  bool is_touched = false;
};

// Both directions of one lane.
class SharedMemoryTransport::Queue final : public Link {
 public:
  Queue(SharedMemoryTransport& transport, Peer& peer, Lane lane)
      : transport_(transport),
        peer_(peer),
        depth_(transport.segment_->queue_depth()),
        outgoing_(transport.segment_->cells(transport.seat_, peer.seat, lane)),
        incoming_(transport.segment_->cells(peer.seat, transport.seat_, lane)),
        own_receipt_(transport.segment_->receipt(transport.seat_, peer.seat, lane)),
        peer_receipt_(transport.segment_->receipt(peer.seat, transport.seat_, lane)),
        own_outbox_(transport.segment_->outbox(transport.seat_, lane)),
        peer_outbox_(transport.segment_->outbox(peer.seat, lane)) {}

  Receipt& own_receipt() { return own_receipt_; }

  bool has_room() override { return sent_ - released_ < depth_ || sent_ - released() < depth_; }

  void send(const Label& label, const std::byte* data, size_t bytes) override {
    if (bytes > kInlineBytes) {
      if (data == peer_.shuttles.spare(bytes))
        return refer(label, bytes, Carriage::kShuttled, peer_.shuttles.give_away());
      const uint64_t offset =
          reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(own_outbox_.data());
      return offset < own_outbox_.size() ? refer(label, bytes, Carriage::kStaged, offset)
                                         : lend(label, data, bytes);
    }
    // Gathered first, so that the line is written in one burst while the peer polls it.
    std::array<std::byte, kInlineBytes> payload{};
    if (bytes != 0) std::memcpy(payload.data(), data, bytes);
    post(label, bytes, Carriage::kInline, payload);
  }

  std::byte* spare_shuttle(size_t bytes) override { return peer_.shuttles.spare(bytes); }

  bool can_lend(const std::byte* data, size_t bytes, Lending lending) override {
    if (!is_mapping_known_) {
      peer_maps_ = peer_receipt_.maps_heap;
      is_mapping_known_ = true;
    }
    return lending == Lending::kOrPulled ||
           (lending != Lending::kNever && peer_maps_ && Heap::instance().offset_of(data, bytes));
  }

  uint64_t released() override {
    released_ = peer_receipt_.consumed.load(std::memory_order_acquire);
    if (released_ > sent_) fail_corrupt(peer_.rank);
    return released_;
  }

  bool is_settled() override { return released_ >= last_lent_ || released() >= last_lent_; }

  const Parcel* peek() override {
    if (is_open_) return &parcel_;
    if (!has_arrived(consumed_)) return nullptr;
    const Cell& cell = incoming_[consumed_ & (depth_ - 1)];
    parcel_.label = cell.label;
    parcel_.bytes = cell.bytes;
    carriage_ = static_cast<Carriage>(cell.carriage);
    std::memcpy(&place_, cell.payload.data(), sizeof place_);
    parcel_.data = locate(cell);
    is_open_ = true;
    return &parcel_;
  }

  void pull(std::byte* to) override {
    // A dead peer's pid may have passed to another process.
    if (!peer_.memory.pull(to, place_, parcel_.bytes) ||
        transport_.presence(peer_.rank) != Presence::kPresent) {
      transport_.fail_withdrawn(peer_);
    }
  }

  void verify() override {
    if (carriage_ == Carriage::kMapped || carriage_ == Carriage::kPulled) {
      // The owner changes its state before it returns to its caller. If it has not yet, then all
      // that was read above was read while the loan stood.
      std::atomic_thread_fence(std::memory_order_acquire);
      if (peer_.record.state.load() != Record::kWorking) transport_.fail_withdrawn(peer_);
    }
  }

  void pop() override {
    if (carriage_ == Carriage::kShuttled) peer_.shuttles.keep(place_);
    is_open_ = false;
    own_receipt_.consumed.store(++consumed_, std::memory_order_release);
    transport_.touch(peer_);
  }

  size_t backlog() override {
    size_t count = 0;
    while (count < depth_ && has_arrived(consumed_ + count)) ++count;
    return count;
  }

 private:
  bool has_arrived(uint64_t index) const {
    return incoming_[index & (depth_ - 1)].number.load(std::memory_order_acquire) ==
           static_cast<uint32_t>(index + 1);
  }

  void lend(const Label& label, const std::byte* data, size_t bytes) {
    if (const auto offset = Heap::instance().offset_of(data, bytes); offset && peer_maps_) {
      transport_.publish_heap();
      refer(label, bytes, Carriage::kMapped, *offset);
    } else {
      refer(label, bytes, Carriage::kPulled, reinterpret_cast<uint64_t>(data));
    }
    last_lent_ = sent_;
  }

  void refer(const Label& label, size_t bytes, Carriage carriage, uint64_t place) {
    std::array<std::byte, kInlineBytes> payload{};
    std::memcpy(payload.data(), &place, sizeof place);
    post(label, bytes, carriage, payload);
  }

  void post(const Label& label, size_t bytes, Carriage carriage,
            const std::array<std::byte, kInlineBytes>& payload) {
    Cell& cell = outgoing_[sent_ & (depth_ - 1)];
    cell.bytes = bytes & 0x1FFFFFFF;
    cell.carriage = static_cast<uint32_t>(carriage) & 7;
    cell.label = label;
    cell.payload = payload;
    cell.number.store(static_cast<uint32_t>(++sent_), std::memory_order_release);
    // The peer read the next cell a lap ago. Taking it back now keeps that off the next call's
    // path.
    prefetch_to_write(&outgoing_[sent_ & (depth_ - 1)]);
    // An answer usually follows, and with many peers the misses on their cells should overlap.
    __builtin_prefetch(&incoming_[consumed_ & (depth_ - 1)]);
    transport_.touch(peer_);
  }

  const std::byte* locate(const Cell& cell) {
    switch (carriage_) {
      case Carriage::kInline:
        if (parcel_.bytes > kInlineBytes) fail_corrupt(peer_.rank);
        return cell.payload.data();
      case Carriage::kStaged:
        if (place_ > peer_outbox_.size() || parcel_.bytes > peer_outbox_.size() - place_)
          fail_corrupt(peer_.rank);
        return peer_outbox_.data() + place_;
      case Carriage::kShuttled:
        if (const std::byte* data = peer_.shuttles.arriving(place_, parcel_.bytes)) return data;
        break;
      case Carriage::kMapped:
        if (const std::byte* data = peer_.memory.map(place_, parcel_.bytes)) return data;
        transport_.fail_withdrawn(peer_);
      case Carriage::kPulled:
        return nullptr;
    }
    fail_corrupt(peer_.rank);
  }

  SharedMemoryTransport& transport_;
  Peer& peer_;
  const size_t depth_;
  Cell* const outgoing_;
  const Cell* const incoming_;
  Receipt& own_receipt_;
  const Receipt& peer_receipt_;
  const std::span<const std::byte> own_outbox_;
  const std::span<const std::byte> peer_outbox_;

  // Copies of the peer's receipt, whose cache line is worth leaving with the peer.
  uint64_t released_ = 0;
  bool is_mapping_known_ = false;
  bool peer_maps_ = false;

  uint64_t last_lent_ = 0;
  uint64_t consumed_ = 0;
  // The oldest incoming cell, copied once so that the checks on it hold.
  bool is_open_ = false;
  Carriage carriage_ = Carriage::kInline;
  uint64_t place_ = 0;
  Parcel parcel_{};
};

SharedMemoryTransport::SharedMemoryTransport(std::shared_ptr<const Segment> segment,
                                             const Topology& topology,
                                             std::span<const Probe> probes)
    : segment_(std::move(segment)),
      topology_(topology),
      seat_(topology.seat_of(topology.rank())),
      header_(segment_->header()),
      record_(segment_->record(seat_)),
      peers_(topology.local_ranks().size()) {
  segment_->occupy(seat_);
  touched_.reserve(peers_.size());
  for (size_t seat = 0; seat < peers_.size(); ++seat) {
    if (seat == seat_) continue;
    const Rank rank = topology.local_ranks()[seat];
    const Record& record = segment_->record(seat);
    peers_[seat] = std::make_unique<Peer>(Peer{rank,
                                               seat,
                                               record,
                                               {rank, topology.member(rank), record},
                                               {*segment_, seat_, seat, topology.shuttle_bytes()}});
    Peer& peer = *peers_[seat];
    const bool maps = peer.memory.can_map(probes[seat], *segment_);
    pulls_from_all_ &= peer.memory.can_pull(probes[seat]);
    for (size_t lane = 0; lane < kLanes; ++lane) {
      peer.queues[lane] = std::make_unique<Queue>(*this, peer, static_cast<Lane>(lane));
      peer.queues[lane]->own_receipt().maps_heap = maps;
    }
  }
}

// The fence keeps the program's next writes to a lent buffer behind the news that the loan is over.
SharedMemoryTransport::~SharedMemoryTransport() {
  record_.state.store(Record::kLeft);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

Link& SharedMemoryTransport::link(Rank peer, Lane lane) {
  return *peers_[topology_.seat_of(peer)]->queues[static_cast<size_t>(lane)];
}

void SharedMemoryTransport::touch(Peer& peer) {
  if (!std::exchange(peer.is_touched, true)) touched_.push_back(&peer);
}

// This fence pairs with the one in before_nap: either the peer's last look sees the news, or its
// nap is seen here. Each nap is rung once.
void SharedMemoryTransport::wake_touched() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (Peer* peer : touched_) {
    peer->is_touched = false;
    const uint32_t naps = peer->record.naps.load(std::memory_order_relaxed);
    if (std::exchange(peer->naps_rung, naps) != naps) [[unlikely]] {
      doorbell_.ring(topology_.member(peer->rank).process);
    }
  }
  touched_.clear();
}

void SharedMemoryTransport::before_nap(Nap& /*nap*/) {
  record_.naps.fetch_add(1, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

void SharedMemoryTransport::announce(const Error& error) {
  if (record_.state.load() != Record::kWorking) return;
  record_.failure_code = error.result();
  std::string_view(error.what()).copy(record_.failure_text.data(), record_.failure_text.size() - 1);
  uint32_t nobody = 0;
  header_.first_failed_plus_one.compare_exchange_strong(nobody, static_cast<uint32_t>(seat_) + 1);
  record_.state.store(Record::kFailed);
  for (const auto& peer : peers_) {
    if (peer) touch(*peer);
  }
  flush();
}

Error SharedMemoryTransport::read_failure(size_t seat) const {
  if (seat >= peers_.size() || segment_->record(seat).failure_code == HCCL_SUCCESS) {
    return {HCCL_E_INTERNAL, "the shared memory is corrupt"};
  }
  const Record& record = segment_->record(seat);
  const char* const text = record.failure_text.data();
  return {static_cast<HcclResult>(record.failure_code),
          {text, strnlen(text, record.failure_text.size())}};
}

void SharedMemoryTransport::fail_withdrawn(const Peer& peer) {
  const Presence found = presence(peer.rank);
  throw_if(announcement());
  fail(
      HCCL_E_REMOTE, "rank ", peer.rank,
      found == Presence::kDestroyed ? " destroyed its communicator" : " died, or freed its buffer,",
      " while rank ", topology_.rank(), " was reading from its process ",
      topology_.member(peer.rank).pid);
}

void SharedMemoryTransport::publish_heap() {
  if (record_.heap_inode.load(std::memory_order_relaxed) != 0) return;
  const Descriptor& file = Heap::instance().file();
  record_.heap_descriptor.store(file.get(), std::memory_order_relaxed);
  record_.heap_inode.store(status_of(file).inode, std::memory_order_relaxed);
}

Presence SharedMemoryTransport::presence(Rank peer) {
  const Peer& known = *peers_[topology_.seat_of(peer)];
  // The lock is tested first, so that leaving and then exiting does not look like dying.
  const bool is_alive = known.memory.is_this_process() || segment_->is_occupied(known.seat);
  if (known.record.state.load() == Record::kLeft) return Presence::kDestroyed;
  return is_alive ? Presence::kPresent : Presence::kDead;
}

Status SharedMemoryTransport::status(Rank peer) {
  const Record& record = segment_->record(topology_.seat_of(peer));
  Status status;
  for (size_t i = 0; i < status.last_call.size(); ++i) {
    status.last_call[i] = record.last_call[i].load(std::memory_order_relaxed);
  }
  status.waiting_for = record.waiting_for_plus_one.load(std::memory_order_relaxed) - 1;
  return status;
}

}  // namespace hccl4py::engine
