// One communicator's use of a Network.
#pragma once

#include <memory>
#include <vector>

#include "transport/net/network.h"
#include "transport/topology.h"

namespace hccl4py::engine {

class NetworkTransport final : public Transport {
 public:
  // `nodes` maps ranks to nodes.
  NetworkTransport(std::shared_ptr<Network> network, uint64_t channel, const Topology& topology,
                   std::span<const Node> nodes);
  ~NetworkTransport() override;

  // A link begins with a hello, which makes the connection, and so lets a death show as its end.
  // This call makes the first links, so that init finds a blocked path.
  void connect_eagerly();
  std::vector<Rank> unreached();
  // Set if one of those connections has failed.
  std::optional<Error> refusal();

  // A stalled rank asks the awaited peer for the peer's own chain of waits. Returns the peer's
  // latest answer, if the answer came after `since`. Only one question is ever under way.
  std::string ask(Rank peer, Instant since);
  // Sends `bytes` to every peer that has asked.
  void answer(std::string_view bytes);

  Link& link(Rank peer, LinkKind kind) override;
  void poll() override;
  void flush() override {}
  void before_sleep(Sleep& sleep) override;
  void before_blocking(Rank awaited, WakeSource& source) override;
  void announce(const Error& error) override;
  std::optional<Error> announcement() override;
  PeerState state_of(Rank peer) override;
  bool has_ended(Rank peer);
  Status status(Rank peer) override;
  void publish(const Status& status) override;

 private:
  class Queue;

  std::vector<Rank> eager_peers() const;
  // To the peers that this rank is connected to. Needs the network's mutex.
  void warn_of_unreceived() const;
  void tell_contacts(Packet packet, std::span<const std::byte> payload = {},
                     bool must_arrive = false);
  // Needs the network's mutex.
  std::optional<Error> forgery() const;

  std::shared_ptr<Network> network_;
  uint64_t channel_id_;
  Channel* channel_;
  std::vector<Node> nodes_;
  const Topology& topology_;
  std::vector<std::unique_ptr<Queue>> queues_;  // By rank, then kind.
  Status published_;
  bool has_announced_ = false;
};

}  // namespace hccl4py::engine
