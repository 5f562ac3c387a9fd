#include "transport/net/presence.h"

#include <netinet/in.h>
#include <poll.h>

#include <cstring>

#include "sockets/interface.h"
#include "sockets/socket.h"
#include "support/error.h"

namespace hccl4py::engine {
namespace {

SocketAddress parse(std::string_view bytes) {
  SocketAddress address;
  bytes.copy(reinterpret_cast<char*>(&address.storage), sizeof address.storage);
  address.length = address.family() == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
  return address;
}

// Both families keep the port in the same place.
SocketAddress without_port(SocketAddress address) {
  reinterpret_cast<sockaddr_in&>(address.storage).sin_port = 0;
  return address;
}

}  // namespace

PresencePort::PresencePort(const SocketAddress& interface)
    : listener_(try_listen(without_port(interface))) {
  if (!listener_) fail_system(EADDRINUSE, "listen on a socket");
}

std::string PresencePort::address() const {
  const SocketAddress bound = address_of(listener_);
  return {reinterpret_cast<const char*>(&bound.storage), kAddressBytes};
}

Presence probe_presence(std::string_view address, Duration timeout) {
  const SocketAddress target = parse(address);
  const Descriptor probe = Descriptor::open("open a socket", [&] {
    return socket(target.family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  });
  // A firewall's ICMP message looks like a refusal too, but then shows in the error queue.
  const int yes = 1;
  const bool is_v6 = target.family() == AF_INET6;
  setsockopt(probe.get(), is_v6 ? IPPROTO_IPV6 : IPPROTO_IP, is_v6 ? IPV6_RECVERR : IP_RECVERR,
             &yes, sizeof yes);
  if ((connect(probe.get(), target.get(), target.length) != 0 && errno != EINPROGRESS) ||
      !wait_for(probe, POLLOUT, timeout))
    return Presence::kSilent;
  const int error_number = finish_connection(probe);
  if (error_number == 0) return Presence::kAlive;
  msghdr notice{};
  return error_number == ECONNREFUSED && recvmsg(probe.get(), &notice, MSG_ERRQUEUE) < 0
             ? Presence::kEnded
             : Presence::kSilent;
}

std::string machine_of(std::string_view address) { return ip_text(parse(address)); }

bool leads_to(int socket, std::string_view address) {
  const SocketAddress machine = without_port(parse(address));
  SocketAddress peer;
  peer.length = sizeof peer.storage;
  if (getpeername(socket, peer.get(), &peer.length) != 0) return false;
  peer = without_port(peer);
  return std::memcmp(peer.get(), machine.get(), machine.length) == 0;
}

}  // namespace hccl4py::engine
