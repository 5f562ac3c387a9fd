// One rank's connections to all the others, whichever transport each needs.
#pragma once

#include <memory>
#include <vector>

#include "transport/net/network_transport.h"
#include "transport/sender.h"
#include "transport/shm/shared_memory.h"

namespace hccl4py::engine {

class Mesh {
 public:
  // `remote` is null when all ranks are on this machine.
  Mesh(std::shared_ptr<const Topology> topology, const std::shared_ptr<const Segment>& segment,
       const PeerAccess& access, std::unique_ptr<NetworkTransport> remote);

  const Topology& topology() const { return *topology_; }
  const std::shared_ptr<const Segment>& segment() const { return local_.segment(); }
  // Null when all ranks are on this machine.
  NetworkTransport* remote() { return remote_.get(); }
  const PeerAccess& access() const { return local_.access(); }
  Link& link(Rank peer, LinkKind kind) { return links_[static_cast<size_t>(kind)][peer]; }
  Links& links(LinkKind kind) { return links_[static_cast<size_t>(kind)]; }
  Sender& sender(LinkKind kind) { return senders_[static_cast<size_t>(kind)]; }

  void wake_waiters() { local_.wake_waiters(); }
  void publish_core() { local_.publish_core(); }
  bool last_ran_on(Rank peer, int core) const {
    return topology_->is_local(peer) && local_.core_of(peer) == core;
  }
  // For twins. Other machines are not told, since that would cost a message for each call.
  void publish_finished_on_chip(uint32_t collective) {
    local_.publish_finished_on_chip(collective);
  }
  bool has_finished_on_chip(Rank peer, uint32_t collective) const {
    return topology_->is_local(peer) &&
           static_cast<int32_t>(local_.finished_on_chip(peer) - collective) >= 0;
  }

  // These are Transport's calls, for all peers at once.
  void poll() {
    each([](auto& transport) { transport.poll(); });
  }
  void flush() {
    each([](auto& transport) { transport.flush(); });
  }
  void before_sleep(Sleep& sleep) {
    each([&](auto& transport) { transport.before_sleep(sleep); });
  }
  void before_blocking(Rank awaited, WakeSource& source) {
    (awaited == kNoRank ? local_ : route(awaited)).before_blocking(awaited, source);
    source.needs_polling = remote_ != nullptr;
  }
  void announce(const Error& error) {
    each([&](auto& transport) { transport.announce(error); });
  }
  void publish(const Status& status) {
    each([&](auto& transport) { transport.publish(status); });
  }
  void throw_announcement() {
    each([](auto& transport) { throw_if(transport.announcement()); });
  }
  PeerState state_of(Rank peer) { return route(peer).state_of(peer); }
  // Unlike state_of, it does not take a broken connection for the peer's end.
  bool has_ended(Rank peer) {
    return topology_->is_local(peer) ? local_.state_of(peer) != PeerState::kPresent
                                     : remote_->has_ended(peer);
  }
  Status status(Rank peer) { return route(peer).status(peer); }

 private:
  template <class Action>
  void each(const Action& action) {
    action(local_);
    if (remote_) [[unlikely]]
      action(*remote_);
  }

  Links make_links(LinkKind kind);
  Sender make_sender(const std::shared_ptr<const Segment>& segment, LinkKind kind);
  Transport& route(Rank peer) {
    return topology_->is_local(peer) ? static_cast<Transport&>(local_) : *remote_;
  }

  std::shared_ptr<const Topology> topology_;
  SharedMemoryTransport local_;
  std::unique_ptr<NetworkTransport> remote_;
  std::array<Links, kLinkKinds> links_;
  std::array<Sender, kLinkKinds - 1> senders_;  // kMatching sends only inline.
};

}  // namespace hccl4py::engine
