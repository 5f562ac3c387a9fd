// The network module: a Wire over UCP active messages.
#include <ucp/api/ucp.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "context.h"
#include "endpoint.h"
#include "sockets.h"

namespace hccl4py::engine {
namespace {

class UcxWire final : public Wire {
 public:
  UcxWire(const Options& options, Listener& listener)
      : listener_(listener), self_{options.key, options.node}, context_(make_context(options)) {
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
    for (auto& [node, endpoint] : endpoints_) endpoint.close(worker_.get());
  }

  std::string address() override {
    ucp_address_t* address = nullptr;
    size_t bytes = 0;
    check(ucp_worker_get_address(worker_.get(), &address, &bytes), "ucp_worker_get_address");
    const auto release = [this](ucp_address_t* held) {
      ucp_worker_release_address(worker_.get(), held);
    };
    const std::unique_ptr<ucp_address_t, decltype(release)> owned(address, release);
    return {reinterpret_cast<const char*>(address), bytes};
  }

  void learn_addresses(std::vector<std::string> addresses) override {
    addresses_ = std::move(addresses);
  }

  bool is_in_contact(uint32_t node) const override { return endpoints_.contains(node); }

  void send(uint32_t node, std::span<const std::byte> prefix, std::span<const std::byte> payload,
            void* cookie) override {
    endpoint_to(node).send({prefix, payload, cookie});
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

  // UCX calls a TCP send complete once the local kernel has it.
  std::vector<int> delivering_sockets() override {
    std::vector<int> found = sockets();
    std::erase_if(found, [](int socket) { return !has_unacknowledged_data(socket); });
    return found;
  }

  std::vector<int> sockets() override { return sockets_watched_by(descriptor_); }

 private:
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

  Endpoint& endpoint_to(uint32_t node) {
    const auto [entry, is_new] = endpoints_.try_emplace(node, listener_, self_, node);
    if (is_new) {
      opening_.push_back(&entry->second);
      entry->second.connect(worker_.get(), std::exchange(addresses_[node], {}));
      entry->second.advance();
    }
    return entry->second;
  }

  static ucs_status_t on_data(void* wire, const void* header, size_t header_bytes, void* payload,
                              size_t payload_bytes, const ucp_am_recv_param_t* params) {
    if ((params->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
      static_cast<UcxWire*>(wire)->listener_.on_message(
          {static_cast<const std::byte*>(header), header_bytes},
          {static_cast<const std::byte*>(payload), payload_bytes});
    }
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
    if (from.key == self.self_.key && from.node < self.addresses_.size())
      self.handshakes_.emplace_back(from.node, kId);
    return UCS_OK;
  }

  Listener& listener_;
  const Sender self_;
  std::vector<std::string> addresses_;
  std::map<uint32_t, Endpoint> endpoints_;  // Before worker_, so that they outlive it.
  std::vector<Endpoint*> opening_;
  // Received during this progress(). One may need a new endpoint, which a callback must not make.
  std::vector<std::pair<uint32_t, MessageId>> handshakes_;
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
