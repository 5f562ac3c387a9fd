// The transport between the ranks of one machine.
#pragma once

#include <sched.h>

#include <deque>
#include <memory>
#include <vector>

#include "runtime/doorbell.h"
#include "transport/shm/peer_memory.h"
#include "transport/shm/segment.h"
#include "transport/transport.h"

namespace hccl4py::engine {

class SharedMemoryTransport final : public Transport {
 public:
  // The ranks must meet once more before any of them sends.
  SharedMemoryTransport(std::shared_ptr<const Segment> segment, const Topology& topology,
                        const PeerAccess& access);
  ~SharedMemoryTransport() override;

  const std::shared_ptr<const Segment>& segment() const { return segment_; }
  const PeerAccess& access() const { return access_; }

  Link& link(Rank rank, LinkKind kind) override;
  void poll() override {
    if (record_.asks.load(std::memory_order_acquire) != asks_served_ || !fetching_.empty())
        [[unlikely]]
      exchange_copies();
  }
  void flush() override {
    if (!touched_.empty()) wake_touched();
  }
  void before_sleep(Sleep& sleep) override;
  void before_blocking(Rank awaited, WakeSource& source) override;
  // Wakes this rank's waiting threads, after a change that no peer made.
  void wake_waiters() { record_.sleepers.wake(Sleepers::kAnybody); }

  void publish_core() {
    const int core = sched_getcpu();
    if (record_.core.load(std::memory_order_relaxed) != core) [[unlikely]]
      record_.core.store(core, std::memory_order_relaxed);
  }
  int core_of(Rank peer) const {
    return segment_->record(topology_.local_rank_of(peer)).core.load(std::memory_order_relaxed);
  }
  void publish_finished_on_chip(uint32_t collective) {
    record_.finished_on_chip.store(collective, std::memory_order_relaxed);
  }
  uint32_t finished_on_chip(Rank peer) const {
    const Record& record = segment_->record(topology_.local_rank_of(peer));
    return record.finished_on_chip.load(std::memory_order_relaxed);
  }

  void announce(const Error& error) override;
  std::optional<Error> announcement() override {
    const uint32_t first = segment_header_.first_failed_plus_one.load(std::memory_order_acquire);
    return first == 0 ? std::nullopt : std::optional(read_failure(first - 1));
  }

  PeerState state_of(Rank peer) override;
  Status status(Rank peer) override;
  void publish(const Status& status) override {
    for (size_t i = 0; i < status.last_call.size(); ++i) {
      record_.last_call[i].store(status.last_call[i], std::memory_order_relaxed);
    }
    record_.waiting_for_plus_one.store(status.waiting_for + 1, std::memory_order_relaxed);
    if (status.waiting_for != kNoRank) [[unlikely]]
      record_.waiting_at.store(Clock::now(), std::memory_order_relaxed);
    record_.is_blocked.store(status.is_blocked, std::memory_order_relaxed);
    record_.collectives.store(status.collectives, std::memory_order_relaxed);
    record_.culprit_plus_one.store(status.culprit + 1, std::memory_order_relaxed);
  }

 private:
  class Queue;
  struct Peer;

  void exchange_copies();
  void touch(Peer& peer);
  void wake_touched();
  Error read_failure(size_t local_rank) const;
  void publish_heap();
  [[noreturn]] void fail_withdrawn(const Peer& peer);

  std::shared_ptr<const Segment> segment_;
  const Topology& topology_;
  size_t local_rank_;
  SegmentHeader& segment_header_;
  Record& record_;
  Doorbell doorbell_;
  const PeerAccess access_;
  std::vector<std::unique_ptr<Peer>> peers_;  // By local rank; null until first needed.
  std::vector<Peer*> touched_;                // The peers with news since the last flush.
  std::deque<Queue*> fetching_;  // Queues that wait for a copy. The first has the fetch buffer.
  uint32_t asks_served_ = 0;
};

}  // namespace hccl4py::engine
