#include "diagnostics/survey.h"

#include <nlohmann/json.hpp>
#include <thread>

#include "diagnostics/journal_copy.h"
#include "support/environment.h"

namespace hccl4py::engine {
namespace {

using OrderedJson = nlohmann::ordered_json;

constexpr Duration kWatchTime = 500ms;

struct Watched {
  struct Rank {
    RankIdentity who;
    size_t looks_in_calls = 0;
  };

  JournalCopy journal;
  std::vector<Rank> ranks{};
  size_t looks = 0;
};

std::vector<Watched> find_processes() {
  std::vector<Watched> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const auto pid = parse_number(entry.path().filename().native());
    auto journal = pid ? JournalCopy::of(static_cast<int32_t>(*pid)) : std::nullopt;
    if (!journal) continue;
    Watched& process = found.emplace_back(Watched{std::move(*journal)});
    for (const JournalSlot& slot : process.journal.slots()) {
      const auto is_same = [&](const auto& rank) { return rank.who.is(slot.activity.who); };
      if (slot.is_open != 0 && std::ranges::none_of(process.ranks, is_same))
        process.ranks.push_back({slot.activity.who});
    }
  }
  return found;
}

void watch(std::vector<Watched>& processes) {
  const Instant end = Clock::now() + kWatchTime;
  do {
    std::this_thread::sleep_for(1ms);
    std::erase_if(processes, [](Watched& process) { return !process.journal.renew(); });
    for (Watched& process : processes) {
      ++process.looks;
      for (Watched::Rank& rank : process.ranks)
        rank.looks_in_calls += process.journal.is_in_call(rank.who) ? 1 : 0;
    }
  } while (!processes.empty() && Clock::now() < end);
}

OrderedJson list(const RankSet& ranks) {
  OrderedJson listed = OrderedJson::array();
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank]) listed.push_back(rank);
  }
  return listed;
}

OrderedJson text_of(std::span<const char> padded) {
  return std::string(padded.data(), strnlen(padded.data(), padded.size()));
}

OrderedJson communicator_of(const Activity& activity) {
  return text_of(activity.communicator_name);
}

OrderedJson call_of(const Activity& activity) {
  const Signature call = Signature::from(activity.call);
  if (call.kind == Operator::kNone) return nullptr;
  return {{"call", call.describe_numbered()},
          {"communicator", communicator_of(activity)},
          {"communicator_id", concat(std::hex, activity.communicator)},
          {"seconds", activity.milliseconds / 1000.0}};
}

OrderedJson cause_of(const JournalSlot& wait) {
  const WaitChain chain = follow_waits(wait);
  OrderedJson ranks = OrderedJson::array();
  for (const Activity& each : chain.cycle()) ranks.push_back(each.who.job_rank);
  const bool is_cycle = !ranks.empty();
  if (!is_cycle) ranks.push_back(chain.last_awaited());
  const std::string text = chain.conclusion();
  return text.empty() ? OrderedJson()
                      : OrderedJson{{"is_cycle", is_cycle}, {"ranks", ranks}, {"text", text}};
}

OrderedJson report(const Watched& process, const Watched::Rank& rank) {
  constexpr std::array kStates{"waiting", "queued",    "moving", "idle",
                               "stopped", "shrinking", "unknown"};
  const JournalCopy& journal = process.journal;
  const Activity activity = journal.activity_of(rank.who);
  const JournalSlot* const wait =
      activity.state <= Activity::kQueued ? journal.wait_of(rank.who) : nullptr;
  OrderedJson communicators = OrderedJson::array();
  for (const JournalSlot& slot : journal.slots()) {
    if (slot.is_open == 0 || !slot.activity.who.is(rank.who)) continue;
    communicators.push_back({{"name", communicator_of(slot.activity)},
                             {"id", concat(std::hex, slot.activity.communicator)},
                             {"rank", slot.activity.who.job_rank},
                             {"ranks", list(slot.members)},
                             {"elsewhere", list(slot.elsewhere)},
                             {"transport", text_of(slot.transport)},
                             {"has_failed", slot.has_failed != 0}});
  }
  OrderedJson recent = OrderedJson::array();
  for (const Activity& call : journal.recent_calls(rank.who)) recent.push_back(call_of(call));
  return {{"pid", journal.pid()},
          {"state", kStates[std::min(activity.state, Activity::kUnknown)]},
          {"call", call_of(activity)},
          {"waits_for", list(wait != nullptr ? wait->missing : RankSet())},
          {"cause", activity.state == Activity::kBlocked && wait ? cause_of(*wait) : OrderedJson()},
          {"time_in_calls",
           static_cast<double>(rank.looks_in_calls) / static_cast<double>(process.looks)},
          {"recent_calls", recent},
          {"communicators", communicators}};
}

}  // namespace

std::string survey_ranks() {
  std::vector<Watched> processes = find_processes();
  watch(processes);
  OrderedJson ranks = OrderedJson::array();
  for (const Watched& process : processes) {
    for (const Watched::Rank& rank : process.ranks) ranks.push_back(report(process, rank));
  }
  return ranks.dump(-1, ' ', true, OrderedJson::error_handler_t::replace);
}

}  // namespace hccl4py::engine
