#include "transport/net/network_transport.h"

#include <algorithm>
#include <utility>

#include "transport/net/module_loader.h"

namespace hccl4py::engine {
namespace {

constexpr size_t kMostEagerConnections = 32;
// A copy that waits for the socket gains nothing, and leaves the cache.
constexpr size_t kMostUnsentBytes = size_t{128} * 1024;

}  // namespace

class NetworkTransport::Queue final : public Link {
 public:
  Queue(NetworkTransport& transport, Node node, LinkKind kind)
      : transport_(transport),
        network_(*transport.network_),
        node_(node),
        kind_(static_cast<uint8_t>(kind)),
        remote_(transport.channel_->remotes[node]),
        state_(remote_.links[kind_]) {
    copies_at_once_ = true;
  }

  bool has_room() override {
    const std::lock_guard lock(network_.mutex());
    return sent_ - state_.acknowledged < transport_.topology_.window() &&
           network_.unsent_bytes(node_) < kMostUnsentBytes;
  }

  void send(const Header& header, const Payload& payload) override {
    const std::lock_guard lock(network_.mutex());
    ++sent_;
    mark_ = std::max(mark_, transmit({.kind = Packet::kMessage, .header = header}, payload));
  }

  uint64_t released() override { return sent_; }

  // A call asks this once it has all its messages, which is soon enough for their receipts.
  bool is_settled() override {
    const std::lock_guard lock(network_.mutex());
    network_.send_receipts();
    return network_.has_receipt(node_, mark_) && network_.has_sent(node_, end_);
  }

  bool is_flushed() override {
    const std::lock_guard lock(network_.mutex());
    return network_.has_sent(node_, end_);
  }

  const Message* peek() override {
    const std::lock_guard lock(network_.mutex());
    if (state_.inbox.empty()) return nullptr;
    static constexpr std::byte kNothing{};
    const auto& [header, payload] = state_.inbox.front();
    message_ = {header, payload.bytes().size(),
                payload.bytes().empty() ? &kNothing : payload.bytes().data()};
    return &message_;
  }

  void pop() override {
    const std::lock_guard lock(network_.mutex());
    state_.inbox.pop_front();
    if (++consumed_ - reported_ >= kMessagesPerAck) transmit({.kind = Packet::kAck}, {});
  }

  size_t backlog() override {
    const std::lock_guard lock(network_.mutex());
    return state_.inbox.size();
  }

 private:
  uint64_t transmit(Packet packet, const Payload& payload) {
    packet.channel = transport_.channel_id_;
    packet.link_kind = kind_;
    packet.collectives = transport_.published_.collectives;
    packet.consumed = reported_ = consumed_;
    // A receive may yet find what the peer sent before it left, and need not tell the peer.
    if (remote_.has_left && payload.bytes == 0) return 0;
    const uint64_t mark = network_.send(node_, packet, {payload.data, payload.bytes});
    end_ = network_.sent_bytes(node_);
    return mark;
  }

  NetworkTransport& transport_;
  Network& network_;
  const Node node_;
  const uint8_t kind_;
  Remote& remote_;
  Remote::LinkState& state_;
  uint64_t consumed_ = 0;
  uint64_t reported_ = 0;
  uint64_t mark_ = 0;  // Of the last message that needs a receipt.
  uint64_t end_ = 0;   // Of the last packet, in the network's count of bytes.
  Message message_{};
};

NetworkTransport::NetworkTransport(std::shared_ptr<Network> network, uint64_t channel,
                                   const Topology& topology, std::span<const Node> nodes)
    : network_(std::move(network)),
      channel_id_(channel),
      nodes_(nodes.begin(), nodes.end()),
      topology_(topology),
      queues_(topology.size() * kLinkKinds) {
  const std::lock_guard lock(network_->mutex());
  channel_ = &network_->channel(channel);
  for (const Rank peer : topology.others()) {
    if (network_->is_in_contact(nodes_[peer])) channel_->remotes.try_emplace(nodes_[peer]);
  }
}

NetworkTransport::~NetworkTransport() {
  const std::lock_guard lock(network_->mutex());
  try {
    if (!has_announced_ && !channel_->failure) warn_of_unreceived();
    // After a failure, a peer may be stopped or cut off, and needs no more data.
    tell_contacts({.kind = Packet::kGoodbye}, {}, !has_announced_ && !channel_->failure);
    network_->close_channel(channel_id_);
    network_->finish_sending();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the peers will time out.
  }
}

// A sender may have gone on without waiting, so only this rank can tell that a send was never
// received.
void NetworkTransport::warn_of_unreceived() const {
  for (const Rank peer : topology_.others()) {
    const auto remote = channel_->remotes.find(nodes_[peer]);
    if (remote == channel_->remotes.end() ||
        remote->second.links[static_cast<size_t>(LinkKind::kSendData)].inbox.empty())
      continue;
    warn(concat("rank ", topology_.job_rank(topology_.rank()),
                " closed a communicator without receiving all that rank ", topology_.job_rank(peer),
                " had sent"));
  }
}

void NetworkTransport::tell_contacts(Packet packet, std::span<const std::byte> payload,
                                     bool must_arrive) {
  packet.channel = channel_id_;
  // Sending to a peer that has gone closes its connection, so what it sent is collected first.
  network_->progress();
  for (const auto& [node, remote] : channel_->remotes) {
    if (remote.has_left) continue;
    if (must_arrive) {
      network_->send_last(node, packet);
    } else {
      network_->send(node, packet, payload);
    }
  }
}

// All remote ranks if no rank has many, so that each hears of a failure directly. Otherwise the
// neighbours in the tree. Each rank waits for these peers' hellos, so all ranks must choose alike.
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
    if (!remote.has_said_hello || network_->unsent_bytes(nodes_[peer]) != 0)
      missing.push_back(peer);
  }
  return missing;
}

std::optional<Error> NetworkTransport::forgery() const {
  for (const Node node : network_->impersonated()) {
    const auto peer = static_cast<Rank>(std::ranges::find(nodes_, node) - nodes_.begin());
    if (peer == nodes_.size()) continue;
    return Error(HCCL_E_NETWORK,
                 concat("a message from rank ", topology_.job_rank(peer), " at ",
                        network_->ip_of(node), " to rank ", topology_.job_rank(topology_.rank()),
                        " failed authentication, and was not used; something between the machines "
                        "has altered or forged it"),
                 {peer});
  }
  return std::nullopt;
}

std::optional<Error> NetworkTransport::refusal() {
  const std::lock_guard lock(network_->mutex());
  if (std::optional<Error> error = forgery()) return error;
  for (const Rank peer : eager_peers()) {
    if (!network_->is_lost(nodes_[peer])) continue;
    return Error(HCCL_E_NETWORK,
                 concat("UCX could not connect to rank ", peer, " at ",
                        network_->ip_of(nodes_[peer]), ucx_choices(),
                        "; check that no firewall lies between the machines, and "
                        "HCCL_SOCKET_IFNAME and UCX_NET_DEVICES on both ranks"),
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
    network_->send(nodes_[peer], {.kind = Packet::kHello, .channel = channel_id_});
  }
  return *queues[static_cast<size_t>(kind)];
}

std::string NetworkTransport::ask(Rank peer, Instant since) {
  const std::lock_guard lock(network_->mutex());
  Remote& remote = channel_->remotes[nodes_[peer]];
  if (!remote.has_left && !std::exchange(remote.has_been_asked, true))
    network_->send(nodes_[peer], {.kind = Packet::kQuestion, .channel = channel_id_});
  return remote.note_came_at > since ? remote.note : "";
}

void NetworkTransport::answer(std::string_view bytes) {
  const std::lock_guard lock(network_->mutex());
  network_->progress();
  for (auto& [node, remote] : channel_->remotes) {
    if (std::exchange(remote.has_asked, false) && !remote.has_left)
      network_->send_note(channel_id_, node, bytes);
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
  // Passed on even if the failure came from a peer: not all ranks are connected, and this rank's
  // goodbye must not overtake the cause.
  const std::string encoded = error.encode();
  tell_contacts({.kind = Packet::kFailure, .detail = error.result()},
                std::as_bytes(std::span(encoded)));
  network_->finish_sending();
}

std::optional<Error> NetworkTransport::announcement() {
  const std::lock_guard lock(network_->mutex());
  return channel_->failure ? channel_->failure : forgery();
}

PeerState NetworkTransport::state_of(Rank peer) {
  const std::lock_guard lock(network_->mutex());
  network_->progress();
  const auto known = channel_->remotes.find(nodes_[peer]);
  if (known != channel_->remotes.end() && known->second.has_left) return PeerState::kDestroyed;
  return network_->is_lost(nodes_[peer]) ? PeerState::kUnreachable : PeerState::kPresent;
}

bool NetworkTransport::has_ended(Rank peer) {
  const std::lock_guard lock(network_->mutex());
  const auto known = channel_->remotes.find(nodes_[peer]);
  return (known != channel_->remotes.end() && known->second.has_left) ||
         (network_->has_ended(nodes_[peer]) && network_->is_lost(nodes_[peer]));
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
  tell_contacts({.kind = Packet::kStatus,
                 .is_blocked = status.is_blocked,
                 .culprit = status.culprit,
                 .detail = status.waiting_for,
                 .collectives = status.collectives,
                 .header = status.last_call});
}

}  // namespace hccl4py::engine
