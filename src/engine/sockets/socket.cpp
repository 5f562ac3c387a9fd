#include "sockets/socket.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "sockets/interface.h"
#include "support/error.h"

namespace hccl4py::engine {
namespace {

Descriptor open_socket(int family) {
  Descriptor opened = Descriptor::open("open a socket", [&] {
    return socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  });
  if (family != AF_UNIX) {
    const int on = 1;
    setsockopt(opened.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(opened.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  }
  return opened;
}

// Zeros for any other socket.
tcp_info tcp_info_of(const Descriptor& socket) {
  tcp_info connection{};
  socklen_t length = sizeof connection;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &connection, &length);
  return connection;
}

// Room for one descriptor.
struct Control {
  size_t length;
  int level;
  int type;
  int descriptor;
};
static_assert(offsetof(Control, descriptor) == CMSG_LEN(0) &&
              sizeof(Control) == CMSG_SPACE(sizeof(int)));

}  // namespace

Descriptor try_listen(const SocketAddress& address) {
  Descriptor listener = open_socket(address.family());
  const int off = 0;  // So that "::" is every address of both families.
  if (address.family() == AF_INET6)
    setsockopt(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  if (bind(listener.get(), address.get(), address.length) == 0 && listen(listener.get(), 4096) == 0)
    return listener;
  if (errno == EADDRNOTAVAIL) {
    fail(HCCL_E_PARA, "cannot listen at ", describe(address),
         ", since that is not an address of this machine; check rank 0's host_ip");
  }
  if (errno == EACCES && address.family() != AF_UNIX) {
    fail(HCCL_E_PARA, "cannot listen at ", describe(address),
         ", since that port is reserved for root; choose one from 1024 on (HCCL4PY_PORT, or "
         "host_port in a rank table)");
  }
  if (errno != EADDRINUSE) fail_system(errno, "listen on a socket");
  return {};
}

SocketAddress address_of(const Descriptor& socket) {
  SocketAddress address;
  address.length = sizeof address.storage;
  if (getsockname(socket.get(), address.get(), &address.length) != 0)
    fail_system(errno, "name a socket");
  return address;
}

Descriptor start_connection(const SocketAddress& address) {
  Descriptor opened = open_socket(address.family());
  if (connect(opened.get(), address.get(), address.length) == 0 || errno == EINPROGRESS)
    return opened;
  const int error_number = errno;
  opened = {};
  errno = error_number;
  return opened;
}

int finish_connection(const Descriptor& socket) {
  int error_number = 0;
  socklen_t length = sizeof error_number;
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error_number, &length);
  // With nobody listening, TCP connects a socket to itself if it happens to draw that very port.
  const SocketAddress own = address_of(socket);
  SocketAddress peer{.length = own.length};
  const bool is_to_itself = getpeername(socket.get(), peer.get(), &peer.length) == 0 &&
                            std::memcmp(own.get(), peer.get(), own.length) == 0;
  return is_to_itself ? ECONNREFUSED : error_number;
}

Descriptor accept_connection(const Descriptor& listener) {
  return Descriptor::try_open(
      [&] { return accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK); });
}

Duration round_trip_of(const Descriptor& socket) {
  const tcp_info connection = tcp_info_of(socket);
  return std::chrono::microseconds(std::min(connection.tcpi_min_rtt, connection.tcpi_rtt));
}

Duration silence_on(const Descriptor& socket) {
  return std::chrono::milliseconds(tcp_info_of(socket).tcpi_last_ack_recv);
}

Credentials credentials_of(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) return {false, false};
  return {peer.uid == geteuid(), peer.pid == getpid()};
}

bool wait_for(const Descriptor& socket, short events, Duration timeout) {
  pollfd watched{socket.get(), events, 0};
  return poll(&watched, 1,
              static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(timeout).count())) > 0;
}

bool send_all(const Descriptor& socket, std::string_view bytes, const Descriptor* attachment) {
  const Instant deadline = Clock::now() + 10s;
  while (!bytes.empty()) {
    iovec part{const_cast<char*>(bytes.data()), bytes.size()};
    msghdr message{};
    message.msg_iov = &part;
    message.msg_iovlen = 1;
    Control control{};
    if (attachment != nullptr) {
      message.msg_control = &control;
      message.msg_controllen = sizeof control;
      control = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS, attachment->get()};
    }
    const ssize_t sent = sendmsg(socket.get(), &message, MSG_NOSIGNAL);
    if (sent > 0) {
      bytes.remove_prefix(static_cast<size_t>(sent));
      attachment = nullptr;
    } else if ((errno != EAGAIN && errno != EINTR && errno != ETOOMANYREFS) ||
               Clock::now() > deadline) {
      return false;
    } else {
      wait_for(socket, POLLOUT, 100ms);
    }
  }
  return true;
}

bool receive_some(const Descriptor& socket, std::string& buffer, size_t most_bytes,
                  Descriptor* attachment) {
  std::array<char, 16384> arrived;
  iovec part{arrived.data(), std::min(arrived.size(), most_bytes)};
  msghdr message{};
  message.msg_iov = &part;
  message.msg_iovlen = 1;
  Control control{};
  if (attachment != nullptr) {
    message.msg_control = &control;
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }
  ssize_t received = 0;
  int error_number = 0;
  Descriptor attached = Descriptor::try_open([&] {
    received = recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC);
    error_number = errno;
    const bool has_one =
        received > 0 && control.type == SCM_RIGHTS && control.length == CMSG_LEN(sizeof(int));
    return has_one ? control.descriptor : -1;
  });
  if (received <= 0) return received < 0 && (error_number == EAGAIN || error_number == EINTR);
  if (attachment != nullptr) {
    if ((message.msg_flags & MSG_CTRUNC) != 0) fail_system(EMFILE, "receive the shared memory");
    if (attached) *attachment = std::move(attached);
  }
  buffer.append(arrived.data(), static_cast<size_t>(received));
  return true;
}

}  // namespace hccl4py::engine
