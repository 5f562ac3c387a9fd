#include "chip/races.h"

#include <algorithm>
#include <optional>

#include "chip/chip.h"
#include "support/environment.h"
#include "support/error.h"

namespace hccl4py::engine {
namespace {

uint64_t reading_of(const VectorClock& clock, uint64_t stream) {
  const auto found = clock.find(stream);
  return found != clock.end() ? found->second : 0;
}

const char* verb_for(Access access) { return access == Access::kWrite ? "writes" : "reads"; }

}  // namespace

RaceChecker::RaceChecker()
    : mode_([] {
        if (!rehearsing()) return Mode::kOff;
        const std::string setting = lowered(environment_text("HCCL4PY_RACES").value_or("error"));
        if (setting != "error" && setting != "warn" && setting != "off") {
          fail(HCCL_E_PARA, "HCCL4PY_RACES is ", in_quotes(setting),
               ", but must be error, warn or off");
        }
        return setting == "error" ? Mode::kError : setting == "warn" ? Mode::kWarn : Mode::kOff;
      }()) {}

void RaceChecker::check(std::span<const Use> uses, uint64_t stream, uint64_t group) {
  if (!is_on()) return;
  const std::lock_guard lock(mutex_);
  const Timeline& own = timelines_[stream];
  if (own.blind_waits != 0) return;
  for (const uint64_t other : unsettled_) {
    if (other == stream || other == group) continue;
    const Timeline& theirs = timelines_.at(other);
    const uint64_t ordered = std::max(theirs.known_to_host, reading_of(own.clock, other));
    for (const Use& use : theirs.last > ordered ? uses : std::span<const Use>()) {
      const bool is_write = use.access == Access::kWrite;
      const uint64_t harmless = is_write ? std::max(ordered, theirs.reusable) : ordered;
      std::optional<Entry> latest;
      theirs.entries.for_each_overlapping(use.region, [&](const Entry& entry) {
        if ((is_write || entry.access == Access::kWrite) &&
            entry.number > (latest ? latest->number : harmless))
          latest = entry;
      });
      if (latest) report(use, stream, *latest, other);
    }
  }
  forget_reused(uses, own);
}

// A write to reusable memory clears the earlier uses, so that the memory's new owner can read what
// it wrote.
void RaceChecker::forget_reused(std::span<const Use> uses, const Timeline& own) {
  for (const uint64_t other : unsettled_) {
    const Timeline& theirs = timelines_.at(other);
    if (&theirs == &own ||
        theirs.reusable <= std::max(theirs.known_to_host, reading_of(own.clock, other)))
      continue;
    for (const Use& use : uses) {
      if (use.access != Access::kWrite) continue;
      theirs.entries.for_each_overlapping(use.region, [&](const Entry& entry) {
        if (entry.number <= theirs.reusable) entry.number = 0;
      });
    }
  }
}

void RaceChecker::report(const Use& use, uint64_t stream, const Entry& earlier, uint64_t other) {
  const auto place = [&](uint64_t identity) {
    if (identity == kHost) return std::string("on the host");
    return timelines_.at(identity).holder == Holder::kStream ? concat("on stream ", identity)
                                                             : "in an open group";
  };
  const bool is_aborted = timelines_.at(other).holder == Holder::kAbortedCommunicator;
  const std::string text = concat(
      "race: ", use.call, " ", place(stream), " ", verb_for(use.access), " ", use.argument,
      ", which ", is_aborted ? "an aborted " : "a queued ", earlier.call,
      is_aborted ? "" : " " + place(other), " ", verb_for(earlier.access), " (its ",
      earlier.argument, "). ",
      is_aborted ? "A late peer can still complete that call on this chip; destroy the "
                   "communicator first"
                 : "Nothing orders the two, so on a chip the data may be wrong. Wait for the "
                   "earlier one first: with its Work's wait(), an event or wait_stream, or a "
                   "synchronise. If its tensor has been freed since, it needed record_stream");
  if (mode_ == Mode::kError) fail(ACL_ERROR_RT_PARAM_INVALID, text);
  if (warned_.emplace(use.call, earlier.call).second) warn(text);
}

uint64_t RaceChecker::record(std::span<const Use> uses, uint64_t stream, Holder holder) {
  if (!is_on()) return 0;
  const std::lock_guard lock(mutex_);
  ++operations_;
  Timeline& own = timelines_[stream];
  if (own.blind_waits != 0) return 0;
  own.holder = holder;
  if (own.last++ == own.known_to_host) unsettled_.insert(stream);
  if (own.room < uses.size()) {
    constexpr size_t kLeastRoom = 4096;
    own.room = uses.size() + kLeastRoom + own.entries.erase_all_if([&](const Entry& entry) {
      return entry.number <= own.known_to_host;
    });
  }
  own.room -= uses.size();
  // Whatever races with an earlier use of the same kind also races with the new use, which replaces
  // it.
  for (const auto& [region, access, call, argument] : uses) {
    own.entries.replace(region, {own.last, access, call, argument},
                        [kind = access](const Entry& entry) { return entry.access == kind; });
  }
  return own.last;
}

uint64_t RaceChecker::operations() {
  const std::lock_guard lock(mutex_);
  return operations_;
}

VectorClock RaceChecker::clock_of(uint64_t stream) {
  if (!is_on()) return {};
  const std::lock_guard lock(mutex_);
  Timeline& own = timelines_[stream];
  std::erase_if(own.clock, [&](const auto& each) { return !unsettled_.contains(each.first); });
  VectorClock clock = own.clock;
  clock[stream] = own.last;
  return clock;
}

void RaceChecker::merge(uint64_t stream, const VectorClock& clock) {
  const std::lock_guard lock(mutex_);
  for (const auto& [other, number] : clock) {
    if (!unsettled_.contains(other)) continue;
    Timeline& theirs = timelines_.at(other);
    uint64_t& reading = stream == kHost ? theirs.known_to_host : timelines_[stream].clock[other];
    reading = std::max(reading, number);
    if (theirs.known_to_host == theirs.last) unsettled_.erase(other);
  }
}

bool RaceChecker::has_host_merged(const VectorClock& clock) {
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(clock, [&](const auto& each) {
    return !unsettled_.contains(each.first) ||
           timelines_.at(each.first).known_to_host >= each.second;
  });
}

void RaceChecker::allow_reuse(const VectorClock& clock) {
  const std::lock_guard lock(mutex_);
  for (const auto& [stream, number] : clock) {
    if (!unsettled_.contains(stream)) continue;
    uint64_t& reusable = timelines_.at(stream).reusable;
    reusable = std::max(reusable, number);
  }
}

void RaceChecker::begin_blind_wait(uint64_t stream) {
  const std::lock_guard lock(mutex_);
  ++timelines_[stream].blind_waits;
}

void RaceChecker::end_blind_wait(uint64_t stream, const VectorClock& clock) {
  merge(stream, clock);
  const std::lock_guard lock(mutex_);
  size_t& waits = timelines_[stream].blind_waits;
  waits -= std::min<size_t>(waits, 1);
}

void RaceChecker::drop(uint64_t stream, const std::set<uint64_t>& numbers) {
  const std::lock_guard lock(mutex_);
  timelines_[stream].entries.erase_all_if(
      [&](const Entry& entry) { return numbers.contains(entry.number); });
}

void RaceChecker::remove(uint64_t stream) {
  const std::lock_guard lock(mutex_);
  timelines_.erase(stream);
  unsettled_.erase(stream);
}

}  // namespace hccl4py::engine
