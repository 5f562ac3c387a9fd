// The stream sockets of a rendezvous. All are non-blocking. No collective's data passes through
// them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "support/clock.h"
#include "support/process.h"
#include "support/socket_address.h"

namespace hccl4py::engine {

// Empty if the address is taken.
Descriptor try_listen(const SocketAddress& address);
SocketAddress address_of(const Descriptor& socket);

// Empty, with errno set, on failure. A TCP connection may still be on its way.
Descriptor start_connection(const SocketAddress& address);
// Of a TCP socket that has become writable: 0, or why there is no connection.
int finish_connection(const Descriptor& socket);
Descriptor accept_connection(const Descriptor& listener);

// The shortest round trip that the kernel has measured on a TCP connection; zero on a local socket.
Duration round_trip_of(const Descriptor& socket);
// The time since the other end of a TCP connection last acknowledged anything.
Duration silence_on(const Descriptor& socket);

struct Credentials {
  bool is_same_user;
  bool is_same_process;
};
// Of the other end of a local socket.
Credentials credentials_of(const Descriptor& socket);

// Whether the socket became ready in time. A signal may cut the wait short.
bool wait_for(const Descriptor& socket, short events, Duration timeout);

// False if the peer has gone, or takes nothing for several seconds. `attachment` may be null.
bool send_all(const Descriptor& socket, std::string_view bytes,
              const Descriptor* attachment = nullptr);

// Appends what has arrived, up to `most_bytes`; false at the end of the stream. A descriptor that
// came with the bytes is stored in `attachment`, or dropped if `attachment` is null.
bool receive_some(const Descriptor& socket, std::string& buffer, size_t most_bytes,
                  Descriptor* attachment = nullptr);

}  // namespace hccl4py::engine
