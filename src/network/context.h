// Setting UCX up for one interface and address.
#pragma once

#include <ucp/api/ucp.h>

#include <set>
#include <string>

#include "owned.h"
#include "transport/net/wire.h"

namespace hccl4py::engine {

// Throws std::runtime_error.
void check(ucs_status_t status, const char* call);

// Such as "tcp on eth0". `devices` are those of the endpoint's context.
std::set<std::string> transports_of(ucp_ep_h endpoint, const std::string& devices);

// The value of UCX_NET_DEVICES that applies.
std::string devices_for(const Wire::Options& options);

Owned<ucp_context, ucp_cleanup> make_context(const Wire::Options& options);

// While it lives, what this thread opens on the interface gets the address in `options`.
class ChosenAddress {
 public:
  explicit ChosenAddress(const Wire::Options& options);
  ChosenAddress(const ChosenAddress&) = delete;
  ChosenAddress& operator=(const ChosenAddress&) = delete;
  ~ChosenAddress();
};

}  // namespace hccl4py::engine
