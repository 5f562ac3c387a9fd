// Runs a whole job in one thread, on the engine's own executor, with no transport.
//
// Links hold no more messages than real ones, and staging rings no more bytes, so what would
// deadlock does. A "reduction" is a fold of 16-bit words that only rank order gets right.
#pragma once

#include <span>
#include <vector>

#include "algorithms/call.h"
#include "support/clock.h"
#include "transport/topology.h"

namespace hccl4py::engine::simulator {

using Word = uint16_t;
inline Word fold(Word total, Word next) { return static_cast<Word>(total * 3U + next); }

// Words of this type are added instead, in any order.
inline constexpr HcclDataType kOrderFree = HCCL_DATA_TYPE_UINT16;

// The machine of each rank.
using Placement = std::vector<size_t>;

struct Traffic {
  size_t messages = 0;  // Sent.
  size_t network_messages = 0;
  size_t network_bytes = 0;
  size_t received_bytes = 0;  // From other machines.
  size_t connections = 0;     // The ranks on other machines that it sends to or receives from.
};

struct Outcome {
  bool deadlocks = false;
  std::vector<Traffic> by_rank;
  size_t network_hops = 0;  // On the longest chain of messages, for the first chunk.

  size_t most(size_t Traffic::* field) const;
  size_t total(size_t Traffic::* field) const;
};

// With `checks_data` false, the calls' buffers are never touched. Throws the engine's Error if a
// rank finds that a peer's call differs, or if a message is not the one that its receiver expects.
Outcome run(const Placement& placement, std::span<const Collective> calls, CacheSizes caches,
            bool checks_data = true, Duration round_trip = {});

}  // namespace hccl4py::engine::simulator
