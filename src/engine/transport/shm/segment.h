// The memory that the ranks of one machine share. After a header, each local rank has an area:
//
//   record | a queue for each link | staging ring for collectives | staging ring for sends
//          | ping-pong buffers for each peer | staging ring for callbacks | fetch buffer
//
// Each part but the header and the records gets its pages only when it is first used.
//
// Only the local rank writes to its area, except that a ping-pong buffer is written by whoever
// holds it, that peers wake the rank's sleepers and ask the rank for copies, and that a peer writes
// the fetch buffer when asked. The whole segment starts as zeros.
#pragma once

#include <atomic>
#include <bitset>
#include <memory>
#include <span>

#include "support/memory_file.h"
#include "transport/shm/layout_vote.h"
#include "transport/shm/sleepers.h"
#include "transport/topology.h"

namespace hccl4py::engine {

// Processors fetch cache lines in pairs, so unrelated flags are kept two lines apart.
inline constexpr size_t kApart = 2 * kCacheLine;

// A message in a queue. The sender writes it; the release store of `number` publishes the rest.
struct alignas(kCacheLine) Cell {
  std::atomic<uint32_t> number;  // Which message this is, counting from 1.
  uint32_t bytes : 29;
  uint32_t protocol : 3;
  Header header;
  // The payload, or where to find it: an offset in the staging ring or the heap, a ping-pong
  // buffer, or an address.
  std::array<std::byte, kInlineBytes> payload;
};
static_assert(sizeof(Cell) == kCacheLine);

// What a local rank says about the queue that comes to it from a peer.
struct alignas(kApart) Receipt {
  std::atomic<uint64_t> consumed;  // Release: the reads of these messages are over.
  // Message numbers, from 1; release. `asked` is a message of the peer's that this rank may not
  // read in place, and wants copied into its fetch buffer. `copied` is a message of this rank's
  // that it has copied into the peer's fetch buffer.
  std::atomic<uint64_t> asked;
  std::atomic<uint64_t> copied;
};

struct Record {
  enum State : uint32_t { kWorking, kFailed, kLeft };

  // Rarely written, and read by peers on every call.
  alignas(kApart) std::atomic<uint32_t> state;  // Sequentially consistent.
  std::atomic<uint32_t> sleeps;  // Counts its progress thread's sleeps; ordered by fences.
  Sleepers sleepers;
  std::atomic<uint32_t> asks;  // Peers add to it after they set Receipt::asked; release.
  std::atomic<int32_t> core;   // The core that the rank last ran on; relaxed.
  // Relaxed: written before the first message that refers to the heap.
  std::atomic<int32_t> heap_descriptor;
  std::atomic<uint64_t> heap_inode;
  // Written before the ranks' last handshake: by local rank, whose heaps this rank can map.
  std::bitset<kMaxRanks> maps_heap_of;

  // Written on every call, and read only to explain a stall. Relaxed, so possibly torn.
  alignas(kApart) std::array<std::atomic<uint64_t>, 3> last_call;
  std::atomic<uint32_t> waiting_for_plus_one;
  std::atomic<bool> is_blocked;
  std::atomic<Instant> waiting_at;  // When the rank last said whom it waits for.
  std::atomic<uint32_t> collectives;
  std::atomic<uint32_t> culprit_plus_one;
  std::atomic<uint32_t> finished_on_chip;  // Of a twin: the last collective that its chip finished.

  // The last view that the rank has acknowledged; see recovery/survivors.h. Sequentially
  // consistent.
  std::atomic<uint64_t> view;

  // Written once, before this local rank competes for SegmentHeader::first_failed_plus_one.
  alignas(kApart) uint32_t failure_code;
  uint32_t failure_bytes;
  std::array<char, Error::kMostEncodedBytes> failure;
};

// The only fields with several writers.
struct SegmentHeader {
  std::atomic<uint32_t> first_failed_plus_one;  // A compare-and-swap from zero; release/acquire.
  // The machine's view of the survivors. Both only grow; sequentially consistent.
  std::atomic<uint64_t> round;
  std::array<std::atomic<uint64_t>, kMaxRanks / 64> excluded;
  alignas(kApart) LayoutVote layout_vote;
};

class Segment {
 public:
  // Maps the file, and backs the header and this rank's record.
  Segment(Descriptor file, const Topology& topology);

  // Fails now if large calls could not get their memory, which is better than failing during a
  // call.
  void check_affordable() const;

  // Comes before the first use of any other part, so that a lack of memory is not a bus error.
  void back(std::span<std::byte> part) const;
  std::span<std::byte> queue(size_t local_rank, size_t peer_local_rank, LinkKind kind) const;

  SegmentHeader& header() const { return *reinterpret_cast<SegmentHeader*>(base_); }
  Record& record(size_t local_rank) const { return *reinterpret_cast<Record*>(area(local_rank)); }
  // In the area of `local_rank`, concerning `peer_local_rank`.
  Receipt& receipt(size_t local_rank, size_t peer_local_rank, LinkKind kind) const;
  Cell* cells(size_t local_rank, size_t peer_local_rank, LinkKind kind) const;
  std::span<std::byte> staging_ring(size_t local_rank, LinkKind kind) const;
  // kPingPongBuffers of them, one after another.
  std::byte* ping_pong(size_t local_rank, size_t peer_local_rank) const;
  std::span<std::byte> fetch_buffer(size_t local_rank) const;
  size_t queue_depth() const { return queue_depth_; }

  const Descriptor& file() const;

  // A local rank is occupied by holding a lock on one byte of the file. The kernel drops the lock
  // however the process ends, and no forked child inherits it. is_occupied says nothing about this
  // process's local ranks.
  void occupy(size_t local_rank) const;
  bool is_occupied(size_t local_rank) const;

 private:
  struct SharedFile;

  std::byte* area(size_t local_rank) const {
    return base_ + header_bytes_ + local_rank * area_bytes_;
  }

  size_t local_size_;
  size_t queue_depth_;
  size_t queue_bytes_;
  size_t header_bytes_;
  size_t rings_offset_;
  std::array<size_t, 2> ring_bytes_;
  size_t ping_pong_bytes_;
  size_t rare_offset_;  // Of the parts that few programs use.
  size_t area_bytes_;
  std::shared_ptr<SharedFile> shared_;
  std::byte* base_;
};

}  // namespace hccl4py::engine
