#pragma once

#include <vector>

#include "algorithms/call.h"

namespace hccl4py::engine {

// Why a call cannot go on.
struct Stall {
  Signature call;
  Rank awaited = kNoRank;     // The rank that blocks it; none while an earlier call has the turn.
  std::vector<Rank> needed;   // The ranks that the call cannot finish without.
  std::vector<Rank> unheard;  // The needed ranks that have not begun the matching call.
  bool is_blocked = false;    // The program waits for the call.

  // The rank to follow, in search of the cause.
  Rank first_missing() const { return unheard.empty() ? awaited : unheard.front(); }
};

}  // namespace hccl4py::engine
