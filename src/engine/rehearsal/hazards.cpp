#include "rehearsal/hazards.h"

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
  fail(ACL_ERROR_RT_PARAM_INVALID, attempt.argument, " of ", attempt.call,
       " is memory that a queued ", use.call, use.access == Access::kWrite ? " writes" : " reads",
       " (its ", use.argument,
       "), and no synchronise, event wait or query has covered that work. A chip would not wait, "
       "and the data would be wrong; synchronise the stream first");
}

void Hazards::record(std::span<const Use> uses, uint64_t stream, uint64_t position) {
  const std::lock_guard lock(mutex_);
  for (const Use& use : uses) entries_.push_back({use, stream, position});
}

void Hazards::learn(const Knowledge& known) {
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [&](const Entry& entry) { return entry.is_covered_by(known); });
}

std::vector<Hazards::Entry> Hazards::conflicts(const Use& attempt) {
  std::vector<Entry> found;
  const std::lock_guard lock(mutex_);
  std::ranges::copy_if(entries_, std::back_inserter(found), [&](const Entry& entry) {
    return entry.use.begin < attempt.end && attempt.begin < entry.use.end &&
           (entry.use.access == Access::kWrite || attempt.access == Access::kWrite);
  });
  return found;
}

void Hazards::check(const Use& attempt) {
  if (const auto found = conflicts(attempt); !found.empty()) found.front().refuse(attempt);
}

}  // namespace hccl4py::engine
