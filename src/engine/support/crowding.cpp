#include "support/crowding.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "support/process.h"

namespace hccl4py::engine {
namespace {

struct Entries {
  std::mutex mutex;
  std::map<const CrowdingEntry*, Crowding> all;
  std::atomic<Crowding> worst;  // Written under the mutex; relaxed.

  void update() {
    Crowding found;
    for (const auto& [entry, each] : all)
      found = {std::max(found.ranks_per_core, each.ranks_per_core),
               found.is_rationed || each.is_rationed};
    worst.store(found, std::memory_order_relaxed);
  }
};

}  // namespace

Crowding process_crowding() { return per_process<Entries>().worst.load(std::memory_order_relaxed); }

CrowdingEntry::CrowdingEntry(Crowding crowding) {
  auto& entries = per_process<Entries>();
  const std::lock_guard lock(entries.mutex);
  entries.all.emplace(this, crowding);
  entries.update();
}

CrowdingEntry::~CrowdingEntry() {
  auto& entries = per_process<Entries>();
  const std::lock_guard lock(entries.mutex);
  entries.all.erase(this);
  entries.update();
}

}  // namespace hccl4py::engine
