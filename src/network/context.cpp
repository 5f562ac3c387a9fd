#include "context.h"

#include <dlfcn.h>
#include <netinet/in.h>
#include <ucs/sys/sock.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <stdexcept>

namespace hccl4py::engine {
namespace {

thread_local const Wire::Options* chosen = nullptr;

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

bool is_since(unsigned wanted_minor) {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  ucp_get_version(&major, &minor, &patch);
  return major > 1 || minor >= wanted_minor;
}

// A transport's setting needs its prefix from 1.17 on, and is ignored with it before.
std::string tcp_setting(const char* name) { return std::string(is_since(17) ? "TCP_" : "") + name; }

}  // namespace

void check(ucs_status_t status, const char* call) {
  if (status != UCS_OK)
    throw std::runtime_error(std::string(call) + ": " + ucs_status_string(status));
}

Owned<ucp_context, ucp_cleanup> make_context(const Wire::Options& options) {
  ucp_config_t* read = nullptr;
  check(ucp_config_read(nullptr, nullptr, &read), "ucp_config_read");
  const Owned<ucp_config_t, ucp_config_release> config(read);
  const auto set = [&](const std::string& name, const std::string& value) {
    check(ucp_config_modify(config.get(), name.c_str(), value.c_str()), name.c_str());
  };
  // UCX would take two containers on one kernel for one machine.
  if (std::getenv("UCX_TLS") == nullptr) set("TLS", "^sm");
  // The rest must suit the other ranks, so the user's own values, meant for an MPI, do not apply.
  set("NET_DEVICES", devices_of(options.interface));
  set(tcp_setting("AF_PRIO"), options.address->sa_family == AF_INET6 ? "inet6" : "inet");
  // Otherwise a node with no connection yet can sleep through the first message to it.
  set("ADAPTIVE_PROGRESS", "n");
  // With one segment per message, nothing is copied in order to reassemble it.
  for (const char* name : {"TX_SEG_SIZE", "RX_SEG_SIZE"})
    set(tcp_setting(name), std::to_string(options.largest_message_bytes + 1024));
  // UCX can abort the process when a peer dies during a blocking connect or a zero-copy send, and
  // before 1.16 under its new protocols. A finite rendezvous threshold would bring zero copy back.
  set(tcp_setting("CONN_NB"), "y");
  for (const char* name : {"ZCOPY_THRESH", "RNDV_THRESH"}) set(name, "inf");
  if (!is_since(16)) set("PROTO_ENABLE", "n");
  set("RESOLVE_REMOTE_EP_ID", "n");  // It would start wireup before Endpoint does.

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES;
  params.features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  ucp_context_h context = nullptr;
  check(ucp_init(&params, config.get(), &context), "ucp_init");
  return Owned<ucp_context, ucp_cleanup>(context);
}

ChosenAddress::ChosenAddress(const Wire::Options& options) { chosen = &options; }
ChosenAddress::~ChosenAddress() { chosen = nullptr; }

}  // namespace hccl4py::engine

// UCX uses an interface's first address, and has no setting for another. Its TCP transport asks
// libucs through this function, which the dynamic linker finds here first, unless something else
// had loaded UCX already.
[[gnu::visibility("default")]] ucs_status_t ucs_netif_get_addr(const char* if_name, sa_family_t af,
                                                               sockaddr* saddr, sockaddr* netmask) {
  using hccl4py::engine::chosen;
  static const auto original =
      reinterpret_cast<decltype(&ucs_netif_get_addr)>(dlsym(RTLD_NEXT, __func__));
  const ucs_status_t status = original(if_name, af, saddr, netmask);
  if (status == UCS_OK && saddr != nullptr && chosen != nullptr &&
      std::strcmp(if_name, chosen->interface) == 0 && af == chosen->address->sa_family) {
    std::memcpy(saddr, chosen->address,
                af == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in));
  }
  return status;
}
