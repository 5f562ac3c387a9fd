// A communicator of the ranks that are left. They agree on a view, connect, and confirm the
// connection with a barrier. If a peer fails meanwhile, they begin another round.
#pragma once

#include "communicator/communicator.h"

namespace hccl4py::engine {

// `limit` is for a rank that is alive and has not been found at fault. `watch` is as in
// InitDeadline. Fails with UNAVAIL if this rank is out, and with NETWORK if there is no quorum.
Ref<Communicator> shrink(Communicator& failed, const Limit& limit,
                         const std::function<void()>& watch);

}  // namespace hccl4py::engine
