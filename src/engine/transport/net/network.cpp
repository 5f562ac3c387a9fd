#include "transport/net/network.h"

#include <sched.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "runtime/progress_thread.h"
#include "support/hmac.h"
#include "transport/net/module_loader.h"

namespace hccl4py::engine {
namespace {

// A process that exits may lose the bytes that its kernel has not transmitted yet. Less than TCP's
// first window leaves at once; with more under way, a message needs a receipt.
constexpr size_t kMostBytesWithoutReceipt = size_t{12} * 1024;

// A dead node's last messages may be behind the news of its death, if they had to be sent again.
constexpr Duration kLastMessagesTime = 1s;
// Closing cannot be interrupted, so it gives up on a node that confirms nothing for this long.
constexpr Duration kLongestClose = 30s;
// The service thread takes over the wire when no call has used it for this long.
constexpr Duration kServiceInterval = 20ms;

uint64_t public_number_of(const Digest& token) {
  const Mac mac = hmac({reinterpret_cast<const char*>(&token), sizeof token}, "network");
  uint64_t number = 0;
  std::memcpy(&number, mac.data(), sizeof number);
  return number;
}

}  // namespace

Network::Network(Node self, const Digest& token, bool encrypts, const Interface& interface)
    : encrypts_(encrypts),
      lifelines_(interface.address),
      wire_(
          open_wire({interface.name.c_str(), interface.address.get(), self, public_number_of(token),
                     std::as_bytes(std::span(&token, encrypts ? 1 : 0)), pool_},
                    *this)) {}

Network::~Network() {
  try {
    await_last_receipts();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is closing anyway.
  }
  service_.reset();
  wire_.reset();
}

void Network::learn_addresses(std::vector<std::string> addresses) {
  for (std::string& address : addresses) {
    lifelines_.learn_address(address);
    address.erase(0, Lifelines::kAddressBytes);
  }
  peers_.resize(addresses.size());
  impersonated_.reserve(addresses.size());  // So that on_forged cannot throw.
  wire_->learn_addresses(std::move(addresses));
  const std::lock_guard lock(mutex_);
  service_.emplace([this] { return serve(); });
}

std::string Network::describe() const {
  const std::string transports = wire_->transports();
  return transports.empty() ? "" : transports + (encrypts_ ? ", encrypted" : ", not encrypted");
}

void Network::close_channel(uint64_t id) {
  channels_.erase(id);
  closed_.insert(id);
}

uint64_t Network::send(Node to, Packet packet, std::span<const std::byte> payload) {
  const Peer& peer = peers_[to];
  const uint64_t mark = peer.sent_bytes + sizeof packet + payload.size();
  if (packet.kind == Packet::kMessage && mark - peer.receipted_bytes >= kMostBytesWithoutReceipt)
    packet.wants_receipt = 1;
  note_caller();
  transmit(to, packet, payload);
  return packet.wants_receipt != 0 ? mark : 0;
}

void Network::transmit(Node to, Packet packet, std::span<const std::byte> payload) {
  Peer& peer = peers_[to];
  if (peer.sent_bytes == 0) lifelines_.watch(to);
  peer.sent_bytes += sizeof packet + payload.size();
  if (std::exchange(peer.is_owed_receipt, false)) peer.receipts_end = peer.sent_bytes;
  packet.received_bytes = peer.received_bytes;
  // A send to a node that has gone would fail, and discard what has not been read from that node.
  if (!peer.is_broken && !lifelines_.death_of(to))
    wire_->send(to, std::bit_cast<Wire::Prefix>(packet), payload);
}

void Network::send_note(uint64_t channel, Node to, std::string_view note) {
  send(to, {.kind = Packet::kNote, .channel = channel}, std::as_bytes(std::span(note)));
}

void Network::send_receipts() {
  for (const Node node : owed_receipts_) {
    if (peers_[node].is_owed_receipt) transmit(node, {.kind = Packet::kReceipt}, {});
  }
  owed_receipts_.clear();
}

void Network::send_last(Node to, Packet packet) {
  packet.wants_receipt = 1;
  peers_[to].last_mark = send(to, packet);
}

// A node that is stopped takes nothing from its socket, and leaving must not wait for that node.
void Network::finish_sending() {
  const Instant end = Clock::now() + 50ms;
  for (Node node = 0; node < peers_.size(); ++node) {
    for (; unsent_bytes(node) != 0 && Clock::now() < end; sched_yield()) progress();
  }
}

uint64_t Network::awaited_bytes() const {
  uint64_t bytes = 0;
  for (Node node = 0; node < peers_.size(); ++node) {
    const Peer& peer = peers_[node];
    if (!has_receipt(node, peer.last_mark) && !peer.is_broken && !peer.is_abandoned &&
        !lifelines_.death_of(node))
      bytes += peer.last_mark - peer.receipted_bytes;
  }
  return bytes;
}

void Network::await_last_receipts() {
  uint64_t least = UINT64_MAX;
  for (Instant moved_at;;) {
    std::unique_lock lock(mutex_);
    const uint64_t bytes = awaited_bytes();
    if (bytes == 0) return;
    if (bytes < std::exchange(least, bytes)) moved_at = Clock::now();
    progress();
    lock.unlock();
    const Duration waited = Clock::now() - moved_at;
    if (waited > kLongestClose) {
      return warn(
          concat("closed a communicator whose last messages another machine had not confirmed for ",
                 whole_seconds(waited), " s"));
    }
    std::this_thread::sleep_for(std::clamp<Duration>(waited / 4, 100us, 10ms));
  }
}

void Network::progress(int most_turns) {
  note_caller();
  take_turns(most_turns);
}

void Network::take_turns(int most_turns) {
  int turns = 0;
  while (turns < most_turns && wire_->progress()) ++turns;
  for (const auto& [node, packet] : std::exchange(replies_, {})) transmit(node, packet, {});
  // What was taken off the wire may be for another channel, whose stream would sleep through it.
  if (turns != 0 && std::exchange(is_armed_, false)) ProgressThread::instance().wake();
}

// A call may take the event that the service thread is waiting for, so that thread must look again.
void Network::note_caller() {
  has_caller_ = true;
  if (std::exchange(is_service_asleep_, false)) service_->wake();
}

ServiceThread::Pause Network::serve() noexcept {
  const std::lock_guard lock(mutex_);
  ServiceThread::Pause pause{{lifelines_.descriptor(), -1}, kServiceInterval};
  is_service_asleep_ = false;
  try {
    lifelines_.progress();
    const bool takes_over = !std::exchange(has_caller_, false);
    if (takes_over) take_turns(8);
    send_receipts();
    if (!takes_over) return pause;
    pause.descriptors[1] = wire_->arm();
    if (pause.descriptors[1] < 0) return {pause.descriptors, 0s};
    is_service_asleep_ = true;
    pause.longest =
        lifelines_.has_retries() ? std::optional(Lifelines::kRetryInterval) : std::nullopt;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is tried again.
  }
  return pause;
}

bool Network::is_lost(Node node) const {
  const std::optional<Instant> death = lifelines_.death_of(node);
  return peers_[node].is_broken || (death && Clock::now() - *death > kLastMessagesTime);
}

void Network::on_forged(Node node) noexcept {
  if (!std::exchange(peers_[node].is_broken, true)) impersonated_.push_back(node);
}

void Network::on_message(Node from, const Wire::Prefix& prefix, Buffer payload) {
  const auto packet = std::bit_cast<Packet>(prefix);
  Peer& peer = peers_[from];
  if (packet.received_bytes > peer.sent_bytes) fail_corrupt(from);
  peer.receipted_bytes = packet.received_bytes;
  peer.received_bytes += sizeof packet + payload.bytes().size();
  // A message's receipt is put off until the call ends, since any reply would carry the receipt.
  if (packet.wants_receipt != 0 && packet.kind != Packet::kMessage) {
    replies_.emplace_back(from, Packet{.kind = Packet::kReceipt});
  } else if (packet.wants_receipt != 0 && !std::exchange(peer.is_owed_receipt, true)) {
    owed_receipts_.push_back(from);
  }
  if (packet.kind == Packet::kReceipt) return;
  if (!closed_.contains(packet.channel)) {
    channel(packet.channel).deliver(from, packet, std::move(payload));
  } else if (packet.kind == Packet::kHello) {
    replies_.emplace_back(from, Packet{.kind = Packet::kGoodbye, .channel = packet.channel});
  }
}

}  // namespace hccl4py::engine
