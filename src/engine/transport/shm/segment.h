// The memory that the ranks of one machine share. After a header, each seat has an area:
//
//   record | a queue for each lane and peer | outbox for collectives | outbox for sends
//          | shuttles for each peer
//
// Only the seat writes to its area, except that a shuttle is written by whoever holds it.
// All of it starts as zeros.
#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "support/memory_file.h"
#include "transport/topology.h"

namespace hccl4py::engine {

// Processors fetch cache lines in pairs, so unrelated flags are kept two lines apart.
inline constexpr size_t kApart = 2 * kCacheLine;

enum class Carriage : uint8_t { kInline, kStaged, kShuttled, kMapped, kPulled };

// A parcel in a queue. The sender writes it; the release store of `number` publishes the rest.
struct alignas(kCacheLine) Cell {
  std::atomic<uint32_t> number;  // Which parcel this is, counting from 1.
  uint32_t bytes : 29;
  uint32_t carriage : 3;
  Label label;
  // The payload, or where to find it: an offset in the outbox or the heap, a shuttle, or an
  // address.
  std::array<std::byte, kInlineBytes> payload;
};
static_assert(sizeof(Cell) == kCacheLine);

// What a seat says about the queue that comes to it from a peer.
struct alignas(kApart) Receipt {
  std::atomic<uint64_t> consumed;  // Release: the reads of these parcels are over.
  // Written before the ranks' last handshake.
  bool maps_heap;
};

struct Record {
  enum State : uint32_t { kWorking, kFailed, kLeft };

  // Rarely written, and read by peers on every call.
  alignas(kApart) std::atomic<uint32_t> state;  // Sequentially consistent.
  std::atomic<uint32_t> naps;                   // Counts sleeps; ordered by fences.
  // Relaxed: written before the first parcel that refers to the heap.
  std::atomic<int32_t> heap_descriptor;
  std::atomic<uint64_t> heap_inode;

  // Written on every call, and read only to explain a stall. Relaxed, so possibly torn.
  alignas(kApart) std::array<std::atomic<uint64_t>, 3> last_call;
  std::atomic<uint32_t> waiting_for_plus_one;

  // Written once, before this seat competes for Header::first_failed_plus_one.
  alignas(kApart) uint32_t failure_code;
  std::array<char, 3000> failure_text;
};

struct Header {
  // The one field with several writers: a compare-and-swap from zero; release/acquire.
  std::atomic<uint32_t> first_failed_plus_one;
};

class Segment {
 public:
  // Maps the file, and backs this rank's area with pages.
  Segment(Descriptor file, const Topology& topology);

  Header& header() const { return *reinterpret_cast<Header*>(base_); }
  Record& record(size_t seat) const { return *reinterpret_cast<Record*>(area(seat)); }
  // In the area of `seat`, concerning `peer_seat`.
  Receipt& receipt(size_t seat, size_t peer_seat, Lane lane) const;
  Cell* cells(size_t seat, size_t peer_seat, Lane lane) const;
  std::span<std::byte> outbox(size_t seat, Lane lane) const;
  // kShuttles of them, one after another.
  std::byte* shuttles(size_t seat, size_t peer_seat) const;
  size_t queue_depth() const { return queue_depth_; }

  const Descriptor& file() const;

  // A seat is occupied by holding a lock on one byte of the file. The kernel drops the lock however
  // the process ends, and no forked child inherits it. It says nothing about this process's seats.
  void occupy(size_t seat) const;
  bool is_occupied(size_t seat) const;

 private:
  struct SharedFile;

  std::byte* area(size_t seat) const { return base_ + header_bytes_ + seat * area_bytes_; }
  std::byte* queue(size_t seat, size_t peer_seat, Lane lane) const;

  size_t seats_;
  size_t queue_depth_;
  size_t queue_bytes_;
  size_t header_bytes_;
  size_t outboxes_offset_;
  std::array<size_t, 2> outbox_bytes_;
  size_t shuttle_bytes_;
  size_t area_bytes_;
  std::shared_ptr<SharedFile> shared_;
  std::byte* base_;
};

}  // namespace hccl4py::engine
