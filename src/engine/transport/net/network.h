// The transport between machines. A communicator and its sub-communicators share one Network, each
// with a channel of its own, so making a sub-communicator opens no port and needs no message.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "support/digest.h"
#include "support/process.h"
#include "support/socket_address.h"
#include "transport/net/presence.h"
#include "transport/net/wire.h"
#include "transport/transport.h"

namespace hccl4py::engine {

// A node is a rank of the communicator that made the network.
using Node = uint32_t;

// Unacknowledged messages on each link, which bounds what a slow receiver must hold.
inline constexpr size_t kWindow = 16;
inline constexpr size_t kLargestMessageBytes = size_t{128} * 1024;

struct Packet {
  enum Kind : uint8_t { kMessage, kAck, kStatus, kFailure, kGoodbye, kHello, kQuestion, kNote };

  uint64_t key;  // From the root info's token; a message without it is dropped.
  uint64_t channel;
  Header header;
  // kMessage: its place on the link. kStatus: the awaited rank. kFailure: the code.
  uint64_t number;
  // How many of the receiver's messages on this link the sender has finished with.
  uint64_t consumed;
  Node from;
  Kind kind;
  uint8_t link_kind;
  uint8_t wants_ack;
  uint8_t is_blocked;  // Of kStatus, as is `culprit`.
  uint32_t collectives;
  Rank culprit;
};

// What a channel knows of one node.
struct Remote {
  struct Slot {
    uint64_t number = 0;
    Header header{};
    bool wants_ack = false;
    std::vector<std::byte> payload;
  };
  struct LinkState {
    std::array<Slot, kWindow> inbox;
    uint64_t consumed = 0;
    uint64_t acknowledged = 0;
    uint64_t released = 0;
    std::deque<bool> in_flight;  // For the messages after `released`.
  };

  std::array<LinkState, kLinkKinds> links;
  size_t unsent = 0;
  size_t unsent_acks = 0;
  Status status;
  bool has_left = false;
  bool has_said_hello = false;
  // Beside the links, each node has one note, which its next replaces, and may ask for the
  // other's.
  std::string note;
  Instant note_came_at;
  bool has_asked = false;
  bool has_been_asked = false;
};

struct Channel {
  std::map<Node, Remote> remotes;  // Those that have been in contact.
  std::optional<Error> failure;
};

// All calls but probe need mutex(), and so does every Channel.
class Network final : Wire::Listener {
 public:
  // Loads the network module, or fails with NOT_SUPPORT.
  Network(Node self, size_t nodes, const Digest& token, const std::string& interface,
          const SocketAddress& address);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  std::mutex& mutex() { return mutex_; }
  std::string address() { return port_.address() + wire_->address(); }
  void learn_addresses(std::vector<std::string> addresses);
  Presence probe(Node node, Duration timeout) const {
    return probe_presence(ports_[node], timeout);
  }
  std::string ip_of(Node node) const { return machine_of(ports_[node]); }

  // Messages for a channel that this node has not opened yet are kept for it.
  std::shared_ptr<Channel> channel(uint64_t id);
  void close_channel(uint64_t id);

  // A payload with an `owner` must stay there until released. Any other is copied, unless it is
  // in the ping-pong buffer.
  void send(const std::shared_ptr<Channel>& channel, Node to, Packet packet,
            std::span<const std::byte> payload, std::shared_ptr<const void> owner = nullptr,
            std::vector<std::byte> buffer = {});
  void send_note(const std::shared_ptr<Channel>& channel, uint64_t id, Node to,
                 std::string_view note);
  // Each turn is a system call, and the last one usually finds nothing.
  void progress(int most_turns = 8);
  // Sees what is unsent on its way, though nobody may call progress again.
  void finish_sending();
  // Closing a connection can discard what is still on its way. If there is any such thing now, the
  // destructor will wait for it.
  void deliver_before_closing() { must_deliver_ = must_deliver_ || !is_delivered(); }
  void abandon_machine_of(Node node) { abandoned_.insert(node); }
  int arm() {
    is_armed_ = true;
    return wire_->arm();
  }
  int arm_for_waiter() { return wire_->arm(); }
  bool is_in_contact(Node node) const { return wire_->is_in_contact(node); }
  bool is_lost(Node node) const { return lost_[node]; }

  // Payload buffers are reused, newest first, so that they stay in the cache.
  void recycle(std::vector<std::byte>&& payload);
  std::vector<std::byte> spare_payload();
  bool is_backed_up() const { return unsent_ >= kWindow / 4; }

 private:
  struct Sending;

  void on_message(std::span<const std::byte> prefix,
                  std::span<const std::byte> payload) noexcept override;
  void on_sent(void* cookie) noexcept override;
  void on_lost(Node node) noexcept override { lost_[node] = true; }
  bool is_delivered();
  void await_delivery();
  void deliver(Channel& channel, const Packet& packet, std::span<const std::byte> payload);

  std::mutex mutex_;
  Node self_;
  uint64_t key_;
  PresencePort port_;
  std::vector<std::string> ports_;
  std::vector<bool> lost_;
  std::unordered_set<Node> abandoned_;
  std::vector<std::pair<uint64_t, Node>> unanswered_;  // Hellos on channels that have been closed.
  std::unordered_map<uint64_t, std::shared_ptr<Channel>> channels_;
  std::unordered_set<uint64_t> closed_;
  std::vector<std::vector<std::byte>> spare_payloads_;
  size_t unsent_ = 0;
  bool is_armed_ = false;  // The progress thread may be asleep on the wire.
  bool needs_flusher_ = false;
  bool must_deliver_ = false;
  std::thread flusher_;
  std::unique_ptr<Wire> wire_;
  std::optional<ForkHook> fork_hook_;
};

}  // namespace hccl4py::engine
