// A communicator of those who are left: they agree on a view, connect, and confirm that with a
// barrier. If that fails, they go round again.
#pragma once

#include "communicator/communicator.h"

namespace hccl4py::engine {

// `limit` is for a rank that is alive and has not been found at fault. `watch` is as in
// InitDeadline. Fails with UNAVAIL if this rank is out, and with NETWORK if there is no quorum.
Ref<Communicator> shrink(Communicator& failed, const Limit& limit,
                         const std::function<void()>& watch);

}  // namespace hccl4py::engine
