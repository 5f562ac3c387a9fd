#include "diagnostics/wait_chain.h"

#include <algorithm>
#include <cstring>

#include "chip/chip.h"

namespace hccl4py::engine {
namespace {

// Whether `awaited` is in the very call that `waiter` needs of it, and so is only slow.
bool serves(const Activity& awaited, const Activity& waiter) {
  const Signature theirs = Signature::from(awaited.call);
  const Signature ours = Signature::from(waiter.call);
  if (awaited.communicator != waiter.communicator) return false;
  if (!is_point_to_point(ours.kind))
    return !is_point_to_point(theirs.kind) && theirs.sequence() == ours.sequence();
  return is_point_to_point(theirs.kind) && theirs.kind != ours.kind && theirs.detail == waiter.rank;
}

// `first` is the first waiter's number, as the rank that waits for it knows it.
std::string list_waits(std::span<const Activity> waiters, uint32_t first,
                       bool names_communicators) {
  constexpr size_t kShown = 8;
  std::string text;
  uint32_t known_as = first;
  for (const Activity& waiter : waiters.first(std::min(waiters.size(), kShown))) {
    const uint32_t own = waiter.who.job_rank;
    text += concat(text.empty() ? "" : ", ", "rank ", known_as, " waits in ",
                   Signature::from(waiter.call).name(),
                   names_communicators ? " on " + waiter.name_communicator() : "",
                   own != known_as ? concat(", as its rank ", own, ",") : "", " for rank ",
                   waiter.awaited_job_rank);
    known_as = waiter.awaited_job_rank;
  }
  return waiters.size() > kShown ? text + ", ..." : text;
}

std::string name_cycle(std::span<const Activity> cycle) {
  const bool is_within_one = std::ranges::all_of(
      cycle, [&](const Activity& each) { return each.communicator == cycle[0].communicator; });
  const bool has_callback = std::ranges::any_of(
      cycle, [](const Activity& each) { return Signature::from(each.call).origin != 0; });
  const char* const advice =
      has_callback ? "A collective that one rank makes in a callback matches only those that the "
                     "others make in a callback"
      : !is_within_one ? "All ranks must use their communicators in the same order"
                       : "A send completes only once its receive has started; use batch_send_recv "
                         "to exchange in "
                         "both directions. On a chip even asynchronous calls run one after another";
  return concat("Deadlock, a cycle of ", cycle.size(),
                " ranks: ", list_waits(cycle, cycle.back().awaited_job_rank, !is_within_one), ". ",
                advice, ".");
}

}  // namespace

std::string Activity::name_communicator() const {
  return in_quotes(
      {communicator_name.data(), strnlen(communicator_name.data(), communicator_name.size())});
}

bool WaitChain::add(const Activity& activity) {
  const bool is_repeated = std::ranges::any_of(
      activities_, [&](const Activity& earlier) { return earlier.who.is(activity.who); });
  activities_.push_back(activity);
  return !is_repeated && (activity.state == Activity::kBlocked || activities_.size() == 1);
}

std::vector<Activity> WaitChain::cycle() const {
  const auto start = std::ranges::find_if(
      activities_, [&](const Activity& each) { return each.who.is(activities_.back().who); });
  if (start == activities_.end()) return {};
  std::vector<Activity> cycle(start, activities_.end() - 1);
  for (size_t i = 0; i < cycle.size(); ++i) {
    if (cycle[i].state != Activity::kBlocked || serves(cycle[(i + 1) % cycle.size()], cycle[i]))
      return {};
  }
  const auto lowest =
      std::ranges::min_element(cycle, {}, [](const Activity& each) { return each.who.job_rank; });
  std::rotate(cycle.begin(), lowest, cycle.end());
  return cycle;
}

uint32_t WaitChain::last_awaited() const {
  return activities_[activities_.size() - std::min<size_t>(activities_.size(), 2)].awaited_job_rank;
}

std::string WaitChain::conclusion() const {
  if (const std::vector<Activity> deadlocked = cycle(); !deadlocked.empty())
    return name_cycle(deadlocked);
  if (activities_.size() < 2 || activities_.back().state == Activity::kBlocked) return "";
  const Activity& last = activities_.back();
  const auto between = activities().subspan(1, activities_.size() - 2);
  return concat(
      between.empty()
          ? ""
          : "In turn, " + list_waits(between, activities_[0].awaited_job_rank, true) + ". ",
      "Root cause: rank ", last_awaited(), " (pid ", last.who.pid, ") ", describe(last), ".");
}

std::string WaitChain::encode() const {
  std::vector<Activity> sent = activities_;
  if (sent.size() > kMostSent) {
    sent.erase(sent.begin() + kMostSent - 1, sent.end() - 1);
    sent[kMostSent - 2].awaited_job_rank = last_awaited();
  }
  return {reinterpret_cast<const char*>(sent.data()), sent.size() * sizeof(Activity)};
}

std::vector<Activity> WaitChain::decode(std::string_view bytes) {
  std::vector<Activity> activities(std::min(bytes.size() / sizeof(Activity), kMostSent));
  bytes.copy(reinterpret_cast<char*>(activities.data()), activities.size() * sizeof(Activity));
  return activities;
}

std::string describe(const Activity& activity) {
  const Signature signature = Signature::from(activity.call);
  const std::string call =
      concat(signature.describe_numbered(), " on ", activity.name_communicator());
  const std::string last =
      signature.kind == Operator::kNone
          ? "it has made none"
          : concat("its last began ", activity.milliseconds / 1000, " s ago: ", call);
  switch (activity.state) {
    case Activity::kBlocked:
      return concat("has waited ", activity.milliseconds / 1000, " s in ", call);
    case Activity::kQueued:
      return concat("is not waiting for any call, though it has queued ", call);
    case Activity::kMoving:
      return concat("is in ", call);
    case Activity::kIdle:
      return concat("is in no call; ", last);
    case Activity::kStopped:
      return concat("is stopped, by a signal or a debugger; of its calls, ", last);
    case Activity::kShrinking:
      return "is in shrink(), where it waits for the other survivors";
    default:
      return activity.who.is_local != 0
                 ? "has ended, or cannot be seen from here"
                 : "is on another machine, and says nothing: it is in no call, stopped or cut off";
  }
}

}  // namespace hccl4py::engine
