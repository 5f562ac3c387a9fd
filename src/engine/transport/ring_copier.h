#pragma once

#include <cstddef>
#include <cstdint>

namespace hccl4py::engine {

// Copies payloads into a staging ring, in whichever of two ways is faster at present.
//
// A ring's cache lines were last read by a peer, so a write must first fetch them from the peer's
// core. Between cores that share a cache, the fetch is cheap. Between dies or sockets it costs more
// than the copy, and stores that bypass the cache are twice as fast. Threads move, and a virtual
// machine hides where its cores are, so the copies themselves are timed.
class RingCopier {
 public:
  void copy(std::byte* to, const std::byte* from, size_t bytes);
  bool bypasses_cache() const { return bypasses_; }

 private:
  // Nanoseconds per byte: the lower of the last two timings, since a fault or a preemption spoils
  // one.
  struct Cost {
    double latest = 0;
    double lower = 0;
  };

  Cost cached_;
  Cost bypassing_;
  uint64_t copies_ = 0;
  bool bypasses_ = false;
};

}  // namespace hccl4py::engine
