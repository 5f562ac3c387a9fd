#pragma once

#include <memory>

#include "transport/net/wire.h"

namespace hccl4py::engine {

// Loads the network module that lies beside the engine. NOT_SUPPORT if it, UCX or OpenSSL is
// missing.
std::unique_ptr<Wire> open_wire(const Wire::Options& options, Wire::Listener& listener);

// For an error: what the user has told UCX to use, as in ", with UCX_TLS=rc"; empty if nothing.
std::string ucx_choices();

}  // namespace hccl4py::engine
