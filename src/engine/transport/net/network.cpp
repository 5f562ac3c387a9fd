#include "transport/net/network.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "runtime/progress_thread.h"
#include "support/settings.h"
#include "transport/net/module_loader.h"

namespace hccl4py::engine {

static_assert(std::has_unique_object_representations_v<Packet>);

// Time for several of TCP's retransmissions.
constexpr Duration kLongestDelivery = 30s;

// Owned by the wire from send until on_sent.
struct Network::Sending {
  Packet packet;
  std::shared_ptr<Channel> channel;
  Node to;
  std::shared_ptr<const void> owner;
  std::vector<std::byte> copy;
};

Network::Network(Node self, size_t nodes, const Digest& token, const std::string& interface,
                 const SocketAddress& address)
    : self_(self),
      key_(Digest(token).add("network").words[0]),
      port_(address),
      lost_(nodes),
      wire_(open_wire(
          {interface.c_str(), address.get(), sizeof(Packet) + kLargestMessageBytes, self, key_},
          *this)) {
  spare_payloads_.reserve(2 * kWindow);  // So that recycle cannot throw.
  // A forked child that held the connections open would hide this process's death.
  fork_hook_.emplace([this] {
    for (const int socket : wire_->sockets()) close(socket);
  });
}

Network::~Network() {
  {
    const std::lock_guard lock(mutex_);
    needs_flusher_ = false;
  }
  if (flusher_.joinable()) flusher_.join();
  if (must_deliver_) await_delivery();
  fork_hook_.reset();
  wire_.reset();
}

void Network::learn_addresses(std::vector<std::string> addresses) {
  for (std::string& address : addresses) {
    ports_.push_back(address.substr(0, PresencePort::kAddressBytes));
    address.erase(0, PresencePort::kAddressBytes);
  }
  wire_->learn_addresses(std::move(addresses));
}

bool Network::is_delivered() {
  return std::ranges::all_of(wire_->delivering_sockets(), [&](int socket) {
    return std::ranges::any_of(abandoned_,
                               [&](Node node) { return leads_to(socket, ports_[node]); });
  });
}

void Network::await_delivery() {
  try {
    for (const Instant start = Clock::now(); !is_delivered(); wire_->progress()) {
      const Duration waited = Clock::now() - start;
      if (waited > kLongestDelivery) {
        return warn(
            concat("closed a communicator whose last messages had not reached another machine in ",
                   whole_seconds(waited), " s"));
      }
      std::this_thread::sleep_for(std::clamp<Duration>(waited / 4, 200us, 100ms));
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is closing anyway.
  }
}

std::shared_ptr<Channel> Network::channel(uint64_t id) {
  auto& found = channels_[id];
  if (!found) found = std::make_shared<Channel>();
  return found;
}

void Network::close_channel(uint64_t id) {
  channels_.erase(id);
  closed_.insert(id);
}

void Network::send(const std::shared_ptr<Channel>& channel, Node to, Packet packet,
                   std::span<const std::byte> payload, std::shared_ptr<const void> owner,
                   std::vector<std::byte> buffer) {
  packet.key = key_;
  packet.from = self_;
  auto sending =
      std::make_unique<Sending>(Sending{packet, channel, to, std::move(owner), std::move(buffer)});
  if (!sending->owner && sending->copy.empty()) {
    sending->copy.assign(payload.begin(), payload.end());
    payload = sending->copy;
  }
  Remote& remote = channel->remotes[to];
  if (packet.kind == Packet::kMessage) remote.links[packet.link_kind].in_flight.push_back(true);
  if (packet.kind == Packet::kAck) ++remote.unsent_acks;
  ++remote.unsent;
  ++unsent_;
  const auto prefix = std::as_bytes(std::span(&sending->packet, 1));
  if (lost_[to]) return on_sent(sending.release());
  wire_->send(to, prefix, payload, sending.release());
}

void Network::send_note(const std::shared_ptr<Channel>& channel, uint64_t id, Node to,
                        std::string_view note) {
  Packet packet{};
  packet.channel = id;
  packet.kind = Packet::kNote;
  send(channel, to, packet, std::as_bytes(std::span(note)));
}

void Network::progress(int most_turns) {
  int turns = 0;
  while (turns < most_turns && wire_->progress()) ++turns;
  for (const auto& [id, node] : std::exchange(unanswered_, {})) {
    Packet goodbye{};
    goodbye.channel = id;
    goodbye.kind = Packet::kGoodbye;
    send(std::make_shared<Channel>(), node, goodbye, {});
  }
  // What was taken off the wire may be for another channel, whose stream would sleep through it.
  if (turns != 0 && std::exchange(is_armed_, false)) ProgressThread::instance().wake();
}

// A peer that is late takes nothing from its socket, and leaving must not wait for it.
void Network::finish_sending() {
  for (const Instant end = Clock::now() + 50ms; unsent_ != 0 && Clock::now() < end; sched_yield())
    progress();
  if (unsent_ == 0 || std::exchange(needs_flusher_, true)) return;
  if (flusher_.joinable()) flusher_.join();
  flusher_ = start_thread("hccl4py-flusher", [this] {
    for (;; std::this_thread::sleep_for(10ms)) {
      const std::lock_guard lock(mutex_);
      progress();
      needs_flusher_ &= unsent_ != 0;
      if (!needs_flusher_) return;
    }
  });
}

void Network::on_sent(void* cookie) noexcept {
  const std::unique_ptr<Sending> sending(static_cast<Sending*>(cookie));
  Remote& remote = sending->channel->remotes[sending->to];
  if (sending->packet.kind == Packet::kAck) --remote.unsent_acks;
  --remote.unsent;
  --unsent_;
  if (sending->copy.size() > kInlineBytes) recycle(std::move(sending->copy));
  if (sending->packet.kind != Packet::kMessage) return;
  Remote::LinkState& link = remote.links[sending->packet.link_kind];
  link.in_flight[sending->packet.number - link.released - 1] = false;
  for (; !link.in_flight.empty() && !link.in_flight.front(); ++link.released)
    link.in_flight.pop_front();
}

void Network::on_message(std::span<const std::byte> prefix,
                         std::span<const std::byte> payload) noexcept {
  Packet packet{};
  if (prefix.size() != sizeof packet) return;
  std::memcpy(&packet, prefix.data(), sizeof packet);
  if (packet.key != key_ || packet.from >= lost_.size()) return;
  try {
    if (!closed_.contains(packet.channel)) {
      deliver(*channel(packet.channel), packet, payload);
    } else if (packet.kind == Packet::kHello) {
      unanswered_.emplace_back(packet.channel, packet.from);
    }
  } catch (const std::exception&) {
    lost_[packet.from] = true;  // With a message missing, nothing more from it can be trusted.
  }
}

void Network::deliver(Channel& channel, const Packet& packet, std::span<const std::byte> payload) {
  if (packet.link_kind >= kLinkKinds || payload.size() > kLargestMessageBytes)
    fail_corrupt(packet.from);
  Remote& remote = channel.remotes[packet.from];
  Remote::LinkState& link = remote.links[packet.link_kind];
  if (packet.consumed > link.released + link.in_flight.size()) fail_corrupt(packet.from);
  link.acknowledged = std::max(link.acknowledged, packet.consumed);
  switch (packet.kind) {
    case Packet::kMessage: {
      if (packet.number - link.consumed - 1 >= kWindow) fail_corrupt(packet.from);
      Remote::Slot& slot = link.inbox[packet.number % kWindow];
      if (slot.number == packet.number) fail_corrupt(packet.from);
      slot.payload = spare_payload();
      slot.payload.assign(payload.begin(), payload.end());
      slot.header = packet.header;
      slot.wants_ack = packet.wants_ack != 0;
      slot.number = packet.number;
      remote.status = {.last_call = packet.header, .collectives = packet.collectives};
      break;
    }
    case Packet::kStatus:
      remote.status = {packet.header, static_cast<Rank>(packet.number), packet.is_blocked != 0,
                       packet.collectives, packet.culprit};
      break;
    case Packet::kFailure:
      if (static_cast<HcclResult>(packet.number) == HCCL_SUCCESS) fail_corrupt(packet.from);
      if (!channel.failure) {
        channel.failure =
            Error::decode(static_cast<HcclResult>(packet.number),
                          {reinterpret_cast<const char*>(payload.data()), payload.size()});
      }
      break;
    case Packet::kGoodbye:
      remote.has_left = true;
      break;
    case Packet::kHello:
      remote.has_said_hello = true;
      break;
    case Packet::kQuestion:
      remote.has_asked = true;
      break;
    case Packet::kNote:
      remote.note.assign(reinterpret_cast<const char*>(payload.data()), payload.size());
      remote.note_came_at = Clock::now();
      remote.has_been_asked = false;
      break;
    case Packet::kAck:
      break;
  }
}

std::vector<std::byte> Network::spare_payload() {
  if (spare_payloads_.empty()) return {};
  std::vector<std::byte> payload = std::move(spare_payloads_.back());
  spare_payloads_.pop_back();
  return payload;
}

void Network::recycle(std::vector<std::byte>&& payload) {
  if (spare_payloads_.size() < 2 * kWindow) spare_payloads_.push_back(std::move(payload));
}

}  // namespace hccl4py::engine
