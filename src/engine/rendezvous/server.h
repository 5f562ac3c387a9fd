// The host of a meeting: a thread that admits the guests and passes their shares around.
// It ends with the meeting, or after HCCL_CONNECT_TIMEOUT if nobody comes.
#pragma once

#include <vector>

#include "rendezvous/endpoint.h"
#include "support/process.h"

namespace hccl4py::engine {

void start_host(std::vector<Descriptor> listeners, const Invitation& invitation);

}  // namespace hccl4py::engine
