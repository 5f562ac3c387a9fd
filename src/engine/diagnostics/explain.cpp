#include "diagnostics/explain.h"

#include <algorithm>

#include "chip/chip.h"
#include "diagnostics/journal_copy.h"

namespace hccl4py::engine {
namespace {

// What the communicator itself knows of a member.
struct LastCall {
  Signature call;
  Rank awaited;
  bool is_blocked;
  bool is_current;  // A rank on another machine keeps only its neighbours informed.
};

std::vector<LastCall> last_calls(Mesh& mesh, const Stall& stall) {
  const Topology& topology = mesh.topology();
  std::vector<LastCall> calls;
  for (const Rank rank : topology.everyone()) {
    const Status status = rank == topology.rank()
                              ? Status{stall.call.header(), stall.awaited, stall.is_blocked}
                              : mesh.status(rank);
    calls.push_back({Signature::from(status.last_call),
                     status.waiting_for < topology.size() ? status.waiting_for : kNoRank,
                     status.is_blocked,
                     topology.is_local(rank) || status.waiting_for != kNoRank ||
                         std::ranges::count(topology.neighbours(), rank) != 0});
  }
  return calls;
}

// Who waits for whom, starting here, until a rank that waits for nobody or a rank seen already.
std::vector<Rank> waits_within(const std::vector<LastCall>& calls, Rank self) {
  std::vector<Rank> path{self};
  for (Rank next = calls[self].awaited; next != kNoRank; next = calls[next].awaited) {
    const bool closes = std::ranges::count(path, next) != 0;
    path.push_back(next);
    if (closes) break;
  }
  return path;
}

// The statuses show a cycle within the communicator even where the journals cannot be read.
std::string conclude(const Topology& topology, const std::vector<LastCall>& calls,
                     const std::vector<Rank>& path, const WaitChain& across) {
  WaitChain within;
  for (const Rank rank : path) {
    const auto& [call, awaited, is_blocked, is_current] = calls[rank];
    within.add({.who = identify(topology, rank),
                .state = is_blocked && awaited != kNoRank ? Activity::kBlocked : Activity::kQueued,
                .call = call.header(),
                .rank = rank,
                .awaited_job_rank = awaited != kNoRank ? topology.job_rank(awaited) : kNoRank});
  }
  const std::string text = (within.cycle().empty() ? across : within).conclusion();
  return text.empty() ? "" : text + " ";
}

std::string list_last_calls(const Topology& topology, const std::vector<LastCall>& calls) {
  constexpr size_t kShown = 8;
  std::vector<std::pair<std::string, std::vector<Rank>>> groups;
  for (Rank rank = 0; rank < calls.size(); ++rank) {
    if (!calls[rank].is_current) continue;
    const std::string call = calls[rank].call.describe_numbered();
    auto group = std::ranges::find(groups, call, &decltype(groups)::value_type::first);
    if (group == groups.end()) group = groups.insert(group, {call, {}});
    group->second.push_back(topology.job_rank(rank));
  }
  // The smallest groups come first, since the ranks that differ matter most.
  std::ranges::stable_sort(groups, {}, [](const auto& group) { return group.second.size(); });
  std::string text = "Last calls:";
  for (size_t i = 0; i < std::min(groups.size(), kShown); ++i) {
    text += concat(i == 0 ? " " : "; ", name_ranks(groups[i].second), ": ", groups[i].first);
  }
  return groups.size() > kShown ? text + "; ..." : text;
}

}  // namespace

Rank culprit_of(Mesh& mesh, const Stall& stall) {
  if (!stall.unheard.empty()) return stall.unheard.front();
  const Status awaited = mesh.status(stall.awaited);
  return awaited.waiting_for != kNoRank && awaited.culprit < mesh.topology().size()
             ? awaited.culprit
             : stall.awaited;
}

void note_wait(Mesh& mesh, const Stall& stall, Duration waited, JournalSlot& slot) {
  constexpr Duration kAnswerLasts = 3s;
  const Topology& topology = mesh.topology();
  const Rank awaited = stall.first_missing();
  const Instant now = Clock::now();
  slot.activity.state = stall.is_blocked ? Activity::kBlocked : Activity::kQueued;
  slot.activity.milliseconds = whole_milliseconds(waited);
  slot.activity.call = stall.call.header();
  slot.activity.awaited_job_rank = topology.job_rank(awaited);
  slot.awaited = identify(topology, awaited);
  slot.missing =
      job_rank_set(topology, stall.unheard.empty() ? topology.only(awaited) : stall.unheard);
  const std::vector<Activity> onward =
      WaitChain::decode(topology.is_local(awaited) || waited == Duration::zero()
                            ? ""
                            : mesh.remote()->ask(awaited, now - std::min(waited, kAnswerLasts)));
  std::ranges::copy(onward, slot.onward.begin());
  slot.told = static_cast<uint32_t>(onward.size());
  slot.wait_seen_at = now;
}

Explanation explain(Mesh& mesh, const Stall& stall, const WaitChain& chain) {
  const std::string opening = concat("in ", stall.call.describe_numbered(), ". ");
  if (stall.call.is_from_any()) {
    return {concat(opening, "No rank has sent a message with its tag. ",
                   list_last_calls(mesh.topology(), last_calls(mesh, stall))),
            {}};
  }
  if (stall.awaited == kNoRank)
    return {
        opening + "It waits for an earlier call of this communicator, on another stream" +
            (rehearsing() ? ", or for the first call of another on its device, which blocks a chip"
                          : ""),
        {}};
  const Topology& topology = mesh.topology();
  const std::vector<LastCall> calls = last_calls(mesh, stall);
  const std::vector<Rank> path = waits_within(calls, topology.rank());
  // If every rank has begun the call, the rank at the end of the waits has stopped half-way.
  const bool ends = calls[path.back()].awaited == kNoRank;
  const bool is_followed = topology.machine_count() == 1 || topology.tree() == nullptr;
  std::vector<Rank> missing = stall.unheard;
  if (missing.empty())
    missing = {!ends ? stall.awaited : is_followed ? path.back() : culprit_of(mesh, stall)};
  const bool all_local =
      std::ranges::all_of(missing, [&](Rank rank) { return topology.is_local(rank); });
  const bool all_present = std::ranges::all_of(
      missing, [&](Rank rank) { return mesh.state_of(rank) == PeerState::kPresent; });
  const char* const state = !all_present ? ""
                            : all_local  ? " (alive, but absent)"
                                         : " (absent, or cut off)";
  return {concat(opening, "Missing: ", name_ranks(topology.job_ranks(missing)), state, ". ",
                 conclude(topology, calls, path, chain), list_last_calls(topology, calls)),
          missing};
}

std::vector<Rank> find_culprits(const Topology& topology, const Stall& stall,
                                const WaitChain& chain) {
  const auto holds_up = [](const Activity& activity) {
    return activity.state == Activity::kIdle || activity.state == Activity::kStopped ||
           activity.state == Activity::kQueued || activity.state == Activity::kUnknown;
  };
  const std::span<const Activity> waits = chain.activities();
  std::vector<Rank> culprits;
  for (const Rank rank : topology.others()) {
    const RankIdentity who = identify(topology, rank);
    if (waits.size() > 1 && waits.back().who.is(who)) {
      if (holds_up(waits.back())) culprits.push_back(rank);
    } else if (who.is_local != 0 && std::ranges::count(stall.unheard, rank) != 0) {
      const auto journal = JournalCopy::of(who.pid);
      if (journal && journal->process() == who.process && holds_up(journal->activity_of(who)))
        culprits.push_back(rank);
    }
  }
  return culprits;
}

void fail_timed_out(Mesh& mesh, const Stall& stall, const WaitChain& chain,
                    const std::string& setting) {
  const Explanation why = explain(mesh, stall, chain);
  blame(why.missing, HCCL_E_TIMEOUT, "rank ", mesh.topology().job_rank(mesh.topology().rank()),
        " timed out (", setting, ") ", why.text);
}

void fail_departed(Mesh& mesh, Rank peer, const Signature& call) {
  mesh.throw_announcement();
  const Topology& topology = mesh.topology();
  const PeerState state = mesh.state_of(peer);
  const char* const fate = state == PeerState::kDestroyed ? "destroyed its communicator"
                           : state == PeerState::kDead    ? "exited or was killed"
                                                          : "exited, was killed or was cut off";
  blame({peer}, HCCL_E_REMOTE, "rank ", topology.job_rank(peer), " ", fate, " while rank ",
        topology.job_rank(topology.rank()), " needed it in ", call.describe_numbered(),
        ". Its last call, as process ", topology.member(peer).pid, ": ",
        Signature::from(mesh.status(peer).last_call).describe_numbered());
}

bool is_first_waiter(Mesh& mesh) {
  return std::ranges::none_of(mesh.topology().ranks_here(), [&](Rank rank) {
    return rank < mesh.topology().rank() && mesh.status(rank).waiting_for != kNoRank;
  });
}

}  // namespace hccl4py::engine
