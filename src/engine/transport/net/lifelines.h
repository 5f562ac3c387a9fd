// How a node learns that another has ended, whatever carries their messages.
//
// Each node keeps a TCP port open, on which it accepts nothing. A *lifeline* is a connection that
// waits in that port's queue, so the other kernel answers for a process that is busy or stopped.
// A node has ended once its kernel refuses a new connection. Silence proves nothing.
#pragma once

#include <optional>
#include <set>

#include "support/clock.h"
#include "support/process.h"
#include "support/socket_address.h"
#include "transport/net/wire.h"

namespace hccl4py::engine {

// Not thread-safe.
class Lifelines {
 public:
  static constexpr size_t kAddressBytes = sizeof(sockaddr_storage);
  static constexpr Duration kRetryInterval = 100ms;
  static constexpr std::chrono::seconds kProbeInterval = 1s;

  explicit Lifelines(const SocketAddress& interface);

  std::string address() const;
  // Called once for each node, in order.
  void learn_address(std::string_view address);
  std::string ip_of(Node node) const;

  // Begins the node's lifeline, which must not exist yet.
  void watch(Node node) { connect(node, lines_[node]); }
  bool is_refused(Node node) const { return lines_[node].refused_at.has_value(); }
  // A refusal counts here only if the node's machine has answered some lifeline, since a firewall
  // may refuse them all.
  std::optional<Instant> death_of(Node node) const {
    return is_refused(node) && answering_ips_.contains(ip_of(node)) ? lines_[node].refused_at
                                                                    : std::nullopt;
  }

  // For how long the node's machine has answered no probe; zero if it never has answered.
  Duration silence_of(Node node) const;

  // To be called when the descriptor is readable, and every kRetryInterval while it has retries.
  void progress();
  int descriptor() const { return events_.get(); }
  bool has_retries() const { return !retries_.empty(); }

 private:
  struct Line {
    SocketAddress address;
    Descriptor socket{};
    bool is_connected = false;
    std::optional<Instant> answered_at{};  // Not kept up while it is connected.
    Instant began_at{};
    std::optional<Instant> refused_at{};
  };

  void connect(Node node, Line& line);
  bool await(Node node, const Line& line, int operation);
  void on_event(Node node, Line& line);

  Descriptor listener_;
  Descriptor events_;  // An epoll set of the lines' sockets.
  std::vector<Line> lines_;
  std::set<Node> retries_;
  std::set<std::string> answering_ips_;
};

}  // namespace hccl4py::engine
