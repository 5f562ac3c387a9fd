// Rehearsal's race checker.
//
// Each stream numbers its operations, and has a *vector clock*: for every other stream, the last
// operation that is sure to end before this stream's next operation begins. The host has such a
// clock too. An event records a stream's clock, a stream's wait merges the event's clock into the
// stream's, and a synchronise merges it into the host's. Two uses of the same memory *race* if one
// writes and no clock orders them.
//
// Clocks advance when calls are made, and not when they run. So a race that a chip would usually
// win is found every time, at the call that makes the second operation.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <span>

#include "region_set.h"
#include "support/process.h"

namespace hccl4py::engine {

enum class Access : uint8_t { kRead, kWrite };

// The texts must last as long as the process.
struct Use {
  Region region;
  Access access;
  const char* call;
  const char* argument;
};

using VectorClock = std::map<uint64_t, uint64_t>;  // By the stream's identity.

class RaceChecker {
 public:
  // The "stream" of what the calling thread does at once.
  static constexpr uint64_t kHost = 0;
  // What an identity stands for. A holder other than a stream may use any number that no stream
  // has.
  enum class Holder : uint8_t { kStream, kOpenGroup, kAbortedCommunicator };

  RaceChecker();
  static RaceChecker& instance() { return per_process<RaceChecker>(); }
  bool is_on() const { return mode_ != Mode::kOff; }

  // Fails, or warns, if the next operation on `stream` would race. Operations of its own `group` do
  // not count.
  void check(std::span<const Use> uses, uint64_t stream, uint64_t group = kHost);
  // Adds the next operation on `stream`, and returns its number.
  uint64_t record(std::span<const Use> uses, uint64_t stream, Holder holder = Holder::kStream);
  // How many operations have been recorded.
  uint64_t operations();

  VectorClock clock_of(uint64_t stream);
  // What is ordered before `clock` now precedes the stream's later operations.
  void merge(uint64_t stream, const VectorClock& clock);
  bool has_host_merged(const VectorClock& clock);
  // A library has seen `clock` pass, and may hand out the memory of those operations again. So a
  // write no longer races with them. A read still does, since the program has waited for nothing.
  void allow_reuse(const VectorClock& clock);

  // A stream may wait for an event that has yet to be recorded. Until then nothing is known of the
  // stream's order, and its operations are left out.
  void begin_blind_wait(uint64_t stream);
  void end_blind_wait(uint64_t stream, const VectorClock& clock);

  // These operations will never run.
  void drop(uint64_t stream, const std::set<uint64_t>& numbers);
  // Nothing of the stream runs any more, and the identity may be used again.
  void remove(uint64_t stream);

 private:
  enum class Mode : uint8_t { kError, kWarn, kOff };

  struct Entry {
    mutable uint64_t number;  // 0 once the memory has been reused.
    Access access;
    const char* call;
    const char* argument;
  };

  struct Timeline {
    Holder holder = Holder::kStream;
    uint64_t last = 0;           // Its latest operation.
    uint64_t known_to_host = 0;  // The host's clock, for this stream.
    uint64_t reusable = 0;       // As allow_reuse was told.
    VectorClock clock;
    RegionSet<Entry> entries;
    size_t room = 0;  // Entries to add before the next purge of those that the host knows are over.
    size_t blind_waits = 0;
  };

  void forget_reused(std::span<const Use> uses, const Timeline& own);
  void report(const Use& use, uint64_t stream, const Entry& earlier, uint64_t other);

  const Mode mode_;
  std::mutex mutex_;  // Guards the rest.
  uint64_t operations_ = 0;
  std::map<uint64_t, Timeline> timelines_;
  std::set<uint64_t> unsettled_;  // Streams with operations not known to the host to be over.
  std::set<std::pair<const char*, const char*>> warned_;
};

}  // namespace hccl4py::engine
