#include "communicator/communicator.h"

#include <thread>

#include "communicator/diagnosis.h"
#include "communicator/operation.h"
#include "runtime/background.h"

namespace hccl4py {

// Connects a sub-communicator on a thread of its own, since queuing must never wait for a peer.
class Communicator::Connector {
 public:
  Connector(const Lineage& lineage, Rank rank, const Member& self) {
    Patience patience;
    patience.watch = [this, roster = lineage.roster, self] {
      if (cancelled_.load(std::memory_order_relaxed))
        fail(HCCL_E_UNAVAIL, "it destroyed or aborted the communicator");
      check_peers_exist(roster, self);
    };
    thread_ = start_thread("hccl4py-connect", [this, lineage, rank, self, patience] {
      try {
        mesh_ = connect_part(lineage, rank, self, patience);
      } catch (const std::exception&) {
        error_ = current_error();
      }
      done_.store(true, std::memory_order_release);
      Background::instance().wake();
    });
  }
  Connector(const Connector&) = delete;
  Connector& operator=(const Connector&) = delete;
  ~Connector() { thread_.join(); }

  void cancel() { cancelled_.store(true, std::memory_order_relaxed); }

  // Null until the ranks have met.
  std::unique_ptr<Mesh> take() {
    if (!done_.load(std::memory_order_acquire)) return nullptr;
    if (error_) throw Error(*error_);
    return std::move(mesh_);
  }

 private:
  // The meeting cannot miss a rank that has never come, but the parent knew its process.
  void check_peers_exist(const std::vector<Member>& roster, const Member& self) {
    if (Clock::now() < next_check_) return;
    next_check_ = Clock::now() + 200ms;
    // One that left an instant ago may have finished its part, so it is given one more interval.
    if (gone_ != kNoRank)
      fail(HCCL_E_REMOTE, "rank ", gone_, " exited or died before it used the sub-communicator");
    for (Rank rank = 0; rank < roster.size(); ++rank) {
      if (roster[rank].machine == self.machine && !Doorbell::exists(roster[rank].process))
        gone_ = rank;
    }
  }

  std::atomic<bool> cancelled_{false};  // Written by the communicator; relaxed.
  std::atomic<bool> done_{false};  // Written by the thread; its release publishes the next two.
  std::unique_ptr<Mesh> mesh_;
  std::optional<Error> error_;
  Instant next_check_ = Clock::now() + 200ms;
  Rank gone_ = kNoRank;
  std::thread thread_;
};

Communicator::Communicator(Identity identity, Connection connection)
    : identity_(std::move(identity)),
      layout_(connection.lineage.roster, identity_.rank),
      transfer_order_(identity_.size),
      lineage_(std::move(connection.lineage)),
      mesh_(std::move(connection.mesh)),
      schedule_(mesh_ ? std::make_unique<Schedule>(*mesh_) : nullptr) {}

Communicator::~Communicator() { close(); }

Lineage Communicator::part(std::span<const Rank> ranks, uint64_t id) {
  Digest purpose = Digest().add(id);
  for (const Rank rank : ranks) purpose.add(rank);
  const std::lock_guard lock(lock_);
  if (!lineage_) throw_failure();
  // The same part may be made again after it has been destroyed.
  const uint64_t repeat = parts_made_[purpose]++;
  return lineage_->part(ranks, purpose.add(repeat));
}

bool Communicator::connect_lazily() {
  if (!connector_ && lineage_) {
    connector_ = std::make_unique<Connector>(
        *lineage_, rank(),
        Member::describe_self(identity_.device, identity_.config.buffer_ceiling_bytes));
  }
  mesh_ = connector_->take();
  if (!mesh_) return false;
  connector_.reset();
  schedule_ = std::make_unique<Schedule>(*mesh_);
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
  if (connector_) connector_->cancel();
  if (mesh_) mesh_->announce(as_seen_by_peers(error, rank()));
  return first;
}

std::optional<Error> Communicator::failure() {
  const std::lock_guard lock(lock_);
  try {
    if (mesh_ && !failure_) mesh_->throw_announcement();
  } catch (const Error& announced) {
    record_failure(announced);
  }
  return failure_;
}

void Communicator::expire(const std::string& setting) {
  const std::lock_guard lock(lock_);
  try {
    if (failure_) return;
    if (!mesh_)
      fail(HCCL_E_TIMEOUT, "rank ", rank(), " timed out (", setting,
           ") before the other ranks had used the sub-communicator");
    mesh_->throw_announcement();
    if (running_ == nullptr)
      fail(HCCL_E_TIMEOUT, "rank ", rank(), " timed out (", setting,
           ") behind other work on its stream");
    fail(HCCL_E_TIMEOUT, "rank ", rank(), " timed out (", setting, ") ",
         explain(*mesh_, running_->inspect(*mesh_)));
  } catch (const Error& error) {
    record_failure(error);
  }
  Background::instance().wake();
}

void Communicator::close() {
  // These are destroyed after the lock has been released.
  std::optional<Lineage> lineage;
  std::unique_ptr<Connector> connector;
  {
    const std::lock_guard lock(lock_);
    // Leaving is no failure, so nothing is announced. It ends this rank's loans, and so comes
    // before any waiter can return.
    schedule_.reset();
    mesh_.reset();
    record_failure(
        {HCCL_E_UNAVAIL, "the communicator was destroyed, which cancelled its queued work"});
    connector = std::move(connector_);
    lineage.swap(lineage_);
  }
  Background::instance().nudge(false);
}

}  // namespace hccl4py
