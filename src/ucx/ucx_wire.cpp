// The UCX module: a Wire over UCP active messages.
#include <ucp/api/ucp.h>

#include <algorithm>
#include <map>

#include "context.h"
#include "sockets.h"

namespace hccl4py::engine {
namespace {

constexpr unsigned kMessageId = 1;

class UcxWire final : public Wire {
 public:
  UcxWire(const Options& options, Listener& listener)
      : listener_(listener), context_(make_context(options)) {
    ucp_worker_params_t params{};
    params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucp_worker_h worker = nullptr;
    const ChosenAddress chosen(options);
    check(ucp_worker_create(context_.get(), &params, &worker), "ucp_worker_create");
    worker_.reset(worker);
    check(ucp_worker_get_efd(worker, &descriptor_), "ucp_worker_get_efd");

    ucp_am_handler_param_t handler{};
    handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                         UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
    handler.id = kMessageId;
    handler.flags = UCP_AM_FLAG_WHOLE_MSG;
    handler.cb = on_message;
    handler.arg = this;
    check(ucp_worker_set_am_recv_handler(worker, &handler), "ucp_worker_set_am_recv_handler");
  }

  // A forced close needs nothing from the peer, and completes every pending send.
  ~UcxWire() override {
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    params.flags = UCP_EP_CLOSE_FLAG_FORCE;
    for (const auto& [node, endpoint] : endpoints_) {
      void* const request = ucp_ep_close_nbx(endpoint.handle, &params);
      if (!UCS_PTR_IS_PTR(request)) continue;
      while (ucp_request_check_status(request) == UCS_INPROGRESS)
        ucp_worker_progress(worker_.get());
      ucp_request_free(request);
    }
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

  void connect(uint32_t node, std::string_view address) override {
    Endpoint& endpoint = endpoints_[node] = {this, node, nullptr};
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(address.data());
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = {on_error, &endpoint};
    const ucs_status_t status = ucp_ep_create(worker_.get(), &params, &endpoint.handle);
    if (status != UCS_OK) endpoints_.erase(node);
    check(status, "ucp_ep_create");
  }

  void send(uint32_t node, std::span<const std::byte> prefix, std::span<const std::byte> payload,
            void* cookie) override {
    Endpoint& endpoint = endpoints_.at(node);
    auto pending = std::make_unique<Pending>(Pending{&endpoint, cookie});
    ucp_request_param_t params{};
    params.op_attr_mask =
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS;
    // The engine does its own flow control, so a rendezvous would only add a round trip.
    params.flags = UCP_AM_SEND_FLAG_EAGER;
    params.cb.send = on_sent;
    params.user_data = pending.release();
    void* const request = ucp_am_send_nbx(endpoint.handle, kMessageId, prefix.data(), prefix.size(),
                                          payload.data(), payload.size(), &params);
    if (!UCS_PTR_IS_PTR(request)) on_sent(nullptr, UCS_PTR_STATUS(request), params.user_data);
  }

  bool progress() override { return ucp_worker_progress(worker_.get()) != 0; }

  int arm() override { return ucp_worker_arm(worker_.get()) == UCS_ERR_BUSY ? -1 : descriptor_; }

  // UCX calls a TCP send complete once the local kernel has it.
  std::vector<int> delivering_sockets() override {
    std::vector<int> found = sockets();
    std::erase_if(found, [](int socket) { return !has_unacknowledged_data(socket); });
    return found;
  }

  std::vector<int> sockets() override { return sockets_watched_by(descriptor_); }

 private:
  struct Endpoint {
    UcxWire* wire;
    uint32_t node;
    ucp_ep_h handle;
  };
  struct Pending {
    Endpoint* endpoint;
    void* cookie;
  };

  static ucs_status_t on_message(void* wire, const void* header, size_t header_bytes, void* payload,
                                 size_t payload_bytes, const ucp_am_recv_param_t* params) {
    if ((params->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
      static_cast<UcxWire*>(wire)->listener_.on_message(
          {static_cast<const std::byte*>(header), header_bytes},
          {static_cast<const std::byte*>(payload), payload_bytes});
    }
    return UCS_OK;
  }

  static void on_sent(void* request, ucs_status_t status, void* argument) {
    const std::unique_ptr<Pending> pending(static_cast<Pending*>(argument));
    if (status != UCS_OK) on_error(pending->endpoint, nullptr, status);
    pending->endpoint->wire->listener_.on_sent(pending->cookie);
    if (request != nullptr) ucp_request_free(request);
  }

  static void on_error(void* argument, ucp_ep_h /*handle*/, ucs_status_t /*status*/) {
    const auto* endpoint = static_cast<Endpoint*>(argument);
    endpoint->wire->listener_.on_lost(endpoint->node);
  }

  Listener& listener_;
  std::map<uint32_t, Endpoint> endpoints_;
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
