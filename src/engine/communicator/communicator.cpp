#include "communicator/communicator.h"

#include <thread>

#include "chip/chip.h"
#include "communicator/operation.h"
#include "diagnostics/explain.h"
#include "recovery/survivors.h"
#include "runtime/progress_thread.h"
#include "runtime/stream.h"

namespace hccl4py::engine {

// Jobs that use the same rank table one after another have the same endpoint.
static Digest identity_of(const Membership& membership) {
  return Digest(membership.endpoint.job).add(membership.roster->front().process);
}

Communicator::Communicator(Identity identity, Connection connection, Ancestry ancestry)
    : identity_(std::move(identity)),
      layout_(connection.membership.roster, identity_.rank),
      trace_(identity_.config.name, identity_of(connection.membership), layout_),
      transfer_order_(identity_.size, /*every_send_waits=*/rehearsing() || identity_.is_twin),
      journal_(identity_.config.name, identity_of(connection.membership), layout_),
      ancestry_(std::move(ancestry)),
      membership_(std::move(connection.membership)),
      mesh_(std::move(connection.mesh)) {
  if (!membership_->network) return;
  const std::lock_guard lock(membership_->network->mutex());
  auto& transport = journal_.slot().transport;
  membership_->network->describe().copy(transport.data(), transport.size());
}

Communicator::~Communicator() { close(); }

std::string Communicator::describe() const {
  return concat("communicator ", in_quotes(identity_.config.name), " (",
                name_ranks(layout_.job_ranks(layout_.everyone())), ")");
}

std::unique_ptr<Communicator> Communicator::make_sub(Identity identity, std::span<const Rank> ranks,
                                                     uint64_t id) {
  Digest purpose = Digest().add(id);
  for (const Rank rank : ranks) purpose.add(rank);
  const Member self =
      Member::describe_self(identity.device, identity.config.buffer_ceiling_bytes, job_rank());
  std::unique_lock lock(lock_);
  if (!membership_) throw_failure();
  // The same sub-communicator may be made again after it has been destroyed.
  const uint64_t repeat = subs_made_[purpose]++;
  const Membership membership = membership_->subset(ranks, purpose.add(repeat));
  const std::shared_ptr<AbandonedConnectors> abandoned = abandoned_;
  lock.unlock();

  auto sub = std::make_unique<Communicator>(std::move(identity), Connection{nullptr, membership});
  sub->abandoned_ = abandoned;
  sub->connector_ = std::make_unique<Connector>(membership, sub->rank(), self);
  return sub;
}

std::optional<Inheritance> Communicator::inheritance() {
  const std::lock_guard lock(lock_);
  if (!mesh_ || !membership_) return std::nullopt;
  return Inheritance{*membership_, mesh_->topology(), mesh_->access()};
}

bool Communicator::match_layout(uint32_t layout) {
  // The wait sees no signal or time-out, so it is short.
  constexpr Duration kLongestWait = 100ms;
  std::unique_lock lock(lock_);
  const uint32_t call = sequences_[0].finished + 1;
  if (!mesh_ || failure_ || layout_.machine_count() > 1 ||
      sequences_[0].queued.load(std::memory_order_relaxed) + 1 != call)
    return false;
  const std::shared_ptr<const Segment> segment = mesh_->segment();
  lock.unlock();
  const auto has_begun = [&](Rank rank) {
    return segment->record(rank).collectives.load(std::memory_order_relaxed) == call;
  };
  LayoutVote& vote = segment->header().layout_vote;
  vote.cast(call, layout, size());
  for (const Instant start = Clock::now();;) {
    const Duration waited = Clock::now() - start;
    const LayoutVote::Verdict verdict = vote.count(
        size(), waited > kLongestWait || std::ranges::any_of(layout_.others(), has_begun));
    if (verdict != LayoutVote::Verdict::kOpen) return verdict == LayoutVote::Verdict::kAlike;
    waited < 500us ? std::this_thread::yield() : std::this_thread::sleep_for(waited / 16);
  }
}

bool Communicator::take_connection() {
  mesh_ = connector_->take(identity_.config.exec_limit);
  if (!mesh_) return false;
  connector_.reset();
  return true;
}

void Communicator::throw_failure() const {
  throw failure_.value_or(Error(HCCL_E_INTERNAL, "no failure"));
}

void Communicator::throw_if_reported() {
  const std::lock_guard lock(lock_);
  if (failure_ && failure_->reported()) throw_failure();
}

const Error& Communicator::record_failure(const Error& error) {
  if (failure_) return *failure_;
  const Error& first = failure_.emplace(error);
  has_failed_.store(true, std::memory_order_release);
  journal_.slot().has_failed = 1;
  // A twin's own fault must not look to its peers like this rank's.
  const bool is_twins_own = twin_ && !Twin::is_verdict(error);
  if (is_twins_own) journal_.slot().is_open = 0;
  const Error told = is_twins_own ? error : as_seen_by_peers(error, rank(), job_rank());
  if (connector_) connector_->give_up(told);
  if (!mesh_) return first;
  mesh_->announce(told);
  mesh_->wake_waiters();
  return first;
}

std::optional<Error> Communicator::failure() {
  const std::lock_guard lock(lock_);
  try {
    if (mesh_ && !failure_) {
      mesh_->poll();
      mesh_->throw_announcement();
    }
  } catch (const Error& announced) {
    record_failure(announced);
  }
  return failure_;
}

void Communicator::fail_expired(Task* stalled, const std::string& setting) {
  if (!mesh_)
    fail(HCCL_E_TIMEOUT, "rank ", job_rank(), " timed out (", setting,
         ") before the other ranks had made the sub-communicator");
  mesh_->throw_announcement();
  auto* const operation = dynamic_cast<Operation*>(stalled);
  if (operation == nullptr || !operation->belongs_to(*this))
    fail(HCCL_E_TIMEOUT, "rank ", job_rank(), " timed out (", setting,
         ") behind other work on its stream");
  operation->expire(*mesh_, setting);
}

void Communicator::expire(Stream& stream, const std::string& setting) {
  stream.visit_head([&](Task* stalled) {
    const std::lock_guard lock(lock_);
    try {
      if (!failure_) fail_expired(stalled, setting);
    } catch (const Error& error) {
      record_failure(error).mark_reported();
    }
  });
  ProgressThread::instance().wake();
}

void Communicator::abort(Stream& stream) {
  stream.abort([this](const Task& task) {
    const auto* const operation = dynamic_cast<const Operation*>(&task);
    return operation != nullptr && operation->belongs_to(*this);
  });
  give_up({HCCL_E_UNAVAIL, "the communicator was aborted"});
}

void Communicator::give_up(const Error& reason) {
  const std::lock_guard lock(lock_);
  record_failure(reason).mark_reported();
}

Ancestry Communicator::ancestry() {
  const std::lock_guard lock(lock_);
  if (!mesh_ && !failure_) take_connection();
  if (!mesh_ || !membership_)
    fail(HCCL_E_UNAVAIL, describe(), " cannot be shrunk, since its ranks have not met");
  journal_.slot().is_shrinking = 1;
  if (!ancestry_.survivors) {
    ancestry_ = {std::make_shared<Survivors>(*membership_, rank(), mesh_->segment()),
                 0,
                 {layout_.everyone().begin(), layout_.everyone().end()}};
  }
  return ancestry_;
}

std::vector<Rank> Communicator::departed() {
  const std::lock_guard lock(lock_);
  if (!mesh_) throw_failure();
  std::vector<Rank> gone(layout_.others().begin(), layout_.others().end());
  std::erase_if(gone, [&](Rank rank) { return mesh_->state_of(rank) == PeerState::kPresent; });
  return gone;
}

std::vector<Rank> Communicator::culprits() {
  const std::lock_guard lock(lock_);
  return culprits_;
}

void Communicator::pass_on(const WaitChain& chain) {
  const std::string bytes = chain.encode();
  HandleTable<Communicator>::instance().for_each([&](const Ref<Communicator>& each) {
    if (each->layout_.machine_count() == 1) return;
    const std::lock_guard lock(each->lock_);
    if (each->mesh_ && each->journal_.slot().activity.who.is(chain.activities().front().who))
      each->mesh_->remote()->answer(bytes);
  });
}

void Communicator::close() {
  // These are destroyed after the lock has been released.
  std::optional<Membership> membership;
  std::shared_ptr<AbandonedConnectors> abandoned;
  std::unique_ptr<Connector> connector;
  Ancestry ancestry;
  {
    const std::lock_guard lock(lock_);
    // Leaving is no failure, so nothing is announced. Dropping the mesh ends the peers' access to
    // this rank's buffers, and so comes before any waiter can return.
    for (Sequence& sequence : sequences_) sequence.schedule.reset();
    mesh_.reset();
    connector = std::move(connector_);
    record_failure(
        {HCCL_E_UNAVAIL, "the communicator was destroyed, which cancelled its queued work"});
    membership.swap(membership_);
    abandoned.swap(abandoned_);
    std::swap(ancestry, ancestry_);
  }
  rehearsal::QueuedCall::note_destroyed(number());
  if (connector) abandoned->keep(std::move(connector));
  ProgressThread::instance().nudge(false);
}

}  // namespace hccl4py::engine
