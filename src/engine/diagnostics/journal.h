// What a process says of itself: its communicators, its recent calls, and whom it waits for.
//
// The journal is a memory file, which the user's other processes copy through /proc. So a reader
// needs nothing of this process, which may be stopped. A copy may be torn, and is for explanations
// only.
#pragma once

#include <time.h>

#include <atomic>
#include <bitset>
#include <memory>

#include "diagnostics/wait_chain.h"
#include "support/clock.h"
#include "transport/topology.h"

namespace hccl4py::engine {

inline constexpr const char* kJournalName = "hccl4py-journal";

using RankSet = std::bitset<kMaxRanks>;

// A few milliseconds behind Clock, and far cheaper to read.
inline Instant coarse_now() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return Instant(std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec));
}

// Written by any thread that begins a call; relaxed. Two at once may lose an entry.
struct alignas(64) CallRing {
  static constexpr size_t kEntries = 32;
  struct Entry {
    std::array<std::atomic<uint64_t>, 3> call;
    std::atomic<uint64_t> communicator;  // Its slot's serial number.
    std::atomic<Instant> began;
  };

  std::atomic<uint64_t> added;
  std::array<Entry, kEntries> entries;
};

// One communicator. Written under its lock.
struct alignas(4096) JournalSlot {
  uint64_t serial;  // From 1. Kept after closing, since the rings' entries refer to it.
  uint32_t is_open;
  uint32_t has_failed;
  uint32_t is_shrinking;
  uint32_t open_calls;
  RankSet members;  // The sets are of the job's ranks.
  RankSet elsewhere;
  std::array<char, 96> transport;  // Between machines, in words; padded with zeros.
  Activity activity;               // Its state and call count only while there is a wait.

  Instant wait_seen_at;  // Renewed by the watchdog; zero if there is no wait.
  RankSet missing;
  RankIdentity awaited;
  // If the awaited rank is on another machine: the length of the chain that it has sent, and that
  // chain.
  uint32_t told;
  std::array<Activity, WaitChain::kMostSent> onward;
};
static_assert(sizeof(JournalSlot) == 4096);

// The start of the journal. The slots follow.
struct alignas(JournalSlot) JournalHead {
  uint64_t protocol;
  Digest process;
  // One for each device, so that ranks which are threads share no cache line.
  std::array<CallRing, 16> rings;
};

// A communicator's slot in the journal. The journal lasts as long as any communicator has a slot.
class JournalEntry {
 public:
  JournalEntry(const std::string& name, const Digest& identity, const Topology& topology);
  JournalEntry(const JournalEntry&) = delete;
  JournalEntry& operator=(const JournalEntry&) = delete;
  ~JournalEntry();

  // All need the communicator's lock.
  JournalSlot& slot() { return *slot_; }
  void note_begun(const Header& call) {
    const uint64_t added = ring_->added.load(std::memory_order_relaxed);
    CallRing::Entry& entry = ring_->entries[added % CallRing::kEntries];
    for (size_t i = 0; i < call.size(); ++i)
      entry.call[i].store(call[i], std::memory_order_relaxed);
    entry.communicator.store(slot_->serial, std::memory_order_relaxed);
    entry.began.store(coarse_now(), std::memory_order_relaxed);
    ring_->added.store(added + 1, std::memory_order_relaxed);
    ++slot_->open_calls;
  }
  void note_ended() { --slot_->open_calls; }

 private:
  struct File;

  std::shared_ptr<File> file_;
  JournalSlot* slot_ = nullptr;
  CallRing* ring_ = nullptr;
};

RankIdentity identify(const Topology& topology, Rank rank);
RankSet job_rank_set(const Topology& topology, std::span<const Rank> ranks);

}  // namespace hccl4py::engine
