// The server of a rendezvous: a thread that admits the clients and passes their shares around.
// It ends with the rendezvous, or after HCCL_CONNECT_TIMEOUT if nobody comes.
#pragma once

#include <memory>
#include <vector>

#include "rendezvous/endpoint.h"
#include "support/process.h"

namespace hccl4py::engine {

// An introduction's server also ends once rank 0 is not there and has dropped the returned lease.
using ServerLease = std::shared_ptr<const void>;
ServerLease start_server(std::vector<Descriptor> listeners, const Endpoint& endpoint);

}  // namespace hccl4py::engine
