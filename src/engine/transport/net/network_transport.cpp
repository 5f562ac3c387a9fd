#include "transport/net/network_transport.h"

#include <algorithm>
#include <utility>

namespace hccl4py::engine {
namespace {

// A process that exits may take with it what its kernel has not transmitted yet. Less than TCP's
// first window leaves at once; with more under way, a call ends only when the peer has taken it.
constexpr size_t kConfirmedBytes = size_t{12} * 1024;

constexpr size_t kMostEagerConnections = 32;

Packet make_packet(Packet::Kind kind, const Header& header = {}, uint64_t number = 0) {
  Packet packet{};
  packet.kind = kind;
  packet.header = header;
  packet.number = number;
  return packet;
}

}  // namespace

// UCX cannot withdraw one send, so it never gets to read a program's buffer: nothing is zero-copy.
class NetworkTransport::Queue final : public Link {
 public:
  Queue(NetworkTransport& transport, Node node, LinkKind kind)
      : transport_(transport),
        network_(*transport.network_),
        node_(node),
        kind_(static_cast<uint8_t>(kind)),
        remote_(transport.channel_->remotes[node]),
        state_(remote_.links[kind_]) {}

  bool has_room() override {
    const std::lock_guard lock(network_.mutex());
    return sent_ - state_.acknowledged < kWindow;
  }

  void send(const Header& header, const Payload& payload) override {
    const std::lock_guard lock(network_.mutex());
    Packet packet = make_packet(Packet::kMessage, header, ++sent_);
    sizes_[sent_ % kWindow] = payload.bytes;
    size_t under_way = 0;
    for (uint64_t message = sent_; message > state_.acknowledged; --message)
      under_way += sizes_[message % kWindow];
    if (under_way >= kConfirmedBytes) {
      packet.wants_ack = 1;
      last_to_confirm_ = sent_;
    }
    transmit(packet, payload);
  }

  // The buffer that was used last is still in this core's cache, where the staging ring is not.
  std::byte* take_buffer(size_t bytes) override {
    const std::lock_guard lock(network_.mutex());
    if (network_.is_backed_up()) return nullptr;
    spare_ = network_.spare_payload();
    spare_.resize(bytes);
    return spare_.data();
  }

  uint64_t released() override {
    const std::lock_guard lock(network_.mutex());
    return state_.released;
  }

  // A call asks this once it has all its messages, which is soon enough to acknowledge them.
  bool is_settled() override {
    const std::lock_guard lock(network_.mutex());
    for (Queue* queue : transport_.owing_) {
      if (std::exchange(queue->owes_ack_, false) && queue->reported_ != queue->state_.consumed)
        queue->transmit(make_packet(Packet::kAck), {});
    }
    transport_.owing_.clear();
    return state_.in_flight.empty() && remote_.unsent_acks == 0 && !awaits_confirmation();
  }

  const Message* peek() override {
    const std::lock_guard lock(network_.mutex());
    if (!has_arrived(0)) return nullptr;
    static constexpr std::byte kNothing{};
    const Remote::Slot& slot = slot_at(0);
    message_ = {slot.header, slot.payload.size(),
                slot.payload.empty() ? &kNothing : slot.payload.data()};
    return &message_;
  }

  void pop() override {
    const std::lock_guard lock(network_.mutex());
    network_.recycle(std::exchange(slot_at(0).payload, {}));
    if (slot_at(0).wants_ack && !std::exchange(owes_ack_, true)) transport_.owing_.push_back(this);
    ++state_.consumed;
    if (state_.consumed - reported_ >= kWindow / 2) {
      transmit(make_packet(Packet::kAck), {});
    }
  }

  size_t backlog() override {
    const std::lock_guard lock(network_.mutex());
    size_t count = 0;
    while (has_arrived(count)) ++count;
    return count;
  }

  // Whether a call is still waiting for the peer to take its data. Needs the network's mutex.
  bool awaits_confirmation() const { return state_.acknowledged < last_to_confirm_; }

 private:
  Remote::Slot& slot_at(size_t ahead) {
    return state_.inbox[(state_.consumed + ahead + 1) % kWindow];
  }
  bool has_arrived(size_t ahead) { return slot_at(ahead).number == state_.consumed + ahead + 1; }

  void transmit(Packet packet, const Payload& payload) {
    packet.channel = transport_.channel_id_;
    packet.link_kind = kind_;
    packet.collectives = transport_.published_.collectives;
    packet.consumed = reported_ = state_.consumed;
    network_.send(transport_.channel_, node_, packet, {payload.data, payload.bytes},
                  payload.protocol == Protocol::kStaged ? transport_.staging_ : nullptr,
                  payload.protocol == Protocol::kPingPong ? std::exchange(spare_, {})
                                                          : std::vector<std::byte>());
  }

  NetworkTransport& transport_;
  Network& network_;
  const Node node_;
  const uint8_t kind_;
  Remote& remote_;
  Remote::LinkState& state_;
  uint64_t reported_ = 0;
  bool owes_ack_ = false;
  uint64_t last_to_confirm_ = 0;
  std::array<size_t, kWindow> sizes_{};
  std::vector<std::byte> spare_;  // From take_buffer until the send that follows it.
  Message message_{};
};

NetworkTransport::NetworkTransport(std::shared_ptr<Network> network, uint64_t channel,
                                   const Topology& topology, std::span<const Node> nodes,
                                   std::shared_ptr<const void> staging)
    : network_(std::move(network)),
      channel_id_(channel),
      nodes_(nodes.begin(), nodes.end()),
      topology_(topology),
      staging_(std::move(staging)),
      queues_(topology.size() * kLinkKinds) {
  const std::lock_guard lock(network_->mutex());
  channel_ = network_->channel(channel);
  for (const Rank peer : topology.others()) {
    if (network_->is_in_contact(nodes_[peer])) channel_->remotes.try_emplace(nodes_[peer]);
  }
}

NetworkTransport::~NetworkTransport() {
  const std::lock_guard lock(network_->mutex());
  try {
    // After a failure, or with a call cut short, the peer may never take what is left.
    const auto is_cut_short = [](const auto& queue) {
      return queue && queue->awaits_confirmation();
    };
    if (!has_announced_ && !channel_->failure && std::ranges::none_of(queues_, is_cut_short))
      network_->deliver_before_closing();
    tell_contacts(make_packet(Packet::kGoodbye));
    network_->close_channel(channel_id_);
    network_->finish_sending();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the peers will time out.
  }
}

void NetworkTransport::tell_contacts(Packet packet, std::span<const std::byte> payload) {
  packet.channel = channel_id_;
  // Sending to a peer that has gone closes its connection, so what it sent is collected first.
  network_->progress();
  for (const auto& [node, remote] : channel_->remotes) {
    if (!remote.has_left) network_->send(channel_, node, packet, payload);
  }
}

// All remote ranks if no rank has many, so that each hears of a failure directly. Otherwise the
// neighbours in the tree. Each waits for the others' hellos, so all ranks must choose alike.
std::vector<Rank> NetworkTransport::eager_peers() const {
  const bool is_cheap = std::ranges::all_of(topology_.everyone(), [&](Rank rank) {
    return topology_.size() - topology_.ranks_on(topology_.machine_of(rank)).size() <=
           kMostEagerConnections;
  });
  const std::span<const Rank> wanted = is_cheap ? topology_.others() : topology_.neighbours();
  std::vector<Rank> peers(wanted.begin(), wanted.end());
  std::erase_if(peers, [&](Rank peer) { return topology_.is_local(peer); });
  return peers;
}

void NetworkTransport::connect_eagerly() {
  for (const Rank peer : eager_peers()) link(peer, LinkKind::kCollective);
}

std::vector<Rank> NetworkTransport::unreached() {
  const std::lock_guard lock(network_->mutex());
  std::vector<Rank> missing;
  for (const Rank peer : eager_peers()) {
    const Remote& remote = channel_->remotes[nodes_[peer]];
    if (!remote.has_said_hello || remote.unsent != 0) missing.push_back(peer);
  }
  return missing;
}

std::optional<Error> NetworkTransport::refusal() {
  const std::lock_guard lock(network_->mutex());
  for (const Rank peer : eager_peers()) {
    if (!network_->is_lost(nodes_[peer])) continue;
    return Error(
        HCCL_E_NETWORK,
        concat("UCX could not connect to rank ", peer, " at ", network_->ip_of(nodes_[peer]),
               "; check that no firewall lies between the machines, and HCCL_SOCKET_IFNAME"),
        {peer});
  }
  return std::nullopt;
}

Link& NetworkTransport::link(Rank peer, LinkKind kind) {
  const auto queues = std::span(queues_).subspan(peer * kLinkKinds, kLinkKinds);
  if (!queues.front()) {
    const std::lock_guard lock(network_->mutex());
    for (size_t each = 0; each < kLinkKinds; ++each)
      queues[each] = std::make_unique<Queue>(*this, nodes_[peer], static_cast<LinkKind>(each));
    Packet hello = make_packet(Packet::kHello);
    hello.channel = channel_id_;
    network_->send(channel_, nodes_[peer], hello, {});
  }
  return *queues[static_cast<size_t>(kind)];
}

std::string NetworkTransport::ask(Rank peer, Instant since) {
  const std::lock_guard lock(network_->mutex());
  Remote& remote = channel_->remotes[nodes_[peer]];
  if (!remote.has_left && !std::exchange(remote.has_been_asked, true)) {
    Packet question = make_packet(Packet::kQuestion);
    question.channel = channel_id_;
    network_->send(channel_, nodes_[peer], question, {});
  }
  return remote.note_came_at > since ? remote.note : "";
}

void NetworkTransport::answer(std::string_view bytes) {
  const std::lock_guard lock(network_->mutex());
  network_->progress();
  for (auto& [node, remote] : channel_->remotes) {
    if (std::exchange(remote.has_asked, false) && !remote.has_left)
      network_->send_note(channel_, channel_id_, node, bytes);
  }
}

void NetworkTransport::poll() {
  const std::lock_guard lock(network_->mutex());
  network_->progress(1);
}

void NetworkTransport::before_sleep(Sleep& sleep) {
  const std::lock_guard lock(network_->mutex());
  if (const int descriptor = network_->arm(); descriptor >= 0) {
    sleep.descriptors.push_back(descriptor);
  } else {
    sleep.forbidden = true;
  }
}

void NetworkTransport::before_blocking(Rank /*awaited*/, WakeSource& source) {
  const std::lock_guard lock(network_->mutex());
  source.descriptor = network_->arm_for_waiter();
  source.is_forbidden = source.descriptor < 0;
}

void NetworkTransport::announce(const Error& error) {
  const std::lock_guard lock(network_->mutex());
  if (std::exchange(has_announced_, true)) return;
  // Passed on even if it came from a peer: not all ranks are connected, and this rank's goodbye
  // must not overtake the cause.
  const std::string encoded = error.encode();
  tell_contacts(make_packet(Packet::kFailure, {}, error.result()),
                std::as_bytes(std::span(encoded)));
  network_->finish_sending();
}

std::optional<Error> NetworkTransport::announcement() {
  const std::lock_guard lock(network_->mutex());
  return channel_->failure;
}

PeerState NetworkTransport::state_of(Rank peer) {
  const std::lock_guard lock(network_->mutex());
  network_->progress();
  const auto known = channel_->remotes.find(nodes_[peer]);
  if (known != channel_->remotes.end() && known->second.has_left) return PeerState::kDestroyed;
  return network_->is_lost(nodes_[peer]) ? PeerState::kUnreachable : PeerState::kPresent;
}

Status NetworkTransport::status(Rank peer) {
  const std::lock_guard lock(network_->mutex());
  const auto known = channel_->remotes.find(nodes_[peer]);
  return known != channel_->remotes.end() ? known->second.status : Status{};
}

// Peers learn of calls from the messages. Only a stall, and its end, are worth a message.
void NetworkTransport::publish(const Status& status) {
  const Status before = std::exchange(published_, status);
  if (status.waiting_for == before.waiting_for && status.is_blocked == before.is_blocked &&
      status.culprit == before.culprit)
    return;
  const std::lock_guard lock(network_->mutex());
  Packet packet = make_packet(Packet::kStatus, status.last_call, status.waiting_for);
  packet.is_blocked = status.is_blocked ? 1 : 0;
  packet.collectives = status.collectives;
  packet.culprit = status.culprit;
  tell_contacts(packet);
}

}  // namespace hccl4py::engine
