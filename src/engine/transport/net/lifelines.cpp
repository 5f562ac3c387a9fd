#include "transport/net/lifelines.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/epoll.h>

#include "sockets/interface.h"
#include "sockets/socket.h"
#include "support/error.h"

namespace hccl4py::engine {
namespace {

void set_option(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

}  // namespace

Lifelines::Lifelines(const SocketAddress& interface)
    : listener_(try_listen(with_port(interface, 0))),
      events_(Descriptor::open("make an epoll set", [] { return epoll_create1(EPOLL_CLOEXEC); })) {
  if (!listener_) fail_system(EADDRINUSE, "listen on a socket");
}

std::string Lifelines::address() const {
  const SocketAddress bound = address_of(listener_);
  return {reinterpret_cast<const char*>(&bound.storage), kAddressBytes};
}

void Lifelines::learn_address(std::string_view bytes) {
  SocketAddress address;
  bytes.copy(reinterpret_cast<char*>(&address.storage), kAddressBytes);
  address.length = address.family() == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
  lines_.push_back({address});
}

std::string Lifelines::ip_of(Node node) const { return ip_text(lines_[node].address); }

Duration Lifelines::silence_of(Node node) const {
  const Line& line = lines_[node];
  if (line.is_connected) return silence_on(line.socket);
  return line.answered_at && !line.refused_at ? Clock::now() - *line.answered_at : Duration::zero();
}

void Lifelines::connect(Node node, Line& line) {
  const int family = line.address.family();
  line.began_at = Clock::now();
  line.socket = Descriptor::try_open(
      [&] { return socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
  // A firewall's ICMP message looks like a refusal too, but then shows in the error queue.
  set_option(line.socket, family == AF_INET6 ? IPPROTO_IPV6 : IPPROTO_IP,
             family == AF_INET6 ? IPV6_RECVERR : IP_RECVERR, 1);
  // A probe draws a new reset if the first was lost. A line that gives up is simply made again.
  set_option(line.socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  for (const int name : {TCP_KEEPIDLE, TCP_KEEPINTVL})
    set_option(line.socket, IPPROTO_TCP, name, kProbeInterval.count());
  set_option(line.socket, IPPROTO_TCP, TCP_SYNCNT, 2);
  const bool has_begun =
      ::connect(line.socket.get(), line.address.get(), line.address.length) == 0 ||
      errno == EINPROGRESS;
  if (has_begun && await(node, line, EPOLL_CTL_ADD)) return;
  line.socket = {};
  retries_.insert(node);
}

bool Lifelines::await(Node node, const Line& line, int operation) {
  epoll_event event{line.is_connected ? EPOLLRDHUP : EPOLLOUT, {.u32 = node}};
  return epoll_ctl(events_.get(), operation, line.socket.get(), &event) == 0;
}

void Lifelines::on_event(Node node, Line& line) {
  const int error_number = line.is_connected ? ECONNRESET : finish_connection(line.socket);
  if (error_number == 0 || error_number == ECONNRESET) {
    line.answered_at = Clock::now() - silence_on(line.socket);
    answering_ips_.insert(ip_of(node));
  }
  if (error_number == 0) {
    line.is_connected = true;
    if (await(node, line, EPOLL_CTL_MOD)) return;
  }
  msghdr notice{};
  if (error_number == ECONNREFUSED && recvmsg(line.socket.get(), &notice, MSG_ERRQUEUE) < 0) {
    line.refused_at = Clock::now();
  } else {
    retries_.insert(node);
  }
  line.is_connected = false;
  // Closing would not remove a socket that a child holds until its exec.
  await(node, line, EPOLL_CTL_DEL);
  line.socket = {};
}

void Lifelines::progress() {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(events_.get(), events.data(), events.size(), 0);
  for (const epoll_event& event : std::span(events).first(std::max(count, 0)))
    on_event(event.data.u32, lines_[event.data.u32]);
  for (const Node node : std::exchange(retries_, {})) {
    if (Clock::now() - lines_[node].began_at < kRetryInterval) {
      retries_.insert(node);
    } else {
      connect(node, lines_[node]);
    }
  }
}

}  // namespace hccl4py::engine
