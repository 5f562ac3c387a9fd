// Sends and receives.
//
// A receive begins by telling its sender that it is ready, and the sender streams chunks only after
// that. So a send ends only once matched, and no unmatched send can fill the staging ring. A
// payload that fits in a cache line goes ahead of the match, which it then waits for.
//
// The transfers of a pair of ranks match in order, unless tags select (tag_matcher.h). Then several
// may be under way at once, and each chunk carries the number of the receive that it is for.
#pragma once

#include <atomic>
#include <vector>

#include "diagnostics/stall.h"
#include "executor/tag_matcher.h"

namespace hccl4py::engine {

// The order of one communicator's transfers, per peer and direction.
class TransferOrder {
 public:
  explicit TransferOrder(Rank size) : lines_(size_t{2} * size) {}

  static size_t line_of(const Transfer& transfer) {
    return size_t{2} * transfer.peer() + (transfer.is_send() ? 1 : 0);
  }
  void number(Transfer& transfer) {
    if (transfer.is_from_any()) return;
    transfer.signature.number =
        lines_[line_of(transfer)].queued.fetch_add(1, std::memory_order_relaxed) + 1;
  }

  // Comes before the first transfer.
  void select_by_tag() { matcher_ = std::make_unique<TagMatcher>(); }
  // Null unless tags select.
  TagMatcher* matcher() { return matcher_.get(); }

  // These two need the communicator's lock.
  bool has_turn(const Transfer& transfer) {
    return matcher_ || lines_[line_of(transfer)].finished + 1 == transfer.signature.number;
  }
  void finish(const Transfer& transfer) { ++lines_[line_of(transfer)].finished; }

 private:
  struct Line {
    std::atomic<uint32_t> queued{0};  // Any queuing thread; relaxed.
    uint32_t finished = 0;
  };

  std::vector<Line> lines_;
  std::unique_ptr<TagMatcher> matcher_;
};

// The transfers of one call. Those with the same peer and direction go in order; the rest progress
// independently of one another.
class Transfers {
 public:
  explicit Transfers(std::span<const Transfer> transfers);

  void number(TransferOrder& order) noexcept;
  const Signature& first() const { return items_.front().transfer.signature; }

  size_t bytes() const;

  Progress advance(Mesh& mesh, TransferOrder& order, size_t& budget_bytes);
  Rank awaited() const { return items_.size() == 1 ? items_.front().awaited : kNoRank; }
  Stall inspect(Mesh& mesh, TransferOrder& order) const;

 private:
  struct Item {
    Transfer transfer;
    size_t done_bytes = 0;
    bool is_started = false;   // A receive has said that it is ready; a send has posted a message.
    bool has_receive = false;  // Where tags select: a send has taken a ready receive.
    bool is_matched = false;   // The peer's signature has come, and agrees.
    Rank awaited = kNoRank;
    // In the first item of a run with one peer and direction: its length, and how much is over.
    size_t run_length = 0;
    size_t run_done = 0;
  };
  class Pass;

  std::vector<Item> items_;
};

}  // namespace hccl4py::engine
