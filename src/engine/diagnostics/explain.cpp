#include "diagnostics/explain.h"

#include <algorithm>

#include "rehearsal/chip.h"

namespace hccl4py::engine {
namespace {

struct Activity {
  Signature call;
  Rank awaited;
  bool is_blocked;
  bool is_current;  // A rank on another machine keeps only its neighbours informed.
};

std::vector<Activity> survey(Mesh& mesh, const Stall& stall) {
  const Topology& topology = mesh.topology();
  std::vector<Activity> activities;
  for (const Rank rank : topology.everyone()) {
    const Status status = rank == topology.rank()
                              ? Status{stall.call.header(), stall.awaited, stall.is_blocked}
                              : mesh.status(rank);
    activities.push_back({Signature::from(status.last_call),
                          status.waiting_for < topology.size() ? status.waiting_for : kNoRank,
                          status.is_blocked,
                          topology.is_local(rank) || status.waiting_for != kNoRank ||
                              std::ranges::count(topology.neighbours(), rank) != 0});
  }
  return activities;
}

// Whether `awaited` is in the very call that `rank` needs of it, and so is only slow or stopped.
bool serves(const std::vector<Activity>& activities, Rank awaited, Rank rank) {
  const Signature& theirs = activities[awaited].call;
  const Signature& ours = activities[rank].call;
  if (!is_point_to_point(ours.kind)) return !is_point_to_point(theirs.kind);
  return is_point_to_point(theirs.kind) && theirs.kind != ours.kind && theirs.detail == rank;
}

// Who waits for whom, starting here, until a rank that waits for nobody or one seen already.
std::vector<Rank> follow_waits(const std::vector<Activity>& activities, Rank self) {
  std::vector<Rank> path{self};
  for (Rank next = activities[self].awaited; next != kNoRank; next = activities[next].awaited) {
    const bool closes = std::ranges::count(path, next) != 0;
    path.push_back(next);
    if (closes) break;
  }
  return path;
}

std::string name_cycle(const std::vector<Activity>& activities, const std::vector<Rank>& path) {
  const auto start = std::ranges::find(path, path.back());
  if (start + 1 == path.end()) return "";
  // From its lowest rank, so that every rank tells it in the same words.
  std::vector<Rank> cycle(start, path.end() - 1);
  std::ranges::rotate(cycle, std::ranges::min_element(cycle));
  std::string links;
  for (size_t i = 0; i < cycle.size(); ++i) {
    const Activity& activity = activities[cycle[i]];
    if (!activity.is_blocked || serves(activities, activity.awaited, cycle[i])) return "";
    if (i < 8) {
      links += concat(links.empty() ? "" : ", ", "rank ", cycle[i], " waits in ",
                      activity.call.name(), " for rank ", activity.awaited);
    }
  }
  return concat("Deadlock, a cycle of ", cycle.size(), " ranks: ", links,
                ". A send completes only once its receive has started",
                rehearsing() ? ", and on a chip HCCL runs a communicator's calls one after "
                               "another, even asynchronous ones; use"
                             : "; make one of them asynchronous, or use",
                " batch_send_recv to exchange in both directions. ");
}

std::string list_last_calls(const std::vector<Activity>& activities) {
  constexpr size_t kShown = 8;
  std::vector<std::pair<std::string, std::vector<Rank>>> groups;
  for (Rank rank = 0; rank < activities.size(); ++rank) {
    if (!activities[rank].is_current) continue;
    const std::string call = activities[rank].call.describe_numbered();
    auto group = std::ranges::find(groups, call, &decltype(groups)::value_type::first);
    if (group == groups.end()) group = groups.insert(group, {call, {}});
    group->second.push_back(rank);
  }
  // The odd ones out are the ones of interest.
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

Explanation explain(Mesh& mesh, const Stall& stall) {
  const std::string opening = concat("in ", stall.call.describe_numbered(), ". ");
  if (stall.awaited == kNoRank)
    return {
        opening + "It waits for an earlier call of this communicator, on another stream" +
            (rehearsing() ? ", or for the first call of another on its device, which blocks a chip"
                          : ""),
        {}};
  const std::vector<Activity> activities = survey(mesh, stall);
  const std::vector<Rank> path = follow_waits(activities, mesh.topology().rank());
  const std::string cycle = name_cycle(activities, path);
  // If all have begun, then one has stopped half-way: the one at the end of the waits.
  const bool ends = activities[path.back()].awaited == kNoRank;
  const bool is_followed =
      mesh.topology().machine_count() == 1 || mesh.topology().tree() == nullptr;
  std::vector<Rank> missing = stall.unheard;
  if (missing.empty())
    missing = {!ends ? stall.awaited : is_followed ? path.back() : culprit_of(mesh, stall)};
  const bool all_local =
      std::ranges::all_of(missing, [&](Rank rank) { return mesh.topology().is_local(rank); });
  const bool all_present = std::ranges::all_of(
      missing, [&](Rank rank) { return mesh.state_of(rank) == PeerState::kPresent; });
  const char* const state = !all_present ? ""
                            : all_local  ? " (alive, but absent)"
                                         : " (absent, or cut off)";
  return {concat(opening, "Missing: ", name_ranks(missing), state, ". ", cycle,
                 list_last_calls(activities)),
          missing};
}

void fail_timed_out(Mesh& mesh, const Stall& stall, const std::string& setting) {
  const Explanation why = explain(mesh, stall);
  blame(why.missing, HCCL_E_TIMEOUT, "rank ", mesh.topology().rank(), " timed out (", setting, ") ",
        why.text);
}

void fail_departed(Mesh& mesh, Rank peer, const Stall& stall) {
  mesh.throw_announcement();
  const PeerState state = mesh.state_of(peer);
  const char* const fate = state == PeerState::kDestroyed ? "destroyed its communicator"
                           : state == PeerState::kDead    ? "exited or was killed"
                                                          : "exited, was killed or was cut off";
  blame({peer}, HCCL_E_REMOTE, "rank ", peer, " ", fate, " while rank ", mesh.topology().rank(),
        " needed it in ", stall.call.describe_numbered(), ". Its last call, as process ",
        mesh.topology().member(peer).pid, ": ",
        Signature::from(mesh.status(peer).last_call).describe_numbered());
}

bool is_first_waiter(Mesh& mesh) {
  for (Rank rank = 0; rank < mesh.topology().rank(); ++rank) {
    if (mesh.status(rank).waiting_for != kNoRank) return false;
  }
  return true;
}

}  // namespace hccl4py::engine
