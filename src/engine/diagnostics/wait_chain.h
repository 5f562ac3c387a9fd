// Who waits for whom, from one rank to the root cause, whatever the communicators and machines.
#pragma once

#include <span>

#include "algorithms/call.h"
#include "support/digest.h"

namespace hccl4py::engine {

// A rank as a process. `job_rank` is its number in one communicator's job; another communicator may
// number the same rank differently.
struct RankIdentity {
  Digest process;
  int32_t pid = 0;
  uint32_t job_rank = kNoRank;
  uint32_t is_thread = 0;  // Its process has other ranks too.
  uint32_t is_local = 0;   // On the same machine as the rank that waits for it.

  bool is(const RankIdentity& other) const {
    return process == other.process &&
           ((is_thread | other.is_thread) == 0 || job_rank == other.job_rank);
  }
};

// What one rank is doing. Sent between machines as it is, so any bytes must be safe to show.
struct Activity {
  enum State : uint32_t {
    kBlocked,  // In a call that is stalled, and that the program waits for.
    kQueued,   // Has a stalled call, which the program is not waiting for.
    kMoving,
    kIdle,
    kStopped,
    kShrinking,
    kUnknown,
  };

  RankIdentity who;
  State state = kUnknown;
  uint32_t milliseconds = 0;  // Since the call stalled, or else since it began.
  Header call{};              // The current call, or else the last.
  uint64_t communicator = 0;
  std::array<char, COMM_NAME_MAX_LENGTH> communicator_name{};
  Rank rank = kNoRank;  // In that communicator.
  uint32_t awaited_job_rank = kNoRank;

  std::string name_communicator() const;
};
static_assert(std::has_unique_object_representations_v<Activity>);

// Each activity waits for the next. The chain ends at a rank that waits for nobody, or at a rank
// that is in the chain already.
class WaitChain {
 public:
  static constexpr size_t kMostSent = 16;

  // Whether the chain can go on.
  bool add(const Activity& activity);
  std::span<const Activity> activities() const { return activities_; }

  // The ranks that are deadlocked, from the lowest; none if there is no such cycle.
  std::vector<Activity> cycle() const;
  // The chain's last rank, as its waiter numbers it.
  uint32_t last_awaited() const;
  // The cycle or the root cause, in whole sentences; "" if it has nothing to tell.
  std::string conclusion() const;

  // A long chain is cut to its first activities and its last.
  std::string encode() const;
  static std::vector<Activity> decode(std::string_view bytes);

 private:
  std::vector<Activity> activities_;
};

// Such as `has waited 2 s in collective #3, barrier() on "world"`.
std::string describe(const Activity& activity);

}  // namespace hccl4py::engine
