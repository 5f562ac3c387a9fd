#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <string>

#include "support/digest.h"

namespace hccl4py::engine {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t length = 0;

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }
};

// An address in the abstract Unix namespace: it is no file, and vanishes with its socket.
inline SocketAddress local_address(const char* purpose, const Digest& name) {
  SocketAddress address;
  auto& local = reinterpret_cast<sockaddr_un&>(address.storage);
  local.sun_family = AF_UNIX;
  const std::string text = std::string("hccl4py-") + purpose + "-" + name.hex();
  const size_t copied = text.copy(&local.sun_path[1], sizeof local.sun_path - 1);
  address.length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied);
  return address;
}

}  // namespace hccl4py::engine
