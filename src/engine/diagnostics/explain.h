// Putting a stall into words.
#pragma once

#include <string>

#include "diagnostics/journal.h"
#include "diagnostics/stall.h"
#include "transport/mesh.h"

namespace hccl4py::engine {

// Writes the stall into `slot`. The stall must have an awaited rank.
void note_wait(Mesh& mesh, const Stall& stall, Duration waited, JournalSlot& slot);

struct Explanation {
  // Continues "rank 0 timed out ": the call, who is missing, the root cause, and each rank's last
  // call.
  std::string text;
  std::vector<Rank> missing;
};
Explanation explain(Mesh& mesh, const Stall& stall, const WaitChain& chain);

// The members that hold up a call, and are not themselves waiting: the root cause, and any other
// missing rank on this machine.
std::vector<Rank> find_culprits(const Topology& topology, const Stall& stall,
                                const WaitChain& chain);

[[noreturn]] void fail_timed_out(Mesh& mesh, const Stall& stall, const WaitChain& chain,
                                 const std::string& setting);
[[noreturn]] void fail_departed(Mesh& mesh, Rank peer, const Signature& call);

// Whether no lower rank of this machine is waiting too, so that a warning is printed once there.
bool is_first_waiter(Mesh& mesh);

// The rank at the end of the waits, as far as the awaited rank has said.
Rank culprit_of(Mesh& mesh, const Stall& stall);

}  // namespace hccl4py::engine
