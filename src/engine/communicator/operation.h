// A call on a communicator, as a task on a stream.
#pragma once

#include "communicator/communicator.h"
#include "rehearsal/launches.h"
#include "runtime/task.h"

namespace hccl4py::engine {

// What all calls share: the communicator's lock, its sticky failure, and the watch on a stall.
class Operation : public Task {
 public:
  explicit Operation(Ref<Communicator> communicator) : communicator_(std::move(communicator)) {}

  void on_queued(uint64_t position) noexcept final;
  Progress advance(size_t& budget_bytes) final;
  void watchdog(Instant now, bool is_awaited) final;
  void before_sleep(Sleep& sleep) final;
  void cancel(const Error& reason) final;
  void before_blocking(WakeSource& source) noexcept final;
  bool waits_for_core(int core) final;

  bool belongs_to(const Communicator& communicator) const {
    return &*communicator_ == &communicator;
  }
  // The caller's own limit has passed. Needs the communicator's lock.
  [[noreturn]] void expire(Mesh& mesh, const std::string& setting);
  // Called in rehearsal, before the operation is queued.
  void rehearse(std::span<const Use> uses);
  // Called in a twin, before the operation is queued.
  void set_original(std::shared_ptr<Original> original) { original_ = std::move(original); }

 protected:
  // Gives the call its place among the communicator's calls.
  virtual void number() noexcept = 0;
  virtual const Signature& signature() const = 0;
  virtual size_t bytes() const = 0;
  virtual Progress run(Mesh& mesh, size_t& budget_bytes) = 0;
  virtual Stall inspect(Mesh& mesh) = 0;
  // The one peer that holds up a stalled call; kNoRank if there are several, or none.
  virtual Rank awaited() const = 0;
  virtual bool is_on_tree() const { return false; }

  const Ref<Communicator> communicator_;

 private:
  // Runs `action` under the lock, once the communicator is connected.
  template <class Action>
  Progress guarded(const Action& action);
  void begin(Mesh& mesh);
  // Returns whether chain_ has had its regular renewal.
  bool watch(Mesh& mesh, Instant now);
  const WaitChain& renew_chain(Mesh& mesh, const Stall& stall, Duration waited);
  [[noreturn]] void time_out(Mesh& mesh, const Stall& stall, Duration waited,
                             const std::string& setting);
  void note_cycle(const WaitChain& chain);
  void confirm_departure(Mesh& mesh);
  int claim_to_report() const {
    return !is_awaited_ ? 0 : signature().kind == Operator::kRecv ? 1 : 2;
  }
  void report(Mesh& mesh, const Stall& stall, Duration waited);
  void publish_progress(Mesh& mesh) const;
  void stop_reporting(Mesh* mesh);

  std::shared_ptr<rehearsal::QueuedCall> rehearsed_;
  std::shared_ptr<Original> original_;
  uint64_t position_ = 0;  // On its stream.
  std::unique_ptr<TracedCall> traced_;
  Rank last_awaited_ = kNoRank;
  bool has_begun_ = false;
  bool is_awaited_ = false;
  bool is_watched_ = false;     // It has been stalled from one visit of the watchdog to the next.
  bool has_moved_ = true;       // Since the watchdog's last visit.
  uint64_t moves_seen_ = 0;     // The communicator's, at the watchdog's last visit.
  std::vector<Rank> departed_;  // Needed peers that the watchdog's last visit found gone.
  Instant stalled_since_;
  WaitChain chain_;
  Instant next_chain_at_;
  Instant in_cycle_since_;  // Zero if this rank is in no cycle of waits.
  bool has_warned_of_cycle_ = false;
  std::optional<StallWarning> warning_;
};

class CollectiveOperation final : public Operation {
 public:
  CollectiveOperation(Ref<Communicator> communicator, Collective&& call)
      : Operation(std::move(communicator)), call_(std::move(call)) {}

 private:
  void number() noexcept override;
  const Signature& signature() const override { return call_.signature; }
  size_t bytes() const override { return std::max(call_.send_bytes, call_.recv_bytes); }
  Stall inspect(Mesh& mesh) override;
  Progress run(Mesh& mesh, size_t& budget_bytes) override;
  Rank awaited() const override { return schedule_ != nullptr ? schedule_->awaited() : kNoRank; }
  bool is_on_tree() const override { return schedule_ != nullptr && schedule_->is_opening(); }
  Communicator::Sequence& sequence() const {
    return communicator_->sequences_[call_.signature.sequence()];
  }

  Collective call_;
  Schedule* schedule_ = nullptr;  // Once the call has the turn, and while the mesh lasts.
};

class TransferOperation final : public Operation {
 public:
  TransferOperation(Ref<Communicator> communicator, std::span<const Transfer> transfers);

 private:
  void number() noexcept override;
  const Signature& signature() const override { return transfers_.first(); }
  size_t bytes() const override { return transfers_.bytes(); }
  Stall inspect(Mesh& mesh) override;
  Progress run(Mesh& mesh, size_t& budget_bytes) override;
  Rank awaited() const override { return transfers_.awaited(); }

  Transfers transfers_;
};

}  // namespace hccl4py::engine
