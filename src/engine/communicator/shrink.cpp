#include "communicator/shrink.h"

#include <thread>

#include "chip/chip.h"
#include "communicator/creation.h"
#include "communicator/operation.h"
#include "recovery/survivors.h"
#include "runtime/stream.h"

namespace hccl4py::engine {
namespace {

// Time in which this process ran. A process that was stopped must not count the pause against its
// peers.
class Stopwatch {
 public:
  Duration read() {
    const Instant now = Clock::now();
    return total_ += std::min<Duration>(now - std::exchange(last_, now), 300ms);
  }

 private:
  Instant last_ = Clock::now();
  Duration total_{};
};

class Shrinking {
 public:
  Shrinking(Communicator& failed, const Limit& limit, const std::function<void()>& watch)
      : failed_(failed),
        ancestry_(failed.ancestry()),
        survivors_(*ancestry_.survivors),
        topology_(survivors_.topology()),
        limit_(limit),
        watch_(watch),
        time_out_(std::min(limit.duration.value_or(Duration::max()),
                           failed.identity().config.exec_limit.duration.value_or(Duration::max()))),
        warning_(failed.identity().config.warning) {
    for (const Rank rank : failed.culprits()) culprits_.set(ancestry_.ranks[rank]);
  }

  Ref<Communicator> run() {
    try {
      for (uint64_t round = ancestry_.round + 1;; round = view_.round + 1) {
        survivors_.enter(round);
        agree();
        if (Ref<Communicator> made = try_to_connect()) return made;
      }
    } catch (const std::exception&) {
      survivors_.withdraw();
      throw;
    }
  }

 private:
  // How far the members of view_ have come.
  struct Tally {
    std::vector<Rank> absent;  // Members that have not acknowledged the view.
    View next;                 // The view without the ranks that are dead or too late.
    bool has_cut = false;      // Some member's machine is cut off.
  };

  std::string who() const {
    return concat("rank ", topology_.job_rank(topology_.rank()), " of ", failed_.describe());
  }

  // Returns whether the view has changed.
  bool refresh_view() {
    if (watch_) watch_();
    // Departures are read before the views. A rank that entered the shrink acknowledged a view
    // before it left the failed communicator, and so is not taken for absent.
    departed_.reset();
    for (const Rank rank : failed_.departed()) departed_.set(ancestry_.ranks[rank]);
    const View before = std::exchange(view_, survivors_.exchange());
    if (view_.excluded[topology_.rank()]) {
      fail(HCCL_E_UNAVAIL, who(),
           " is out: it was absent for too long, and the others have shrunk the job without it, so "
           "it should exit");
    }
    return before != view_;
  }

  bool is_past_limit(Duration waited) const { return limit_.duration && waited > *limit_.duration; }

  // A culprit has had a whole time-out already, and gets only a little more.
  bool is_too_late(Rank rank, Duration waited) const {
    return is_past_limit(waited) ||
           (culprits_[rank] && waited > std::max<Duration>(time_out_ / 10, 400ms));
  }

  // A rank that has entered the shrink gets the whole limit to acknowledge each new view.
  Tally tally_acknowledgements(Duration waited, Duration age_of_view) {
    Tally tally{{}, view_};
    for (const Rank rank : survivors_.members_of(view_)) {
      if (survivors_.is_dead(rank)) tally.next.excluded.set(rank);
      if (survivors_.has_acknowledged(rank, view_)) continue;
      tally.absent.push_back(rank);
      const bool is_cut_off = survivors_.is_cut_off(rank, time_out_);
      const bool has_come = survivors_.round_of(rank) > ancestry_.round;
      if (is_cut_off ||
          (has_come ? is_past_limit(age_of_view) : departed_[rank] || is_too_late(rank, waited)))
        tally.next.excluded.set(rank);
      tally.has_cut |= is_cut_off;
    }
    return tally;
  }

  void agree() {
    for (Duration view_changed_at{};;) {
      const bool has_changed = refresh_view();
      survivors_.acknowledge(view_);
      const Duration waited = stopwatch_.read() - round_began_;
      if (has_changed) view_changed_at = waited;
      const Tally tally = tally_acknowledgements(waited, waited - view_changed_at);
      // A minority must exclude nobody: its exclusions would spread once the network healed. Unless
      // a machine is cut off the minority waits, since the other ranks may yet come, or prove to
      // have ended.
      if (!survivors_.is_quorum(tally.next)) {
        if (tally.has_cut || is_past_limit(waited - view_changed_at))
          fail_without_quorum(tally.next);
      } else if (tally.next != view_) {
        survivors_.exclude(tally.next.excluded);
        continue;
      } else if (tally.absent.empty()) {
        return;
      }
      if (warning_.is_due(waited) && !tally.absent.empty()) {
        warn(concat(who(), " has waited ", whole_seconds(waited), " s in shrink for ",
                    name_ranks(topology_.job_ranks(tally.absent))));
      }
      std::this_thread::sleep_for(std::max<Duration>(std::min<Duration>(waited / 16, 20ms),
                                                     process_crowding().ranks_per_core * 200us));
    }
  }

  [[noreturn]] void fail_without_quorum(const View& view) const {
    fail(HCCL_E_NETWORK, who(), " cannot shrink it: only ",
         name_ranks(topology_.job_ranks(survivors_.members_of(view))),
         " can be reached, on machines that had no majority of the ranks, and the others may be "
         "going on");
  }

  // Whether there is no point in waiting any longer for the members of the agreed view.
  bool is_outdated() {
    const auto is_dead = [&](Rank rank) { return survivors_.is_dead(rank); };
    return refresh_view() || std::ranges::any_of(survivors_.members_of(view_), is_dead) ||
           is_past_limit(stopwatch_.read() - round_began_);
  }

  // Null if the ranks must agree anew. view_ is then still the view that was tried.
  Ref<Communicator> try_to_connect() {
    const View agreed = view_;
    round_began_ = stopwatch_.read();
    Ref<Communicator> made;
    try {
      made = connect(agreed);
      confirm(made);
    } catch (const Error& error) {
      if (made) {
        // A peer that has passed the barrier must see this rank in a later round, and not as gone.
        survivors_.enter(agreed.round + 1);
        survivors_.acknowledge(survivors_.exchange());
        made->give_up({HCCL_E_UNAVAIL, "it is shrinking the communicator again"});
        destroy(std::exchange(made, {}));
      }
      if (error.result() != HCCL_E_REMOTE) throw;
      round_began_ = stopwatch_.read();
    }
    view_ = agreed;
    return made;
  }

  Ref<Communicator> connect(const View& view) {
    Ancestry ancestry{ancestry_.survivors, view.round, survivors_.members_of(view)};
    Identity identity = failed_.identity();
    identity.size = static_cast<Rank>(ancestry.ranks.size());
    identity.rank = static_cast<Rank>(std::ranges::find(ancestry.ranks, topology_.rank()) -
                                      ancestry.ranks.begin());
    Membership membership = survivors_.membership_of(view);
    const auto watch = [&] {
      if (is_outdated()) fail(HCCL_E_REMOTE, "the survivors have changed");
    };
    std::unique_ptr<Mesh> mesh =
        connect_sub(membership, identity.rank, topology_.member(topology_.rank()),
                    {.limit = {}, .watch = watch});
    return HandleTable<Communicator>::instance().insert(std::make_unique<Communicator>(
        std::move(identity), Connection{std::move(mesh), std::move(membership)},
        std::move(ancestry)));
  }

  // Afterwards, every member is known to have agreed and connected.
  void confirm(const Ref<Communicator>& made) {
    struct OwnedStream {
      Ref<Stream> stream;
      ~OwnedStream() { destroy_stream(stream); }
    } const owned{create_stream(made->identity().device)};
    Collective barrier;
    barrier.signature.kind = Operator::kBarrier;
    owned.stream->enqueue(std::make_unique<CollectiveOperation>(made, std::move(barrier)));
    // A rank that has passed the barrier may have moved on, while its message is still on its way.
    for (bool is_last = false; !owned.stream->wait(1, 30ms); is_last = is_outdated()) {
      if (is_last) fail(HCCL_E_REMOTE, "the survivors have changed");
    }
    try {
      owned.stream->synchronize(std::nullopt);
    } catch (const Error& error) {
      fail(HCCL_E_REMOTE, error.what());
    }
  }

  Communicator& failed_;
  const Ancestry ancestry_;
  Survivors& survivors_;
  const Topology& topology_;
  const Limit& limit_;
  const std::function<void()>& watch_;
  const Duration time_out_;  // The shorter of the limits on a call and on the shrink.
  StallWarning warning_;
  View view_;
  std::bitset<kMaxRanks> culprits_;
  std::bitset<kMaxRanks> departed_;  // Ranks that have left the failed communicator.
  Stopwatch stopwatch_;
  Duration round_began_{};
};

}  // namespace

Ref<Communicator> shrink(Communicator& failed, const Limit& limit,
                         const std::function<void()>& watch) {
  if (rehearsing()) {
    fail(HCCL_E_NOT_SUPPORT,
         "HCCL cannot shrink a communicator, and so rehearsal does not; restart the job");
  }
  Shrinking shrinking(failed, limit, watch);
  failed.give_up({HCCL_E_UNAVAIL, "it is shrinking the communicator"});
  return shrinking.run();
}

}  // namespace hccl4py::engine
