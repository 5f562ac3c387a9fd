// The network module: a Wire over UCP active messages.
#include <ucp/api/ucp.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "context.h"
#include "endpoint.h"

namespace hccl4py::engine {
namespace {

class UcxWire final : public Wire {
 public:
  UcxWire(const Options& options, Listener& listener)
      : listener_(listener),
        secret_(options.secret.size()),
        options_{nullptr, nullptr, options.node, options.job, secret_.span(), options.pool},
        devices_(devices_for(options)),
        context_(make_context(options)) {
    std::ranges::copy(options.secret, secret_.span().begin());
    if (!options.secret.empty()) keys_.emplace();
    ucp_worker_params_t params{};
    params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucp_worker_h worker = nullptr;
    const ChosenAddress chosen(options);
    check(ucp_worker_create(context_.get(), &params, &worker), "ucp_worker_create");
    worker_.reset(worker);
    check(ucp_worker_get_efd(worker, &descriptor_), "ucp_worker_get_efd");
    handle(kData, on_data);
    handle(kRequestToSend, on_handshake<kRequestToSend>);
    handle(kClearToSend, on_handshake<kClearToSend>);
  }

  ~UcxWire() override {
    for (const Node node : contacts_) peers_[node].endpoint->close(worker_.get());
  }

  // The public key, and then UCX's address.
  std::string address() override {
    ucp_address_t* address = nullptr;
    size_t bytes = 0;
    check(ucp_worker_get_address(worker_.get(), &address, &bytes), "ucp_worker_get_address");
    const auto release = [this](ucp_address_t* held) {
      ucp_worker_release_address(worker_.get(), held);
    };
    const std::unique_ptr<ucp_address_t, decltype(release)> owned(address, release);
    const KeyPair::PublicKey key = keys_ ? keys_->public_key() : KeyPair::PublicKey{};
    return std::string(reinterpret_cast<const char*>(key.data()), key.size())
        .append(reinterpret_cast<const char*>(address), bytes);
  }

  void learn_addresses(std::vector<std::string> addresses) override {
    peers_.resize(addresses.size());
    for (size_t node = 0; node < addresses.size(); ++node) {
      Peer& peer = peers_[node];
      addresses[node].copy(reinterpret_cast<char*>(peer.key.data()), peer.key.size());
      peer.address = addresses[node].substr(peer.key.size());
    }
  }

  bool is_in_contact(Node node) const override { return peers_[node].endpoint != nullptr; }

  void send(Node node, const Prefix& prefix, ByteView payload) override {
    Buffer encrypted;
    const Record record = session_with(node).seal(prefix, payload, encrypted);
    endpoint_to(node).send(record, payload, std::move(encrypted));
  }

  size_t unsent_bytes(Node node) const override {
    return is_in_contact(node) ? peers_[node].endpoint->unsent_bytes() : 0;
  }

  bool progress() override {
    bool has_happened = ucp_worker_progress(worker_.get()) != 0;
    for (const auto& [node, id] : std::exchange(handshakes_, {}))
      endpoint_to(node).on_handshake(id);
    std::erase_if(opening_, [&](Endpoint* endpoint) {
      has_happened |= endpoint->advance();
      return !endpoint->is_opening();
    });
    return has_happened;
  }

  int arm() override {
    if (std::ranges::any_of(opening_, &Endpoint::can_advance)) return -1;
    return ucp_worker_arm(worker_.get()) == UCS_ERR_BUSY ? -1 : descriptor_;
  }

  std::string transports() const override {
    std::set<std::string> names;
    for (const Node node : contacts_) {
      if (ucp_ep_h handle = peers_[node].endpoint->open_handle())
        names.merge(transports_of(handle, devices_));
    }
    std::string text;
    for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
    return text;
  }

 private:
  struct Peer {
    KeyPair::PublicKey key{};
    std::string address;
    std::unique_ptr<Session> session;
    std::unique_ptr<Endpoint> endpoint;
    // A message in its name could not be taken, so later messages are dropped.
    bool is_refused = false;
  };

  void handle(MessageId id, ucp_am_recv_callback_t callback) {
    ucp_am_handler_param_t handler{};
    handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                         UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
    handler.id = id;
    handler.flags = UCP_AM_FLAG_WHOLE_MSG;
    handler.cb = callback;
    handler.arg = this;
    check(ucp_worker_set_am_recv_handler(worker_.get(), &handler),
          "ucp_worker_set_am_recv_handler");
  }

  Session& session_with(Node node) {
    Peer& peer = peers_[node];
    if (!peer.session)
      peer.session = std::make_unique<Session>(options_, node, keys_ ? &*keys_ : nullptr, peer.key);
    return *peer.session;
  }

  Endpoint& endpoint_to(Node node) {
    Peer& peer = peers_[node];
    if (!peer.endpoint) {
      peer.endpoint = std::make_unique<Endpoint>(listener_, options_.pool,
                                                 Sender{options_.job, options_.node}, node);
      contacts_.push_back(node);
      opening_.push_back(peer.endpoint.get());
      peer.endpoint->connect(worker_.get(), std::exchange(peer.address, {}));
      peer.endpoint->advance();
    }
    return *peer.endpoint;
  }

  bool is_peer(uint64_t job, uint64_t node) const {
    return job == options_.job && node < peers_.size() && node != options_.node;
  }

  void receive(const Record& record, ByteView payload) noexcept {
    const Node node = record.envelope.from;
    if (!is_peer(record.envelope.job, node) || record.envelope.to != options_.node ||
        peers_[node].is_refused)
      return;
    try {
      if (session_with(node).open(record, payload, listener_)) return;
      listener_.on_forged(node);
    } catch (const std::exception&) {
      listener_.on_broken(node);
    }
    peers_[node].is_refused = true;
  }

  static ucs_status_t on_data(void* wire, const void* header, size_t header_bytes, void* payload,
                              size_t payload_bytes, const ucp_am_recv_param_t* params) {
    Record record;
    if (header_bytes != sizeof record || (params->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0)
      return UCS_OK;
    std::memcpy(&record, header, sizeof record);
    static_cast<UcxWire*>(wire)->receive(record,
                                         {static_cast<const std::byte*>(payload), payload_bytes});
    return UCS_OK;
  }

  template <MessageId kId>
  static ucs_status_t on_handshake(void* wire, const void* header, size_t header_bytes,
                                   void* /*payload*/, size_t /*payload_bytes*/,
                                   const ucp_am_recv_param_t* /*params*/) {
    auto& self = *static_cast<UcxWire*>(wire);
    Sender from{};
    if (header_bytes != sizeof from) return UCS_OK;
    std::memcpy(&from, header, sizeof from);
    if (self.is_peer(from.job, from.node)) self.handshakes_.emplace_back(from.node, kId);
    return UCS_OK;
  }

  Listener& listener_;
  SecretBytes secret_;
  const Options options_;  // Without the interface and its address.
  const std::string devices_;
  std::optional<KeyPair> keys_;
  std::vector<Peer> peers_;     // Before worker_, so that the endpoints outlive the worker.
  std::vector<Node> contacts_;  // The nodes that have an endpoint.
  std::vector<Endpoint*> opening_;
  // Received during this progress(). A handshake may need a new endpoint, which a callback must not
  // make.
  std::vector<std::pair<Node, MessageId>> handshakes_;
  Owned<ucp_context, ucp_cleanup> context_;
  Owned<ucp_worker, ucp_worker_destroy> worker_;
  int descriptor_ = -1;
};

}  // namespace
}  // namespace hccl4py::engine

extern "C" [[gnu::visibility("default")]] hccl4py::engine::Wire* Hccl4pyOpenWire(
    const hccl4py::engine::Wire::Options& options, hccl4py::engine::Wire::Listener& listener) {
  return new hccl4py::engine::UcxWire(options, listener);
}
