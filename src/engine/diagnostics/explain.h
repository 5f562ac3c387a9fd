// Putting a stall into words.
#pragma once

#include <string>

#include "diagnostics/stall.h"
#include "transport/mesh.h"

namespace hccl4py::engine {

struct Explanation {
  // Continues "rank 0 timed out ": the call, who is missing, any deadlock, and each rank's last
  // call.
  std::string text;
  std::vector<Rank> missing;
};
Explanation explain(Mesh& mesh, const Stall& stall);

[[noreturn]] void fail_timed_out(Mesh& mesh, const Stall& stall, const std::string& setting);
[[noreturn]] void fail_departed(Mesh& mesh, Rank peer, const Stall& stall);

// Whether no lower rank is waiting too, so that a warning is printed once.
bool is_first_waiter(Mesh& mesh);

// The rank at the end of the waits, as far as the awaited one has said.
Rank culprit_of(Mesh& mesh, const Stall& stall);

}  // namespace hccl4py::engine
