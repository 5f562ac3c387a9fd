// One communicator's use of a Network.
#pragma once

#include <memory>
#include <vector>

#include "transport/net/network.h"
#include "transport/topology.h"

namespace hccl4py::engine {

class NetworkTransport final : public Transport {
 public:
  // `nodes` maps ranks to nodes. `staging` owns the outboxes, which a send may outlive.
  NetworkTransport(std::shared_ptr<Network> network, uint64_t channel, const Topology& topology,
                   std::span<const Node> nodes, std::shared_ptr<const void> staging);
  ~NetworkTransport() override;

  // UCX connects lazily and only while both ends make progress. Greeting every peer at init finds
  // a blocked path then, and lets a later death show as a broken connection.
  void greet();
  std::vector<Rank> ungreeted();

  Link& link(Rank peer, Lane lane) override;
  void poll() override;
  void flush() override {}
  void before_nap(Nap& nap) override;
  void announce(const Error& error) override;
  std::optional<Error> announcement() override;
  Presence presence(Rank peer) override;
  Status status(Rank peer) override;
  void publish(const Status& status) override;

 private:
  class Queue;

  // Needs the network's mutex.
  void tell_all(Envelope envelope, std::span<const std::byte> payload = {});

  std::shared_ptr<Network> network_;
  uint64_t channel_id_;
  std::shared_ptr<Channel> channel_;
  std::vector<Node> nodes_;
  std::vector<Rank> remote_ranks_;
  std::shared_ptr<const void> staging_;
  std::vector<std::unique_ptr<Queue>> queues_;  // By rank, then lane.
  std::vector<Queue*> owing_;                   // Those whose peer waits for an acknowledgement.
  Status published_;
  bool has_announced_ = false;
};

}  // namespace hccl4py::engine
