#include "transport/shm/shared_memory.h"

#include <algorithm>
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

bool is_zero_copy(Protocol protocol) {
  return protocol == Protocol::kMapped || protocol == Protocol::kCrossMemory;
}

}  // namespace

struct SharedMemoryTransport::Peer {
  Rank rank;
  size_t local_rank;
  Record& record;
  PeerMemory memory;
  PingPong ping_pong;
  std::array<std::unique_ptr<Queue>, kLinkKinds> queues{};
  uint32_t sleeps_woken = 0;
  bool is_touched = false;
};

// Both directions of one link.
class SharedMemoryTransport::Queue final : public Link, CrossMemorySource {
 public:
  Queue(SharedMemoryTransport& transport, Peer& peer, LinkKind kind)
      : transport_(transport),
        peer_(peer),
        depth_(transport.segment_->queue_depth()),
        outgoing_(transport.segment_->cells(transport.local_rank_, peer.local_rank, kind)),
        incoming_(transport.segment_->cells(peer.local_rank, transport.local_rank_, kind)),
        own_receipt_(transport.segment_->receipt(transport.local_rank_, peer.local_rank, kind)),
        peer_receipt_(transport.segment_->receipt(peer.local_rank, transport.local_rank_, kind)),
        own_ring_(transport.segment_->staging_ring(transport.local_rank_, kind)),
        peer_ring_(transport.segment_->staging_ring(peer.local_rank, kind)) {
    transport.segment_->back(
        transport.segment_->queue(transport.local_rank_, peer.local_rank, kind));
    transport.segment_->back(
        transport.segment_->queue(peer.local_rank, transport.local_rank_, kind));
    peer_maps_heap_ = peer.record.maps_heap_of[transport.local_rank_];
  }

  bool has_room() override { return sent_ - released_ < depth_ || sent_ - released() < depth_; }

  std::byte* take_buffer(size_t bytes) override { return peer_.ping_pong.take(bytes); }
  bool has_buffer(size_t bytes) override { return peer_.ping_pong.has(bytes); }

  void send(const Header& header, const Payload& payload) override {
    // Gathered first, so that the line is written in one burst while the peer polls it.
    std::array<std::byte, kInlineBytes> content{};
    if (payload.protocol != Protocol::kInline) {
      const uint64_t place = place_of(payload);
      std::memcpy(content.data(), &place, sizeof place);
    } else if (payload.bytes != 0) {
      std::memcpy(content.data(), payload.data, payload.bytes);
    }
    post(header, payload.bytes, payload.protocol, content);
    if (is_zero_copy(payload.protocol)) {
      last_zero_copy_ = sent_;
      lent_.resize(depth_);
      lent_[sent_ & (depth_ - 1)] = {sent_, {payload.data, payload.bytes}};
    }
  }

  uint64_t released() override {
    released_ = peer_receipt_.consumed.load(std::memory_order_acquire);
    if (released_ > sent_) fail_corrupt(peer_.rank);
    return released_;
  }

  bool is_settled() override {
    return released_ >= last_zero_copy_ || released() >= last_zero_copy_;
  }

  const Message* peek() override {
    if (is_open_) return is_fetching_ ? nullptr : &message_;
    if (!has_arrived(consumed_)) return nullptr;
    const Cell& cell = incoming_[consumed_ & (depth_ - 1)];
    message_.header = cell.header;
    message_.bytes = cell.bytes;
    protocol_ = static_cast<Protocol>(cell.protocol);
    std::memcpy(&place_, cell.payload.data(), sizeof place_);
    message_.data = locate(cell);
    message_.source = this;
    is_open_ = true;
    return is_fetching_ ? nullptr : &message_;
  }

  bool read(std::byte* to) override {
    const bool is_read = peer_.memory.read(to, place_, message_.bytes);
    const bool is_forbidden = !is_read && errno == EPERM;
    // A dead peer's pid may have passed to another process.
    if (!(is_read || is_forbidden) || transport_.state_of(peer_.rank) != PeerState::kPresent)
      transport_.fail_withdrawn(peer_);
    if (is_forbidden) start_fetching();
    return is_read;
  }

  void pop() override {
    if (is_zero_copy(protocol_)) {
      // A sender that gives up changes its state before returning to its caller. So if the state is
      // still kWorking, the payload was read while the sender's call still held the buffer.
      std::atomic_thread_fence(std::memory_order_acquire);
      if (peer_.record.state.load() != Record::kWorking) transport_.fail_withdrawn(peer_);
    }
    if (protocol_ == Protocol::kPingPong) peer_.ping_pong.keep(place_);
    is_open_ = false;
    own_receipt_.consumed.store(++consumed_, std::memory_order_release);
    transport_.touch(peer_);
  }

  size_t backlog() override {
    size_t count = 0;
    while (count < depth_ && has_arrived(consumed_ + count)) ++count;
    return count;
  }

  // A zero-copy message that this rank may not read in place is *fetched*: the peer is asked to
  // copy it into this rank's fetch buffer.
  void ask_for_copy() {
    transport_.segment_->back(transport_.segment_->fetch_buffer(transport_.local_rank_));
    own_receipt_.asked.store(consumed_ + 1, std::memory_order_release);
    peer_.record.asks.fetch_add(1, std::memory_order_release);
    wake_peer();
  }

  void give_copy() {
    const uint64_t asked = peer_receipt_.asked.load(std::memory_order_acquire);
    if (asked == own_receipt_.copied.load(std::memory_order_relaxed)) return;
    if (lent_.empty() || lent_[asked & (depth_ - 1)].first != asked || asked <= released())
      fail_corrupt(peer_.rank);
    std::ranges::copy(lent_[asked & (depth_ - 1)].second,
                      transport_.segment_->fetch_buffer(peer_.local_rank).begin());
    own_receipt_.copied.store(asked, std::memory_order_release);
    peer_maps_heap_ = false;
    wake_peer();
  }

  // Returns whether the copy has come, which frees the fetch buffer.
  bool take_copy() {
    if (peer_receipt_.copied.load(std::memory_order_acquire) != consumed_ + 1) return false;
    const auto copy =
        transport_.segment_->fetch_buffer(transport_.local_rank_).first(message_.bytes);
    fetched_.assign(copy.begin(), copy.end());
    message_.data = fetched_.data();
    is_fetching_ = false;
    return true;
  }

 private:
  void start_fetching() {
    if (message_.bytes > kLargestZeroCopyBytes) fail_corrupt(peer_.rank);
    is_fetching_ = true;
    transport_.fetching_.push_back(this);
    if (transport_.fetching_.size() == 1) ask_for_copy();
  }

  // Wakes the peer, whichever rank it is waiting for.
  void wake_peer() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    peer_.record.sleepers.wake(Sleepers::kAnybody);
    transport_.touch(peer_);
  }

  bool has_arrived(uint64_t index) const {
    return incoming_[index & (depth_ - 1)].number.load(std::memory_order_acquire) ==
           static_cast<uint32_t>(index + 1);
  }

  // How the peer finds a payload that is not inline; the reverse of locate.
  uint64_t place_of(const Payload& payload) {
    switch (payload.protocol) {
      case Protocol::kStaged:
        return static_cast<uint64_t>(payload.data - own_ring_.data());
      case Protocol::kPingPong:
        return peer_.ping_pong.number_of(payload.data);
      case Protocol::kMapped:
        transport_.publish_heap();
        return *Heap::instance().offset_of(payload.data, payload.bytes);
      default:
        return reinterpret_cast<uint64_t>(payload.data);
    }
  }

  void post(const Header& header, size_t bytes, Protocol protocol,
            const std::array<std::byte, kInlineBytes>& payload) {
    Cell& cell = outgoing_[sent_ & (depth_ - 1)];
    cell.bytes = bytes & 0x1FFFFFFF;
    cell.protocol = static_cast<uint32_t>(protocol) & 7;
    cell.header = header;
    cell.payload = payload;
    cell.number.store(static_cast<uint32_t>(++sent_), std::memory_order_release);
    // The peer read the next cell a lap ago. Fetching that cache line now keeps the miss off the
    // next call's path.
    prefetch_to_write(&outgoing_[sent_ & (depth_ - 1)]);
    // An answer usually follows, and with many peers the misses on their cells should overlap.
    __builtin_prefetch(&incoming_[consumed_ & (depth_ - 1)]);
    transport_.touch(peer_);
  }

  const std::byte* locate(const Cell& cell) {
    switch (protocol_) {
      case Protocol::kInline:
        if (message_.bytes > kInlineBytes) fail_corrupt(peer_.rank);
        return cell.payload.data();
      case Protocol::kStaged:
        if (place_ > peer_ring_.size() || message_.bytes > peer_ring_.size() - place_)
          fail_corrupt(peer_.rank);
        return peer_ring_.data() + place_;
      case Protocol::kPingPong:
        if (const std::byte* data = peer_.ping_pong.arriving(place_, message_.bytes)) return data;
        break;
      case Protocol::kMapped:
        if (const std::byte* data = peer_.memory.map(place_, message_.bytes)) return data;
        if (transport_.state_of(peer_.rank) != PeerState::kPresent)
          transport_.fail_withdrawn(peer_);
        start_fetching();
        return nullptr;
      case Protocol::kCrossMemory:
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
  const std::span<const std::byte> own_ring_;
  const std::span<const std::byte> peer_ring_;

  // A copy of the peer's receipt, whose cache line is worth leaving with the peer.
  uint64_t released_ = 0;

  uint64_t last_zero_copy_ = 0;
  // The latest zero-copy messages, each with its number, at that number modulo the depth.
  std::vector<std::pair<uint64_t, std::span<const std::byte>>> lent_;
  uint64_t consumed_ = 0;
  // The oldest incoming cell, copied once so that the checks on it hold.
  bool is_open_ = false;
  Protocol protocol_ = Protocol::kInline;
  uint64_t place_ = 0;
  Message message_{};
  bool is_fetching_ = false;
  std::vector<std::byte> fetched_;
};

SharedMemoryTransport::SharedMemoryTransport(std::shared_ptr<const Segment> segment,
                                             const Topology& topology, const PeerAccess& access)
    : segment_(std::move(segment)),
      topology_(topology),
      local_rank_(topology.local_rank_of(topology.rank())),
      segment_header_(segment_->header()),
      record_(segment_->record(local_rank_)),
      access_(access),
      peers_(topology.ranks_here().size()) {
  segment_->occupy(local_rank_);
  touched_.reserve(peers_.size());
  record_.maps_heap_of = access.maps;
}

// The fence keeps the program's next writes to a zero-copy buffer behind the news that this rank
// has left.
SharedMemoryTransport::~SharedMemoryTransport() {
  record_.state.store(Record::kLeft);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake_waiters();
}

Link& SharedMemoryTransport::link(Rank rank, LinkKind kind) {
  const size_t local_rank = topology_.local_rank_of(rank);
  std::unique_ptr<Peer>& peer = peers_[local_rank];
  if (!peer) {
    Record& record = segment_->record(local_rank);
    peer = std::make_unique<Peer>(
        Peer{rank,
             local_rank,
             record,
             {rank, topology_.member(rank), record},
             {*segment_, local_rank_, local_rank, topology_.ping_pong_bytes()}});
  }
  std::unique_ptr<Queue>& queue = peer->queues[static_cast<size_t>(kind)];
  if (!queue) queue = std::make_unique<Queue>(*this, *peer, kind);
  return *queue;
}

void SharedMemoryTransport::exchange_copies() {
  asks_served_ = record_.asks.load(std::memory_order_acquire);
  for (const auto& peer : peers_) {
    if (!peer) continue;
    for (const auto& queue : peer->queues) {
      if (queue) queue->give_copy();
    }
  }
  if (!fetching_.empty() && fetching_.front()->take_copy()) {
    fetching_.pop_front();
    if (!fetching_.empty()) fetching_.front()->ask_for_copy();
    wake_waiters();
  }
  flush();
}

void SharedMemoryTransport::touch(Peer& peer) {
  if (!std::exchange(peer.is_touched, true)) touched_.push_back(&peer);
}

// This fence pairs with the one in before_sleep: either the peer's last look sees the news, or its
// sleep is seen here. Each sleep is rung once.
void SharedMemoryTransport::wake_touched() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (Peer* peer : touched_) {
    peer->is_touched = false;
    peer->record.sleepers.wake(static_cast<uint32_t>(local_rank_));
    const uint32_t sleeps = peer->record.sleeps.load(std::memory_order_relaxed);
    if (std::exchange(peer->sleeps_woken, sleeps) != sleeps) [[unlikely]] {
      doorbell_.ring(topology_.member(peer->rank).process);
    }
  }
  touched_.clear();
}

void SharedMemoryTransport::before_sleep(Sleep& /*sleep*/) {
  record_.sleeps.fetch_add(1, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

void SharedMemoryTransport::before_blocking(Rank awaited, WakeSource& source) {
  record_.sleepers.prepare(awaited == kNoRank
                               ? Sleepers::kAnybody
                               : static_cast<uint32_t>(topology_.local_rank_of(awaited)),
                           source);
}

void SharedMemoryTransport::announce(const Error& error) {
  if (record_.state.load() != Record::kWorking) return;
  record_.failure_code = error.result();
  record_.failure_bytes =
      static_cast<uint32_t>(error.encode().copy(record_.failure.data(), record_.failure.size()));
  uint32_t nobody = 0;
  const bool is_first = segment_header_.first_failed_plus_one.compare_exchange_strong(
      nobody, static_cast<uint32_t>(local_rank_) + 1);
  record_.state.store(Record::kFailed);
  if (!is_first) return;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (const Rank rank : topology_.ranks_here()) {
    segment_->record(topology_.local_rank_of(rank)).sleepers.wake(Sleepers::kAnybody);
    if (rank != topology_.rank()) doorbell_.ring(topology_.member(rank).process);
  }
}

Error SharedMemoryTransport::read_failure(size_t local_rank) const {
  if (local_rank >= peers_.size() || segment_->record(local_rank).failure_code == HCCL_SUCCESS) {
    return {HCCL_E_INTERNAL, "the shared memory is corrupt"};
  }
  const Record& record = segment_->record(local_rank);
  return Error::decode(static_cast<HcclResult>(record.failure_code),
                       std::string_view(record.failure.data(), record.failure.size())
                           .substr(0, record.failure_bytes));
}

void SharedMemoryTransport::fail_withdrawn(const Peer& peer) {
  const PeerState found = state_of(peer.rank);
  throw_if(announcement());
  blame({peer.rank}, HCCL_E_REMOTE, "rank ", topology_.job_rank(peer.rank),
        found == PeerState::kDestroyed ? " destroyed its communicator"
                                       : " died, or freed its buffer,",
        " while rank ", topology_.job_rank(topology_.rank()), " was reading from its process ",
        topology_.member(peer.rank).pid);
}

void SharedMemoryTransport::publish_heap() {
  if (record_.heap_inode.load(std::memory_order_relaxed) != 0) return;
  const Descriptor& file = Heap::instance().file();
  record_.heap_descriptor.store(file.get(), std::memory_order_relaxed);
  record_.heap_inode.store(status_of(file).inode, std::memory_order_relaxed);
}

PeerState SharedMemoryTransport::state_of(Rank peer) {
  const size_t local_rank = topology_.local_rank_of(peer);
  // The lock is tested first, so that leaving and then exiting does not look like dying.
  const bool is_alive =
      topology_.member(peer).process == process_identity() || segment_->is_occupied(local_rank);
  if (segment_->record(local_rank).state.load() == Record::kLeft) return PeerState::kDestroyed;
  return is_alive ? PeerState::kPresent : PeerState::kDead;
}

Status SharedMemoryTransport::status(Rank peer) {
  const Record& record = segment_->record(topology_.local_rank_of(peer));
  Status status;
  for (size_t i = 0; i < status.last_call.size(); ++i) {
    status.last_call[i] = record.last_call[i].load(std::memory_order_relaxed);
  }
  status.waiting_for = record.waiting_for_plus_one.load(std::memory_order_relaxed) - 1;
  // A waiting rank says so at each visit of its watchdog. A silent rank may be stopped, and may
  // already have what it waited for, so it counts as not waiting.
  const Duration silence = Clock::now() - record.waiting_at.load(std::memory_order_relaxed);
  if (silence > 600ms + process_crowding().ranks_per_core * 4ms) status.waiting_for = kNoRank;
  status.is_blocked = record.is_blocked.load(std::memory_order_relaxed);
  status.collectives = record.collectives.load(std::memory_order_relaxed);
  status.culprit = record.culprit_plus_one.load(std::memory_order_relaxed) - 1;
  return status;
}

}  // namespace hccl4py::engine
