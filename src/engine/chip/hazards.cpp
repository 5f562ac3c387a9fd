#include "chip/hazards.h"

#include <algorithm>

#include "support/error.h"

namespace hccl4py::engine {

void merge(Knowledge& into, const Knowledge& from) {
  for (const auto& [stream, position] : from) into[stream] = std::max(into[stream], position);
}

bool Hazards::Entry::is_covered_by(const Knowledge& known) const {
  const auto found = known.find(stream);
  return found != known.end() && found->second >= position;
}

void Hazards::Entry::refuse(const Use& attempt) const {
  if (position == kUntilDestroyed) {
    fail(ACL_ERROR_RT_PARAM_INVALID, attempt.argument, " of ", attempt.call,
         " is memory of an aborted ", use.call,
         ", which a late peer can still complete on this chip; destroy the communicator first");
  }
  fail(ACL_ERROR_RT_PARAM_INVALID, attempt.argument, " of ", attempt.call,
       " is memory that a queued ", use.call, use.access == Access::kWrite ? " writes" : " reads",
       " (its ", use.argument,
       "), and no synchronise, event wait or query has covered that work. A chip would not wait, "
       "and the data would be wrong; synchronise the stream first");
}

void Hazards::record(std::span<const Use> uses, uint64_t stream, uint64_t position) {
  const std::lock_guard lock(mutex_);
  for (const Use& use : uses)
    by_stream_[stream].emplace(position,
                               entries_.emplace(use.allocation, Entry{use, stream, position}));
}

void Hazards::erase(uint64_t stream, uint64_t first, uint64_t last) {
  const auto found = by_stream_.find(stream);
  if (found == by_stream_.end()) return;
  Positions& positions = found->second;
  for (auto use = positions.lower_bound(first); use != positions.end() && use->first <= last;
       use = positions.erase(use))
    entries_.erase(use->second);
  if (positions.empty()) by_stream_.erase(found);
}

void Hazards::learn(const Knowledge& known) {
  const std::lock_guard lock(mutex_);
  for (const auto& [stream, position] : known) erase(stream, 0, position);
}

void Hazards::forget(uint64_t stream, std::span<const uint64_t> positions) {
  const std::lock_guard lock(mutex_);
  for (const uint64_t position : positions) erase(stream, position, position);
}

std::vector<Hazards::Entry> Hazards::conflicts(const Use& attempt) {
  std::vector<Entry> found;
  const std::lock_guard lock(mutex_);
  for (auto [next, end] = entries_.equal_range(attempt.allocation); next != end; ++next) {
    const Use& use = next->second.use;
    if (use.begin < attempt.end && attempt.begin < use.end &&
        (use.access == Access::kWrite || attempt.access == Access::kWrite))
      found.push_back(next->second);
  }
  return found;
}

void Hazards::check(const Use& attempt) {
  if (const auto found = conflicts(attempt); !found.empty()) found.front().refuse(attempt);
}

}  // namespace hccl4py::engine
