#pragma once

#include <memory>

#include "transport/net/wire.h"

namespace hccl4py::engine {

// Loads the network module that lies beside the engine. NOT_SUPPORT if it, or UCX, is missing.
std::unique_ptr<Wire> open_wire(const Wire::Options& options, Wire::Listener& listener);

}  // namespace hccl4py::engine
