// Rehearsal's record of the memory that queued work uses.
//
// A use stays on record until the program has *learned* that the work is over, whether or not it
// is. That turns a race which a chip would usually win into an error that happens every time.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "support/process.h"

namespace hccl4py::engine {

enum class Access : uint8_t { kRead, kWrite };

struct Use {
  uintptr_t allocation;  // The start of the one that holds the range.
  uintptr_t begin;
  uintptr_t end;
  Access access;
  const char* call;
  const char* argument;
};

// Per stream identity, the position up to which work is known to have finished.
using Knowledge = std::map<uint64_t, uint64_t>;

void merge(Knowledge& into, const Knowledge& from);

class Hazards {
 public:
  // The position of a use by an aborted call, whose `stream` is its communicator.
  static constexpr uint64_t kUntilDestroyed = UINT64_MAX;

  struct Entry {
    Use use;
    uint64_t stream;
    uint64_t position;

    bool is_covered_by(const Knowledge& known) const;
    [[noreturn]] void refuse(const Use& attempt) const;
  };

  static Hazards& instance() { return per_process<Hazards>(); }

  void record(std::span<const Use> uses, uint64_t stream, uint64_t position);
  void learn(const Knowledge& known);
  // The work at these positions will never run.
  void forget(uint64_t stream, std::span<const uint64_t> positions);

  // Recorded uses that overlap `attempt`, where at least one of the two writes.
  std::vector<Entry> conflicts(const Use& attempt);
  // Fails if there is one.
  void check(const Use& attempt);

 private:
  using Entries = std::multimap<uintptr_t, Entry>;
  using Positions = std::multimap<uint64_t, Entries::iterator>;

  void erase(uint64_t stream, uint64_t first, uint64_t last);

  std::mutex mutex_;
  Entries entries_;  // By allocation.
  std::map<uint64_t, Positions> by_stream_;
};

}  // namespace hccl4py::engine
