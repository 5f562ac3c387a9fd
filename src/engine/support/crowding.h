#pragma once

#include <cstdint>

namespace hccl4py::engine {

// How the ranks on one kernel compare with the processors that they may use.
struct alignas(4) Crowding {
  uint16_t ranks_per_core = 1;  // Rounded up.
  // The ranks have more cores than a quota pays for, so time spent in a busy wait is lost to all.
  bool is_rationed = false;

  bool shares_cores() const { return ranks_per_core > 1; }
};

// The worst among this process's communicators. A small communicator competes with the whole job's
// ranks.
Crowding process_crowding();

// Counts towards process_crowding() while it lives.
class CrowdingEntry {
 public:
  explicit CrowdingEntry(Crowding crowding);
  CrowdingEntry(const CrowdingEntry&) = delete;
  CrowdingEntry& operator=(const CrowdingEntry&) = delete;
  ~CrowdingEntry();
};

}  // namespace hccl4py::engine
