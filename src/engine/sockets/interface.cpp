#include "sockets/interface.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <tuple>

#include "sockets/socket.h"
#include "support/environment.h"
#include "support/error.h"

namespace hccl4py::engine {
namespace {

struct DefaultAddress {
  std::mutex mutex;
  std::optional<std::string> ip;
};

sockaddr_in& as_v4(SocketAddress& address) {
  return reinterpret_cast<sockaddr_in&>(address.storage);
}
sockaddr_in6& as_v6(SocketAddress& address) {
  return reinterpret_cast<sockaddr_in6&>(address.storage);
}

std::vector<std::string> split_list(const std::string& text) {
  std::vector<std::string> items;
  std::istringstream stream(text);
  for (std::string item; std::getline(stream, item, ',');) {
    if (!trimmed(item).empty()) items.emplace_back(trimmed(item));
  }
  return items;
}

// In HCCL's order of preference: by name, then docker's, then loopback.
std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) fail_system(errno, "list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owned(first, freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if ((family != AF_INET && family != AF_INET6) || (entry->ifa_flags & IFF_UP) == 0) continue;
    Interface interface{entry->ifa_name, {}};
    interface.address.length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    std::memcpy(&interface.address.storage, entry->ifa_addr, interface.address.length);
    // A link-local address means nothing on another machine.
    if (family == AF_INET || as_v6(interface.address).sin6_scope_id == 0)
      found.push_back(interface);
  }
  std::ranges::stable_sort(found, {}, [](const Interface& interface) {
    return std::tuple(interface.name == "lo", interface.name.starts_with("docker"), interface.name);
  });
  return found;
}

[[noreturn]] void fail_unmatched(const char* variable, const std::string& value) {
  std::string known;
  for (const Interface& interface : list_interfaces()) {
    known +=
        concat(known.empty() ? "" : ", ", interface.name, " (", ip_text(interface.address), ")");
  }
  fail(HCCL_E_PARA, variable, " is ", in_quotes(value),
       ", which matches no interface that is up; there are: ", known);
}

Interface interface_with_ip(const char* variable, const std::string& ip) {
  const auto wanted = parse_ip(ip);
  if (!wanted)
    fail(HCCL_E_PARA, variable, " is ", in_quotes(ip), ", which is not an IPv4 or IPv6 address");
  for (const Interface& interface : list_interfaces()) {
    if (ip_text(interface.address) == ip_text(*wanted)) return interface;
  }
  fail_unmatched(variable, ip);
}

// A list of prefixes. A leading ^ excludes them, and a leading = makes them whole names.
Interface interface_named(const char* variable, const std::string& pattern) {
  const std::string family_name = environment_text("HCCL_SOCKET_FAMILY").value_or("AF_INET");
  if (family_name != "AF_INET" && family_name != "AF_INET6") {
    fail(HCCL_E_PARA, "HCCL_SOCKET_FAMILY is ", in_quotes(family_name),
         ", but must be AF_INET or AF_INET6");
  }
  const bool excludes = pattern.starts_with('^');
  const bool is_exact = pattern.substr(excludes ? 1 : 0).starts_with('=');
  const auto names = split_list(pattern.substr((excludes ? 1U : 0U) + (is_exact ? 1U : 0U)));
  auto candidates = list_interfaces();
  std::erase_if(candidates, [&](const Interface& interface) {
    return interface.address.family() != (family_name == "AF_INET" ? AF_INET : AF_INET6);
  });
  for (const std::string& name : names) {
    const auto matches = [&](const Interface& interface) {
      return is_exact ? interface.name == name : interface.name.starts_with(name);
    };
    if (excludes) {
      std::erase_if(candidates, matches);
    } else if (const auto found = std::ranges::find_if(candidates, matches);
               found != candidates.end()) {
      return *found;
    }
  }
  if (excludes && !candidates.empty()) return candidates.front();
  fail_unmatched(variable, pattern);
}

void add_ports(std::vector<uint16_t>& ports, uint64_t first, uint64_t last) {
  for (uint64_t port = first; port <= std::min<uint64_t>(last, 65535); ++port)
    ports.push_back(static_cast<uint16_t>(port));
}

}  // namespace

std::optional<SocketAddress> parse_ip(const std::string& text, uint16_t port) {
  SocketAddress address;
  if (inet_pton(AF_INET, text.c_str(), &as_v4(address).sin_addr) == 1) {
    address.storage.ss_family = AF_INET;
    address.length = sizeof(sockaddr_in);
  } else if (inet_pton(AF_INET6, text.c_str(), &as_v6(address).sin6_addr) == 1) {
    address.storage.ss_family = AF_INET6;
    address.length = sizeof(sockaddr_in6);
  } else {
    return std::nullopt;
  }
  return with_port(address, port);
}

// The port is at the same place in both families.
SocketAddress with_port(SocketAddress address, uint16_t port) {
  as_v4(address).sin_port = htons(port);
  return address;
}

std::string ip_text(SocketAddress address) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  const void* ip = address.family() == AF_INET ? static_cast<void*>(&as_v4(address).sin_addr)
                                               : &as_v6(address).sin6_addr;
  inet_ntop(address.family(), ip, text.data(), text.size());
  return text.data();
}

std::string describe(const SocketAddress& address) {
  SocketAddress copy = address;
  return concat(ip_text(copy), " port ", ntohs(as_v4(copy).sin_port));
}

Interface first_interface() { return interface_named("the default interface", "^"); }

std::optional<Interface> chosen_interface() {
  if (const auto ip = environment_text("HCCL_IF_IP")) return interface_with_ip("HCCL_IF_IP", *ip);
  if (const auto pattern = environment_text("HCCL_SOCKET_IFNAME"))
    return interface_named("HCCL_SOCKET_IFNAME", *pattern);
  auto& fallback = per_process<DefaultAddress>();
  const std::lock_guard lock(fallback.mutex);
  if (!fallback.ip) return std::nullopt;
  if (fallback.ip->empty()) return first_interface();
  return parse_ip(*fallback.ip) ? interface_with_ip("the default address", *fallback.ip)
                                : interface_named("the default interface", "=" + *fallback.ip);
}

void set_default_address(const std::string& ip) {
  auto& fallback = per_process<DefaultAddress>();
  const std::lock_guard lock(fallback.mutex);
  fallback.ip = ip;
}

std::vector<uint16_t> allowed_ports() {
  std::vector<uint16_t> ports;
  if (const auto ranges = environment_text("HCCL_HOST_SOCKET_PORT_RANGE")) {
    if (lowered(*ranges) == "auto") return {0};
    for (const std::string& range : split_list(*ranges)) {
      const size_t dash = range.find('-');
      const uint64_t first = parse_number(range.substr(0, dash)).value_or(0);
      const uint64_t last =
          dash == std::string::npos ? first : parse_number(range.substr(dash + 1)).value_or(0);
      if (first == 0 || last < first || last > 65535 || ports.size() > 65535) {
        fail(HCCL_E_PARA, "HCCL_HOST_SOCKET_PORT_RANGE is ", in_quotes(*ranges),
             ", but must be auto, or ports and ranges such as 60000,60010-60020");
      }
      add_ports(ports, first, last);
    }
  } else if (const auto base = environment_number("HCCL_IF_BASE_PORT", 1024, 65520)) {
    add_ports(ports, *base, *base + 31);
  }
  if (ports.empty()) ports.push_back(0);
  return ports;
}

Descriptor listen_on(const Interface& interface) {
  for (const uint16_t port : allowed_ports()) {
    if (Descriptor listener = try_listen(with_port(interface.address, port))) return listener;
  }
  fail(HCCL_E_UNAVAIL,
       "every port that HCCL_HOST_SOCKET_PORT_RANGE or HCCL_IF_BASE_PORT allows is taken on ",
       interface.name, "; allow more, or set neither");
}

}  // namespace hccl4py::engine
