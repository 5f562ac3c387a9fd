#include "context.h"

#include <dlfcn.h>
#include <netinet/in.h>
#include <ucs/sys/sock.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <stdexcept>

#include "concat.h"
#include "text.h"

namespace hccl4py::engine {
namespace {

#if UCP_API_MINOR >= 14
using TransportEntry = ucp_transport_entry_t;
using EndpointAttributes = ucp_ep_attr_t;
constexpr uint64_t kTransportsField = UCP_EP_ATTR_FIELD_TRANSPORTS;
#else
// What 1.14 added to the API, for a module that is built on 1.13 and runs on a later release.
struct TransportEntry {
  const char* transport_name;
  const char* device_name;
};
struct EndpointAttributes : ucp_ep_attr_t {
  struct {
    TransportEntry* entries;
    unsigned num_entries;
    size_t entry_size;
  } transports;
};
constexpr uint64_t kTransportsField = 1U << 3;
#endif

thread_local const Wire::Options* chosen = nullptr;

// An RDMA device is named with its port, as in "mlx5_0:1".
bool may_use_rdma(const std::string& devices) {
  return devices == "all" || devices.find(':') != std::string::npos;
}

bool is_since(unsigned wanted_minor) {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  ucp_get_version(&major, &minor, &patch);
  return major > 1 || minor >= wanted_minor;
}

// A transport's setting needs its prefix from 1.17 on, and earlier releases ignore a setting that
// has the prefix.
std::string tcp_setting(const char* name) { return std::string(is_since(17) ? "TCP_" : "") + name; }

}  // namespace

void check(ucs_status_t status, const char* call) {
  if (status != UCS_OK)
    throw std::runtime_error(std::string(call) + ": " + ucs_status_string(status));
}

// By default the interface, and the RDMA ports behind it.
std::string devices_for(const Wire::Options& options) {
  if (const std::string_view given = variable("UCX_NET_DEVICES"); !given.empty())
    return std::string(given);
  std::string devices = options.interface;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(
           "/sys/class/net/" + devices + "/device/infiniband", absent)) {
    for (const auto& port : std::filesystem::directory_iterator(entry.path() / "ports", absent)) {
      devices += "," + entry.path().filename().string() + ":" + port.path().filename().string();
    }
  }
  return devices;
}

std::set<std::string> transports_of(ucp_ep_h endpoint, const std::string& devices) {
  if (!is_since(14))
    return {(may_use_rdma(devices) ? "UCX 1.13's choice on " : "tcp on ") + devices};
  std::array<TransportEntry, 16> entries{};
  EndpointAttributes attributes{};
  attributes.field_mask = kTransportsField;
  attributes.transports = {entries.data(), entries.size(), sizeof(TransportEntry)};
  if (ucp_ep_query(endpoint, &attributes) != UCS_OK) return {};
  std::set<std::string> names;
  for (const TransportEntry& entry : std::span(entries).first(attributes.transports.num_entries))
    names.insert(concat(entry.transport_name, " on ", entry.device_name));
  return names;
}

Owned<ucp_context, ucp_cleanup> make_context(const Wire::Options& options) {
  ucp_config_t* read = nullptr;
  check(ucp_config_read(nullptr, nullptr, &read), "ucp_config_read");
  const Owned<ucp_config_t, ucp_config_release> config(read);
  const auto set = [&](const std::string& name, const std::string& value) {
    check(ucp_config_modify(config.get(), name.c_str(), value.c_str()), name.c_str());
  };
  // UCX would take two containers on one kernel for one machine.
  if (variable("UCX_TLS").empty()) set("TLS", "^sm");
  const std::string devices = devices_for(options);
  set("NET_DEVICES", devices);
  // The rest must suit the other ranks, so the user's own values, meant for an MPI, do not apply.
  set(tcp_setting("AF_PRIO"), options.address->sa_family == AF_INET6 ? "inet6" : "inet");
  // Otherwise a node with no connection yet can sleep through the first message to it.
  set("ADAPTIVE_PROGRESS", "n");
  // With one segment per message, nothing is copied in order to reassemble it.
  for (const char* name : {"TX_SEG_SIZE", "RX_SEG_SIZE"})
    set(tcp_setting(name), std::to_string(kLargestMessageBytes + 1024));
  // UCX can abort the process when a peer dies during a blocking connect or a zero-copy send, and
  // before 1.16 under its new protocols. A finite rendezvous threshold would bring zero copy back.
  set(tcp_setting("CONN_NB"), "y");
  for (const char* name : {"ZCOPY_THRESH", "RNDV_THRESH"}) set(name, "inf");
  if (!is_since(16)) set("PROTO_ENABLE", "n");
  set("RESOLVE_REMOTE_EP_ID", "n");  // Resolving would start wireup before Endpoint does.
  // The engine judges a peer's life. UCX's timers would give up on a peer that is stopped, or cut
  // off for a while, whatever the program's time-out.
  set("KEEPALIVE_INTERVAL", "inf");
  set(tcp_setting("KEEPIDLE"), "inf");
  // This setting is unknown to a UCX that was built without RDMA.
  if (may_use_rdma(devices)) ucp_config_modify(config.get(), "UD_TIMEOUT", "100000m");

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
