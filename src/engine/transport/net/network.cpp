#include "transport/net/network.h"

#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "runtime/progress_thread.h"
#include "support/clock.h"
#include "transport/net/ucx_loader.h"

namespace hccl4py::engine {

static_assert(std::has_unique_object_representations_v<Envelope>);

// Owned by the wire from send until on_sent.
struct Network::Sending {
  Envelope envelope;
  std::shared_ptr<Channel> channel;
  Node to;
  std::shared_ptr<const void> owner;
  std::vector<std::byte> copy;
};

Network::Network(Node self, size_t nodes, const Digest& token, const std::string& interface,
                 bool ipv6)
    : self_(self),
      key_(Digest(token).add("network").words[0]),
      lost_(nodes),
      wire_(
          open_ucx_wire({interface.c_str(), ipv6, sizeof(Envelope) + kLargestParcelBytes}, *this)) {
  spare_payloads_.reserve(2 * kWindow);  // So that recycle cannot throw.
}

Network::~Network() {
  {
    const std::lock_guard lock(mutex_);
    needs_courier_ = false;
  }
  if (courier_.joinable()) courier_.join();
  wire_.reset();
}

void Network::withhold_from_children() {
  // UCX may close a socket, and its number then come to mean something else.
  const auto inode_of = [](int descriptor) {
    struct stat status{};
    return fstat(descriptor, &status) == 0 ? status.st_ino : 0;
  };
  std::vector<std::pair<int, ino_t>> sockets;
  for (const int socket : wire_->sockets()) sockets.emplace_back(socket, inode_of(socket));
  fork_hook_.emplace([=] {
    for (const auto& [socket, inode] : sockets) {
      if (inode_of(socket) == inode) close(socket);
    }
  });
}

void Network::connect(Node node, std::string_view address) {
  try {
    wire_->connect(node, address);
  } catch (const std::runtime_error& error) {
    fail(HCCL_E_NETWORK, "rank ", self_, " cannot reach rank ", node, ": ", error.what());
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

void Network::send(const std::shared_ptr<Channel>& channel, Node to, Envelope envelope,
                   std::span<const std::byte> payload, std::shared_ptr<const void> owner,
                   std::vector<std::byte> shuttle) {
  envelope.key = key_;
  envelope.from = self_;
  auto sending = std::make_unique<Sending>(
      Sending{envelope, channel, to, std::move(owner), std::move(shuttle)});
  if (!sending->owner && sending->copy.empty()) {
    sending->copy.assign(payload.begin(), payload.end());
    payload = sending->copy;
  }
  Remote& remote = channel->remotes[to];
  if (envelope.kind == Envelope::kParcel) remote.lanes[envelope.lane].in_flight.push_back(true);
  ++remote.unsent;
  ++unsent_;
  const auto header = std::as_bytes(std::span(&sending->envelope, 1));
  if (lost_[to]) return on_sent(sending.release());
  wire_->send(to, header, payload, sending.release());
}

void Network::progress() {
  int turns = 0;
  while (turns < 8 && wire_->progress()) ++turns;
  // What was taken off the wire may be for another channel, whose stream would sleep through it.
  if (turns != 0 && std::exchange(is_armed_, false)) Background::instance().wake();
}

// A peer that is late takes nothing from its socket, and leaving must not wait for it.
void Network::finish_sending() {
  for (const Instant end = Clock::now() + 50ms; unsent_ != 0 && Clock::now() < end; sched_yield())
    progress();
  if (unsent_ == 0 || std::exchange(needs_courier_, true)) return;
  if (courier_.joinable()) courier_.join();
  courier_ = start_thread("hccl4py-courier", [this] {
    for (;; std::this_thread::sleep_for(10ms)) {
      const std::lock_guard lock(mutex_);
      progress();
      needs_courier_ &= unsent_ != 0;
      if (!needs_courier_) return;
    }
  });
}

void Network::on_sent(void* cookie) noexcept {
  const std::unique_ptr<Sending> sending(static_cast<Sending*>(cookie));
  Remote& remote = sending->channel->remotes[sending->to];
  --remote.unsent;
  --unsent_;
  if (sending->copy.size() > kInlineBytes) recycle(std::move(sending->copy));
  if (sending->envelope.kind != Envelope::kParcel) return;
  Remote::LaneState& lane = remote.lanes[sending->envelope.lane];
  lane.in_flight[sending->envelope.number - lane.released - 1] = false;
  for (; !lane.in_flight.empty() && !lane.in_flight.front(); ++lane.released)
    lane.in_flight.pop_front();
}

void Network::on_message(std::span<const std::byte> header,
                         std::span<const std::byte> payload) noexcept {
  Envelope envelope{};
  if (header.size() != sizeof envelope) return;
  std::memcpy(&envelope, header.data(), sizeof envelope);
  if (envelope.key != key_ || envelope.from >= lost_.size() || closed_.contains(envelope.channel))
    return;
  try {
    deliver(*channel(envelope.channel), envelope, payload);
  } catch (const std::exception&) {
    lost_[envelope.from] = true;  // With a message missing, nothing more from it can be trusted.
  }
}

void Network::deliver(Channel& channel, const Envelope& envelope,
                      std::span<const std::byte> payload) {
  if (envelope.lane >= kLanes || payload.size() > kLargestParcelBytes) fail_corrupt(envelope.from);
  Remote& remote = channel.remotes[envelope.from];
  Remote::LaneState& lane = remote.lanes[envelope.lane];
  if (envelope.consumed > lane.released + lane.in_flight.size()) fail_corrupt(envelope.from);
  lane.acknowledged = std::max(lane.acknowledged, envelope.consumed);
  switch (envelope.kind) {
    case Envelope::kParcel: {
      if (envelope.number - lane.consumed - 1 >= kWindow) fail_corrupt(envelope.from);
      Remote::Slot& slot = lane.inbox[envelope.number % kWindow];
      if (slot.number == envelope.number) fail_corrupt(envelope.from);
      slot.payload = spare_payload();
      slot.payload.assign(payload.begin(), payload.end());
      slot.label = envelope.label;
      slot.wants_ack = envelope.wants_ack != 0;
      slot.number = envelope.number;
      remote.status = {envelope.label, kNoRank};
      break;
    }
    case Envelope::kStatus:
      remote.status = {envelope.label, static_cast<Rank>(envelope.number)};
      break;
    case Envelope::kFailure:
      if (static_cast<HcclResult>(envelope.number) == HCCL_SUCCESS) fail_corrupt(envelope.from);
      if (!channel.failure) {
        channel.failure.emplace(
            static_cast<HcclResult>(envelope.number),
            std::string(reinterpret_cast<const char*>(payload.data()), payload.size()));
      }
      break;
    case Envelope::kGoodbye:
      remote.has_left = true;
      break;
    case Envelope::kHello:
      remote.has_greeted = true;
      break;
    case Envelope::kAck:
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
