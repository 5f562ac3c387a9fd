// One rank's communicator: its connections, the order of its calls, and its first failure.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "communicator/config.h"
#include "communicator/connector.h"
#include "communicator/twin.h"
#include "diagnostics/journal.h"
#include "diagnostics/trace.h"
#include "executor/schedule.h"
#include "executor/transfers.h"
#include "rendezvous/split.h"
#include "support/handle_table.h"
#include "support/spin_lock.h"

namespace hccl4py::engine {

class Operation;
class Stream;
class Survivors;

enum class Origin : uint8_t { kRootInfo, kRankTable, kParent };

// What a communicator is made as. It never changes.
struct Identity {
  Rank rank;
  Rank size;
  int32_t device;
  Origin origin;
  Config config;
  bool is_twin = false;
};

// Where a communicator that came of shrinking stands.
struct Ancestry {
  std::shared_ptr<Survivors> survivors;
  uint64_t round = 0;
  std::vector<Rank> ranks{};  // Its members, as the survivors number them.
};

class Communicator {
 public:
  static constexpr HandleKind kHandleKind = HandleKind::kCommunicator;
  static constexpr const char* kNoun = "communicator";

  Communicator(Identity identity, Connection connection, Ancestry ancestry = {});
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  const Identity& identity() const { return identity_; }
  Rank rank() const { return identity_.rank; }
  Rank size() const { return identity_.size; }
  // No other live communicator or stream of the process has this number.
  uint64_t number() const { return reinterpret_cast<uintptr_t>(this); }
  const Topology& layout() const { return layout_; }
  uint32_t job_rank() const { return layout_.job_rank(rank()); }
  // Such as `communicator "row" (ranks 2, 3)`.
  std::string describe() const;

  // Null unless it is a twin.
  Twin* twin() const { return twin_.get(); }

  // As in Hccl4pyCommSelectByTag.
  void select_by_tag() { transfer_order_.select_by_tag(); }
  bool selects_by_tag() { return transfer_order_.matcher() != nullptr; }

  // Returns at once; the sub-communicator connects in the background.
  std::unique_ptr<Communicator> make_sub(Identity identity, std::span<const Rank> ranks,
                                         uint64_t id);

  // None if it is closed, or its ranks have yet to meet.
  std::optional<Inheritance> inheritance();

  // As in Hccl4pyCommMatchLayout.
  bool match_layout(uint32_t layout);

  // A failure surfaces at a synchronise. New calls are refused only once the failure has been
  // reported.
  void check_usable() {
    if (has_failed()) [[unlikely]]
      throw_if_reported();
  }
  bool has_failed() const { return has_failed_.load(std::memory_order_acquire); }
  // Includes what peers have announced.
  std::optional<Error> failure();

  bool is_deadlocked() const {
    return Clock::now() < deadlocked_until_.load(std::memory_order_relaxed);
  }
  // Fails with TIMEOUT, at a limit that the caller keeps, in a wait for `stream`.
  void expire(Stream& stream, const std::string& setting);
  // Fails with UNAVAIL, and drops its calls on `stream`. Other work there goes on.
  void abort(Stream& stream);
  // Fails the communicator, unless it has failed already.
  void give_up(const Error& reason);
  // For shrinking the communicator.
  Ancestry ancestry();
  std::vector<Rank> departed();
  // As in find_culprits, if this rank has timed out.
  std::vector<Rank> culprits();
  // Local and quick. Queued work fails, and touches no buffer afterwards.
  void close();

 private:
  friend class Operation;
  friend class CollectiveOperation;
  friend class TransferOperation;
  friend class Twin;

  // Collectives that run one after another.
  struct Sequence {
    std::atomic<uint32_t> queued{0};     // Any queuing thread; relaxed.
    uint32_t finished = 0;               // Guarded by lock_, like the next.
    std::unique_ptr<Schedule> schedule;  // From the first call.
  };

  void throw_if_reported();
  // Sends the chain to the ranks on other machines that have asked the chain's first rank what it
  // waits for, in any communicator.
  static void pass_on(const WaitChain& chain);
  // The rest need lock_.
  // Throws the failure, if there is one. False until the mesh is there.
  bool is_ready() {
    if (has_failed_.load(std::memory_order_relaxed)) [[unlikely]]
      throw_failure();
    return mesh_ || take_connection();
  }
  [[noreturn]] void throw_failure() const;
  bool take_connection();
  [[noreturn]] void fail_expired(Task* stalled, const std::string& setting);
  // Makes the first failure stick, tells the peers, and returns it.
  const Error& record_failure(const Error& error);

  const Identity identity_;
  const Topology layout_;
  const CrowdingEntry crowding_{layout_.crowding()};
  // Its absence tells a sub-communicator's peers that this process has gone.
  const Doorbell doorbell_;
  const TraceContext trace_;
  const std::unique_ptr<Twin> twin_ = identity_.is_twin ? std::make_unique<Twin>(*this) : nullptr;

  std::array<Sequence, 2> sequences_;  // By Signature::sequence.
  TransferOrder transfer_order_;
  std::atomic<bool> has_launched_{false};    // In rehearsal. Any queuing thread; relaxed.
  std::atomic<bool> has_failed_{false};      // Written under lock_.
  std::atomic<Instant> deadlocked_until_{};  // The watchdog renews it; relaxed.

  SpinLock lock_;  // Held while an operation runs; guards all that follows.
  JournalEntry journal_;
  std::optional<Error> failure_;
  std::vector<Rank> culprits_;
  Ancestry ancestry_;
  std::optional<Membership> membership_;  // Until closed.
  std::unique_ptr<Mesh> mesh_;
  uint32_t collectives_begun_ = 0;  // The program's, and not the callbacks'.
  uint64_t moves_ = 0;
  Operation* reporter_ = nullptr;  // The stalled call that this rank's status tells of.
  std::map<Digest, uint64_t> subs_made_;

  std::unique_ptr<Connector> connector_;  // In a sub-communicator, until it has its mesh.
  std::shared_ptr<AbandonedConnectors> abandoned_ = std::make_shared<AbandonedConnectors>();
};

}  // namespace hccl4py::engine
