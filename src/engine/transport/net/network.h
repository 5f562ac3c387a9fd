// The transport between machines. A communicator and its sub-communicators share one Network, each
// with a channel of its own, so making a sub-communicator opens no port and needs no message.
//
// Whoever is in a call drives the wire. At other times the network's own thread does, so a node
// takes what it is sent, and gives *receipts* for it, even while its program computes.
#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "sockets/interface.h"
#include "support/digest.h"
#include "transport/net/channel.h"
#include "transport/net/lifelines.h"
#include "transport/net/service_thread.h"

namespace hccl4py::engine {

// After learn_addresses, every call needs mutex(), and so does every Channel.
class Network final : Wire::Listener {
 public:
  // Loads the network module, or fails with NOT_SUPPORT.
  Network(Node self, const Digest& token, bool encrypts, const Interface& interface);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  std::mutex& mutex() { return mutex_; }
  std::string address() { return lifelines_.address() + wire_->address(); }
  void learn_addresses(std::vector<std::string> addresses);
  std::string ip_of(Node node) const { return lifelines_.ip_of(node); }
  // Such as "tcp on eth0, encrypted"; empty before the first connection.
  std::string describe() const;

  // Messages for a channel that this node has not opened yet are kept for it.
  Channel& channel(uint64_t id) { return channels_[id]; }
  void close_channel(uint64_t id);

  // A *mark* is a position in the bytes sent to a node. This returns the mark that the node's
  // receipt must reach before the process may exit, or 0.
  uint64_t send(Node to, Packet packet, std::span<const std::byte> payload = {});
  void send_note(uint64_t channel, Node to, std::string_view note);
  bool has_receipt(Node node, uint64_t mark) const { return peers_[node].receipted_bytes >= mark; }
  // Sends the receipts that other nodes have asked for.
  void send_receipts();
  // Closing a connection can discard what is on its way. So this asks for a receipt for everything
  // up to this packet, and the destructor waits for that receipt.
  void send_last(Node to, Packet packet);
  // The job goes on without the node, so the destructor must not wait for its receipt.
  void abandon(Node node) { peers_[node].is_abandoned = true; }
  uint64_t sent_bytes(Node node) const { return peers_[node].sent_bytes; }
  // Whether all up to the mark has left the process, and so have the receipts for the node.
  bool has_sent(Node node, uint64_t mark) const {
    return sent_bytes(node) - unsent_bytes(node) >= std::max(mark, peers_[node].receipts_end);
  }
  size_t unsent_bytes(Node node) const { return is_lost(node) ? 0 : wire_->unsent_bytes(node); }
  // Gives what is unsent a moment to leave, since the process may be about to exit.
  void finish_sending();

  // Each turn is a system call, and the last one usually finds nothing.
  void progress(int most_turns = 8);
  int arm() {
    is_armed_ = true;
    return wire_->arm();
  }
  int arm_for_waiter() { return wire_->arm(); }

  bool is_in_contact(Node node) const { return wire_->is_in_contact(node); }
  // No more messages will come: the node has died, or the connection to it has broken.
  bool is_lost(Node node) const;
  // The node's kernel has said that the process is gone. Known only of nodes that have been sent
  // to.
  bool has_ended(Node node) const { return lifelines_.is_refused(node); }
  Duration silence_of(Node node) const { return lifelines_.silence_of(node); }
  // The nodes in whose name a message came that failed authentication.
  std::span<const Node> impersonated() const { return impersonated_; }

 private:
  // The counts are of prefixes and payloads, over all channels.
  struct Peer {
    uint64_t sent_bytes = 0;
    uint64_t receipted_bytes = 0;
    uint64_t last_mark = 0;     // Of send_last.
    uint64_t receipts_end = 0;  // The mark of the last receipt that was sent to the node.
    uint64_t received_bytes = 0;
    bool is_owed_receipt = false;
    bool is_broken = false;
    bool is_abandoned = false;
  };

  void on_message(Node from, const Wire::Prefix& prefix, Buffer payload) override;
  void on_broken(Node node) noexcept override { peers_[node].is_broken = true; }
  void on_forged(Node node) noexcept override;

  void transmit(Node to, Packet packet, std::span<const std::byte> payload);
  void take_turns(int most_turns);
  void note_caller();
  ServiceThread::Pause serve() noexcept;
  uint64_t awaited_bytes() const;  // The bytes whose receipts the destructor waits for.
  void await_last_receipts();

  std::mutex mutex_;
  const bool encrypts_;
  Lifelines lifelines_;  // Its port closes last, when all has been sent.
  BufferPool pool_;
  std::vector<Peer> peers_;
  std::vector<Node> owed_receipts_;
  std::vector<Node> impersonated_;
  std::vector<std::pair<Node, Packet>> replies_;  // The wire cannot send while it delivers.
  std::unordered_map<uint64_t, Channel> channels_;
  std::unordered_set<uint64_t> closed_;
  bool is_armed_ = false;    // The progress thread may be asleep on the wire.
  bool has_caller_ = false;  // A call has used the wire since the service thread's last look.
  bool is_service_asleep_ = false;  // The service thread will not look again by itself.
  std::unique_ptr<Wire> wire_;
  std::optional<ServiceThread> service_;
};

}  // namespace hccl4py::engine
