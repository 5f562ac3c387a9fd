// The TCP sockets under UCX. It has no call that names them, and none for what they are needed for:
// closing them in a forked child, and knowing that a last message has arrived.
#pragma once

#include <vector>

namespace hccl4py::engine {

// The kernel lists what an epoll set watches, and a worker's descriptor is a set of such sets.
std::vector<int> sockets_watched_by(int descriptor);

bool has_unacknowledged_data(int socket);

}  // namespace hccl4py::engine
