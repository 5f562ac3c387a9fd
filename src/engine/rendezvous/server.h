// The server of a rendezvous: a thread that admits the clients and passes their shares around.
// It ends with the rendezvous, or after HCCL_CONNECT_TIMEOUT if nobody comes.
#pragma once

#include <vector>

#include "rendezvous/endpoint.h"
#include "support/process.h"

namespace hccl4py::engine {

void start_server(std::vector<Descriptor> listeners, const Endpoint& endpoint);

}  // namespace hccl4py::engine
