#include "communicator/operation.h"

#include <algorithm>

#include "diagnostics/explain.h"
#include "diagnostics/journal_copy.h"
#include "rehearsal/rules.h"
#include "runtime/device_failures.h"

namespace hccl4py::engine {

// Following the waits reads other processes' journals, which many ranks on a core must do seldom.
static Duration chain_interval() { return 250ms + process_crowding().ranks_per_core * 10ms; }

template <class Action>
Progress Operation::guarded(const Action& action) {
  Communicator& communicator = *communicator_;
  const std::lock_guard lock(communicator.lock_);
  try {
    return communicator.is_ready() ? action(*communicator.mesh_) : Progress::kStalled;
  } catch (const std::exception&) {
    stop_reporting(nullptr);
    if (original_) communicator.twin_->note_over(position_, signature(), original_, false);
    // A call that the program has given up on is dropped, and does not fail.
    if (!communicator.failure_)
      rehearsal::note_failed_task(communicator.identity().device, current_error());
    throw Error(communicator.record_failure(current_error()));
  }
}

void Operation::rehearse(std::span<const Use> uses) {
  rehearsed_ = rehearsal::QueuedCall::make(
      communicator_->identity().device, communicator_->number(),
      !communicator_->has_launched_.exchange(true, std::memory_order_relaxed), uses);
}

// A rank has one status for its peers to read. Of several stalled calls, a call that the program
// waits for says the most. An awaited receive comes second, since it may stay open for the whole
// job.
void Operation::report(Mesh& mesh, const Stall& stall, Duration waited) {
  Operation*& reporter = communicator_->reporter_;
  if (stall.awaited == kNoRank) return;
  if (reporter == nullptr || claim_to_report() > reporter->claim_to_report()) reporter = this;
  if (traced_ && stall.is_blocked)
    traced_->note_awaited(mesh.topology().job_rank(stall.first_missing()));
  if (reporter != this) return;
  mesh.publish({stall.call.header(), stall.awaited, stall.is_blocked,
                communicator_->collectives_begun_, culprit_of(mesh, stall)});
  note_wait(mesh, stall, waited, communicator_->journal_.slot());
}

void Operation::publish_progress(Mesh& mesh) const {
  mesh.publish(
      {.last_call = signature().header(), .collectives = communicator_->collectives_begun_});
}

// With no mesh, the last status stays for the peers to explain the failure by.
void Operation::stop_reporting(Mesh* mesh) {
  if (communicator_->reporter_ != this) return;
  communicator_->reporter_ = nullptr;
  if (mesh == nullptr) return;
  publish_progress(*mesh);
  communicator_->journal_.slot().wait_seen_at = {};
}

void Operation::begin(Mesh& mesh) {
  Communicator& communicator = *communicator_;
  communicator.journal_.note_begun(signature().header());
  if (communicator.trace_.file != nullptr) [[unlikely]]
    traced_ =
        std::make_unique<TracedCall>(communicator.trace_, mesh.topology(), signature(), bytes());
  mesh.throw_announcement();
  if (!is_point_to_point(signature().kind) && signature().origin == 0)
    ++communicator.collectives_begun_;
  publish_progress(mesh);
  mesh.publish_core();
}

// A twin's call may yet be withdrawn, so it is numbered when it begins. The order holds, because a
// twin has one stream.
void Operation::on_queued(uint64_t position) noexcept {
  position_ = position;
  if (!original_) number();
}

Progress Operation::advance(size_t& budget_bytes) {
  if (original_ && !has_begun_) [[unlikely]] {
    const Original::State state = original_->state();
    if (state == Original::State::kLaunching) return Progress::kStalled;
    if (state == Original::State::kRefused) return Progress::kDone;
    number();
  }
  return guarded([&](Mesh& mesh) {
    if (rehearsed_ && rehearsed_->is_held_up()) [[unlikely]]
      return Progress::kStalled;
    if (!std::exchange(has_begun_, true)) {
      begin(mesh);
    } else {
      mesh.poll();
    }
    if (traced_) [[unlikely]]
      traced_->begin_pass();
    const Progress progress = run(mesh, budget_bytes);
    mesh.flush();
    if (traced_) [[unlikely]]
      traced_->end_pass(progress != Progress::kStalled, progress == Progress::kDone);
    if (progress == Progress::kStalled) {
      // A waiter blocks for one peer's message, and this pass may have got past that peer.
      if (std::exchange(last_awaited_, awaited()) != awaited()) mesh.wake_waiters();
      // A call that has all it needs may finish; a call that has to wait shares the first failure.
      // In a tree, the failure may be of a later call, while this call's result is still on its way
      // down.
      if (is_watched_ || !is_on_tree()) mesh.throw_announcement();
      if (!departed_.empty()) [[unlikely]]
        confirm_departure(mesh);
      return progress;
    }
    has_moved_ = true;
    ++communicator_->moves_;
    if (progress == Progress::kDone) {
      communicator_->journal_.note_ended();
      if (original_) [[unlikely]]
        communicator_->twin_->note_over(position_, signature(), original_, true);
    }
    stop_reporting(&mesh);
    // Another thread may be waiting for this call, or for its turn after it.
    mesh.wake_waiters();
    return progress;
  });
}

void Operation::watchdog(Instant now, bool is_awaited) {
  bool has_chain = false;
  guarded([&](Mesh& mesh) {
    is_awaited_ = is_awaited || (original_ && original_->state() == Original::State::kBlocked);
    has_chain = watch(mesh, now);
    return Progress::kStalled;
  });
  if (!has_chain) return;
  note_cycle(chain_);
  Communicator::pass_on(chain_);
}

// A rank that has just timed out and exited explains less than what it was doing until then.
const WaitChain& Operation::renew_chain(Mesh& mesh, const Stall& stall, Duration waited) {
  if (stall.awaited == kNoRank) return chain_;
  JournalSlot wait = communicator_->journal_.slot();  // The slot may tell of another call.
  note_wait(mesh, stall, waited, wait);
  WaitChain chain = follow_waits(wait);
  const Activity& last = chain.activities().back();
  if (last.state != Activity::kUnknown || last.who.is_local == 0 || chain_.activities().empty())
    chain_ = std::move(chain);
  return chain_;
}

// The journals are read one after another, so a cycle counts only once it has lasted a second. The
// cycle's lowest rank warns. Another thread could yet break the cycle, so the call goes on waiting.
void Operation::note_cycle(const WaitChain& chain) {
  const std::vector<Activity> cycle = chain.cycle();
  const auto is_self = [&](const Activity& each) {
    return each.who.is(chain.activities().front().who);
  };
  const Instant now = Clock::now();
  if (std::ranges::none_of(cycle, is_self)) {
    in_cycle_since_ = {};
    return;
  }
  if (in_cycle_since_ == Instant()) in_cycle_since_ = now;
  if (now - in_cycle_since_ < 1s) return;
  communicator_->deadlocked_until_.store(now + chain_interval(), std::memory_order_relaxed);
  if (is_self(cycle.front()) && communicator_->identity().config.warning.is_on() &&
      !std::exchange(has_warned_of_cycle_, true)) {
    warn(concat("rank ", communicator_->job_rank(), " of ", communicator_->describe(),
                " is stuck, unless another thread helps. ", chain.conclusion()));
  }
}

void Operation::expire(Mesh& mesh, const std::string& setting) {
  Stall stall = inspect(mesh);
  stall.is_blocked = is_awaited_ = true;
  communicator_->reporter_ = this;
  const Duration waited = has_moved_ ? Duration::zero() : Clock::now() - stalled_since_;
  report(mesh, stall, waited);
  communicator_->reporter_ = nullptr;
  time_out(mesh, stall, waited, setting);
}

void Operation::time_out(Mesh& mesh, const Stall& stall, Duration waited,
                         const std::string& setting) {
  const WaitChain& chain = renew_chain(mesh, stall, waited);
  communicator_->culprits_ = find_culprits(mesh.topology(), stall, chain);
  fail_timed_out(mesh, stall, chain, setting);
}

bool Operation::watch(Mesh& mesh, Instant now) {
  if (!has_begun_) return false;
  is_watched_ = !has_moved_;
  const Config& config = communicator_->identity().config;
  Stall stall = inspect(mesh);
  stall.is_blocked = is_awaited_;
  // A peer may have finished its part just before it left. So its leaving counts only if the call
  // is still stalled in a pass that began afterwards.
  departed_.clear();
  for (const Rank peer : stall.needed) {
    // A twin's broken connection says nothing of the chip's.
    if (original_ ? mesh.has_ended(peer) : mesh.state_of(peer) != PeerState::kPresent)
      departed_.push_back(peer);
  }
  // While an earlier call on another stream has the turn, that call's progress counts.
  const bool turn_came_nearer = stall.awaited == kNoRank && moves_seen_ != communicator_->moves_;
  moves_seen_ = communicator_->moves_;
  if (std::exchange(has_moved_, false) || turn_came_nearer) {
    stalled_since_ = now;
    next_chain_at_ = now + chain_interval();
    chain_ = {};
    warning_ = config.warning;
  }
  const Duration waited = now - stalled_since_;
  report(mesh, stall, waited);

  if (config.exec_limit.duration && waited >= *config.exec_limit.duration &&
      !rehearsal::never_times_out(signature().kind))
    time_out(mesh, stall, waited, config.exec_limit.setting);
  if (warning_ && warning_->is_due(waited) && is_first_waiter(mesh)) {
    warn(concat("rank ", communicator_->job_rank(), " of ", communicator_->describe(),
                " has waited ", whole_seconds(waited), " s ",
                explain(mesh, stall, renew_chain(mesh, stall, waited)).text));
  }
  if (!is_awaited_ || communicator_->reporter_ != this || now < next_chain_at_) return false;
  next_chain_at_ = now + chain_interval();
  return !renew_chain(mesh, stall, waited).activities().empty();
}

void Operation::confirm_departure(Mesh& mesh) {
  const Stall stall = inspect(mesh);
  for (const Rank peer : std::exchange(departed_, {})) {
    if (std::ranges::count(stall.needed, peer) != 0) fail_departed(mesh, peer, stall.call);
  }
}

void Operation::before_sleep(Sleep& sleep) {
  guarded([&](Mesh& mesh) {
    mesh.before_sleep(sleep);
    return Progress::kStalled;
  });
}

void Operation::before_blocking(WakeSource& source) noexcept {
  const std::lock_guard lock(communicator_->lock_);
  if (!communicator_->mesh_) return;
  last_awaited_ = awaited();
  communicator_->mesh_->before_blocking(last_awaited_, source);
}

bool Operation::waits_for_core(int core) {
  const std::lock_guard lock(communicator_->lock_);
  Mesh* const mesh = communicator_->mesh_.get();
  if (mesh == nullptr) return false;
  mesh->publish_core();  // This thread may have moved during a long call.
  // A batch waits for no one rank.
  const Topology& topology = mesh->topology();
  return std::ranges::any_of(awaited() != kNoRank ? topology.only(awaited()) : topology.others(),
                             [&](Rank peer) { return mesh->last_ran_on(peer, core); });
}

// The call has its number, so dropping the call puts the ranks out of step for good.
void Operation::cancel(const Error& reason) {
  const std::lock_guard lock(communicator_->lock_);
  stop_reporting(nullptr);
  const Error error(HCCL_E_UNAVAIL,
                    concat(signature().describe(), " was cancelled: ", reason.what()));
  error.mark_reported();
  if (rehearsed_ && communicator_->membership_) rehearsed_->note_abort();
  communicator_->record_failure(error);
}

void CollectiveOperation::number() noexcept {
  call_.signature.number = sequence().queued.fetch_add(1, std::memory_order_relaxed) + 1;
}

Progress CollectiveOperation::run(Mesh& mesh, size_t& budget_bytes) {
  auto& [queued, finished, schedule] = sequence();
  if (schedule_ == nullptr) {
    if (finished + 1 != call_.signature.number) return Progress::kStalled;
    if (!schedule) [[unlikely]] {
      const LinkKind kind =
          call_.signature.origin != 0 ? LinkKind::kCallbackCollective : LinkKind::kCollective;
      schedule = std::make_unique<Schedule>(mesh.topology(), mesh.links(kind), mesh.sender(kind));
    }
    schedule_ = schedule.get();
    schedule_->start(call_);
    communicator_->transfer_order_.end_runs();
  }
  const Progress progress = schedule_->advance(budget_bytes);
  if (progress == Progress::kDone) ++finished;
  return progress;
}

Stall CollectiveOperation::inspect(Mesh& mesh) {
  if (schedule_ == nullptr) return {call_.signature, kNoRank, {}, {}};
  // A rank's status counts only the program's collectives.
  return schedule_->inspect([&](Rank peer) {
    return call_.signature.origin == 0 &&
           static_cast<int32_t>(mesh.status(peer).collectives - call_.signature.number) < 0;
  });
}

// A receive claims its send when it is queued, so that no later receive from any source takes that
// send.
TransferOperation::TransferOperation(Ref<Communicator> communicator,
                                     std::span<const Transfer> transfers)
    : Operation(std::move(communicator)), transfers_(transfers) {
  TagMatcher* const matcher = communicator_->transfer_order_.matcher();
  if (matcher == nullptr) return;
  const std::lock_guard lock(communicator_->lock_);
  for (const Transfer& transfer : transfers) {
    if (!transfer.is_send() && !transfer.is_from_any())
      matcher->claim(transfer.peer(), transfer.signature.tag);
  }
}

void TransferOperation::number() noexcept { transfers_.number(communicator_->transfer_order_); }

Progress TransferOperation::run(Mesh& mesh, size_t& budget_bytes) {
  return transfers_.advance(mesh, communicator_->transfer_order_, budget_bytes);
}

Stall TransferOperation::inspect(Mesh& mesh) {
  return transfers_.inspect(mesh, communicator_->transfer_order_);
}

}  // namespace hccl4py::engine
