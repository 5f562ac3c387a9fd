// Sends and receives.
//
// A receive begins by telling its sender that it is ready, and a send ends only once it has been
// matched with a ready receive. On one machine the sender streams chunks only after the match, so
// that no unmatched send can fill the staging ring. What needs no room in that ring goes ahead of
// the match: a cache line, the pair's ping-pong buffers, and the first part of any payload for
// another machine.
//
// A *run* is the sends to one peer, with no receive from that peer and no collective between them.
// Between machines, each wait for a match costs a round trip. So there, a small send need not wait
// if it is not the first of its run. The run's first send still shows a deadlock or a disagreement
// at once.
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
  // On a chip every send waits for its receive.
  explicit TransferOrder(Rank size, bool every_send_waits = false)
      : lines_(size_t{2} * size), has_runs_(!every_send_waits) {}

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

  // The rest need the communicator's lock.
  bool has_turn(const Transfer& transfer) {
    return matcher_ || lines_[line_of(transfer)].finished + 1 == transfer.signature.number;
  }
  void finish(const Transfer& transfer) {
    ++lines_[line_of(transfer)].finished;
    lines_[line_of(transfer) | 1].run = transfer.is_send() ? run_ : 0;
  }
  void end_runs() { ++run_; }
  bool continues_run(const Transfer& send) const {
    return has_runs_ && lines_[line_of(send)].run == run_;
  }

 private:
  struct Line {
    std::atomic<uint32_t> queued{0};  // Any queuing thread; relaxed.
    uint32_t finished = 0;
    uint64_t run = 0;  // Of a line of sends: run_ while it is in a run.
  };

  std::vector<Line> lines_;
  const bool has_runs_;
  uint64_t run_ = 1;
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
    bool is_started = false;  // A receive has said that it is ready; a send has posted a message.
    // Where tags select: a send has taken a ready receive, or a receive has taken an offer.
    bool has_partner = false;
    bool is_matched = false;  // The peer's signature has come, and agrees.
    Rank awaited = kNoRank;
    // In the first item for each peer and direction: how many such items follow, and are over.
    size_t line_length = 0;
    size_t line_done = 0;
  };
  class Pass;

  std::vector<Item> items_;
};

}  // namespace hccl4py::engine
