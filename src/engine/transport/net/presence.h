// How a rank proves that one on another machine has ended, and is not merely cut off. Each keeps a
// TCP port open, on which it accepts nothing. Once it has ended, its kernel refuses connections.
#pragma once

#include "support/clock.h"
#include "support/process.h"
#include "support/socket_address.h"

namespace hccl4py::engine {

class PresencePort {
 public:
  explicit PresencePort(const SocketAddress& interface);

  // Of a fixed size, for other ranks to probe.
  std::string address() const;
  static constexpr size_t kAddressBytes = sizeof(sockaddr_storage);

 private:
  Descriptor listener_;
};

enum class Presence : uint8_t { kAlive, kEnded, kSilent };

Presence probe_presence(std::string_view address, Duration timeout);
std::string machine_of(std::string_view address);
// Whether a connected socket leads to the machine that has this address.
bool leads_to(int socket, std::string_view address);

}  // namespace hccl4py::engine
