#include "communicator/connector.h"

#include "runtime/doorbell.h"
#include "runtime/progress_thread.h"

namespace hccl4py::engine {
namespace {

// The rendezvous cannot notice the death of a rank that has not joined it, but the parent's roster
// names that rank's process.
class LivenessCheck {
 public:
  void check(const std::vector<Member>& roster, const Member& self) {
    if (Clock::now() < next_check_) return;
    next_check_ = Clock::now() + kInterval;
    // A rank that left an instant ago may have finished its part, so it is given one more interval.
    if (gone_ != kNoRank)
      blame({gone_}, HCCL_E_REMOTE, "rank ", roster[gone_].job_rank,
            " exited or died before it joined the sub-communicator");
    for (Rank rank = 0; rank < roster.size(); ++rank) {
      if (roster[rank].machine == self.machine && !Doorbell::exists(roster[rank].process))
        gone_ = rank;
    }
  }

 private:
  static constexpr Duration kInterval = 200ms;

  Instant next_check_ = Clock::now() + kInterval;
  Rank gone_ = kNoRank;
};

}  // namespace

Connector::Connector(const Membership& membership, Rank rank, const Member& self) {
  thread_ = start_thread("hccl4py-connect", [this, membership, rank, self] {
    LivenessCheck liveness;
    const auto watch = [&] {
      check_deadline();
      liveness.check(*membership.roster, self);
    };
    std::unique_lock lock(mutex_, std::defer_lock);
    try {
      std::unique_ptr<Mesh> mesh =
          connect_sub(membership, rank, self, {.limit = {}, .watch = watch});
      lock.lock();
      mesh_ = std::move(mesh);
      leave_if_given_up();
    } catch (const std::exception&) {
      if (!lock) lock.lock();
      failure_ = current_error();
    }
    is_over_ = true;
    ProgressThread::instance().wake();
  });
}

Connector::~Connector() {
  {
    const std::lock_guard lock(mutex_);
    is_cancelled_ = true;
  }
  thread_.join();
}

void Connector::check_deadline() {
  const std::lock_guard lock(mutex_);
  if (is_cancelled_) fail(HCCL_E_UNAVAIL, "it destroyed the sub-communicator and its parent");
  if (deadline_ && !is_given_up_) deadline_->check();
}

void Connector::leave_if_given_up() {
  if (!is_given_up_) return;
  if (mesh_ && announcement_) mesh_->announce(*announcement_);
  mesh_.reset();
}

std::unique_ptr<Mesh> Connector::take(const Limit& limit) {
  const std::lock_guard lock(mutex_);
  throw_if(failure_);
  if (!deadline_) deadline_ = InitDeadline{.limit = limit, .watch = {}};
  return std::move(mesh_);
}

void Connector::give_up(const std::optional<Error>& announcement) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(is_given_up_, true)) announcement_ = announcement;
  leave_if_given_up();
}

bool Connector::is_over() {
  const std::lock_guard lock(mutex_);
  return is_over_;
}

void AbandonedConnectors::keep(std::unique_ptr<Connector> connector) {
  connector->give_up(std::nullopt);
  const std::lock_guard lock(mutex_);
  connectors_.push_back(std::move(connector));
  std::erase_if(connectors_, [](const auto& kept) { return kept->is_over(); });
}

}  // namespace hccl4py::engine
