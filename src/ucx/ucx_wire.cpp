// The UCX module: a Wire over UCP active messages.
#include <ucp/api/ucp.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <stdexcept>

#include "transport/net/wire.h"

namespace hccl4py::engine {
namespace {

constexpr unsigned kMessageId = 1;

void check(ucs_status_t status, const char* call) {
  if (status != UCS_OK)
    throw std::runtime_error(std::string(call) + ": " + ucs_status_string(status));
}

template <class T, void (*Release)(T*)>
struct Releaser {
  void operator()(T* object) const { Release(object); }
};
template <class T, void (*Release)(T*)>
using Owned = std::unique_ptr<T, Releaser<T, Release>>;

// The interface, and the RDMA ports behind it.
std::string devices_of(const std::string& interface) {
  std::string devices = interface;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(
           "/sys/class/net/" + interface + "/device/infiniband", absent)) {
    for (const auto& port : std::filesystem::directory_iterator(entry.path() / "ports", absent)) {
      devices += "," + entry.path().filename().string() + ":" + port.path().filename().string();
    }
  }
  return devices;
}

Owned<ucp_context, ucp_cleanup> make_context(const Wire::Options& options) {
  ucp_config_t* read = nullptr;
  check(ucp_config_read(nullptr, nullptr, &read), "ucp_config_read");
  const Owned<ucp_config_t, ucp_config_release> config(read);
  // A transport's setting is named without its prefix here, and with it in the environment.
  const auto prefer = [&](const std::string& prefix, const char* name, const std::string& value) {
    if (std::getenv(("UCX_" + prefix + name).c_str()) == nullptr) {
      check(ucp_config_modify(config.get(), name, value.c_str()), name);
    }
  };
  check(ucp_config_modify(config.get(), "NET_DEVICES", devices_of(options.interface).c_str()),
        "NET_DEVICES");
  // UCX would take two containers on one kernel for one machine.
  prefer("", "TLS", "^sm");
  prefer("TCP_", "AF_PRIO", options.ipv6 ? "inet6" : "inet");
  // With one segment per message, nothing is copied in order to reassemble it.
  const std::string segment_bytes = std::to_string(options.largest_message_bytes + 1024);
  prefer("TCP_", "TX_SEG_SIZE", segment_bytes);
  prefer("TCP_", "RX_SEG_SIZE", segment_bytes);

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES;
  params.features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  ucp_context_h context = nullptr;
  check(ucp_init(&params, config.get(), &context), "ucp_init");
  return Owned<ucp_context, ucp_cleanup>(context);
}

// UCX does not name its sockets, but the kernel lists what each of its nested epoll sets watches.
void find_sockets(int descriptor, std::vector<int>& sockets) {
  std::error_code closed;
  if (std::filesystem::is_socket("/proc/self/fd/" + std::to_string(descriptor), closed))
    return sockets.push_back(descriptor);
  std::ifstream facts("/proc/self/fdinfo/" + std::to_string(descriptor));
  int watched = 0;
  for (std::string word; facts >> word;) {
    if (word == "tfd:" && facts >> watched) find_sockets(watched, sockets);
  }
}

class UcxWire final : public Wire {
 public:
  UcxWire(const Options& options, Listener& listener)
      : listener_(listener), context_(make_context(options)) {
    ucp_worker_params_t params{};
    params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucp_worker_h worker = nullptr;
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

  std::vector<int> sockets() override {
    std::vector<int> found;
    find_sockets(descriptor_, found);
    return found;
  }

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
