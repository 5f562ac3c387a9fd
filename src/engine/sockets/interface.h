// Choosing the network interface and the port, by HCCL's variables. No name is ever resolved.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "support/process.h"
#include "support/socket_address.h"

namespace hccl4py::engine {

struct Interface {
  std::string name;
  SocketAddress address;
};

std::optional<SocketAddress> parse_ip(const std::string& text, uint16_t port = 0);
std::string ip_text(SocketAddress address);
std::string describe(const SocketAddress& address);
SocketAddress with_port(SocketAddress address, uint16_t port);

// The interface that HCCL takes if no variable chooses.
Interface first_interface();
// None unless the network has been asked for.
std::optional<Interface> chosen_interface();
void set_default_address(const std::string& ip);

// The ports that the variables allow, in order; just 0, for any, if they say nothing.
std::vector<uint16_t> allowed_ports();
Descriptor listen_on(const Interface& interface);

}  // namespace hccl4py::engine
