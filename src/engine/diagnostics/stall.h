#pragma once

#include <vector>

#include "algorithms/call.h"

namespace hccl4py::engine {

// Why a call cannot go on.
struct Stall {
  Signature call;
  Rank awaited = kNoRank;     // Whom it is blocked on; nobody while an earlier call has the turn.
  std::vector<Rank> needed;   // Those it cannot finish without.
  std::vector<Rank> unheard;  // Those of them that have not begun the matching call.
  bool is_blocked = false;    // The program waits for it.

  // The one to follow, in search of the cause.
  Rank first_missing() const { return unheard.empty() ? awaited : unheard.front(); }
};

}  // namespace hccl4py::engine
