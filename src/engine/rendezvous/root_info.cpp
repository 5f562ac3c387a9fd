#include <netinet/in.h>

#include <algorithm>
#include <array>

#include "rendezvous/endpoint.h"
#include "rendezvous/frames.h"
#include "rendezvous/server.h"
#include "sockets/interface.h"
#include "sockets/socket.h"
#include "transport/topology.h"

namespace hccl4py::engine {
namespace {

// The start of a root info; the rest is zeros.
struct RootInfoContent {
  uint64_t protocol;
  Digest place;
  Digest token;
  Digest machine;
  uint32_t address_bytes;  // Zero if no port was opened.
  std::array<char, sizeof(sockaddr_in6)> address;
  Digest checksum;

  Digest compute_checksum() const {
    return Digest().add(
        std::string_view(to_bytes(*this)).substr(0, offsetof(RootInfoContent, checksum)));
  }
};

Endpoint endpoint_of(const RootInfoContent& content) {
  return {.place = content.place,
          .token = content.token,
          .serving = Endpoint::Serving::kStanding,
          .advice_on_refusal = "Get a new root info"};
}

}  // namespace

HcclRootInfo make_root_info(bool takes_any_port) {
  RootInfoContent content{};
  content.protocol = kProtocol;
  content.place = Digest::random();
  content.token = Digest::random();
  content.machine = machine_identity();
  std::vector<Descriptor> listeners;
  listeners.push_back(try_listen(endpoint_of(content).local()));
  if (const auto interface = chosen_interface()) {
    listeners.push_back(takes_any_port ? try_listen(with_port(interface->address, 0))
                                       : listen_on(*interface));
    const SocketAddress address = address_of(listeners.back());
    content.address_bytes = address.length;
    std::memcpy(content.address.data(), address.get(), address.length);
  }
  content.checksum = content.compute_checksum();
  start_server(std::move(listeners), endpoint_of(content));
  HcclRootInfo info{};
  std::memcpy(info.internal, &content, sizeof content);
  return info;
}

bool opens_port(const HcclRootInfo& info) {
  return from_bytes<RootInfoContent>({info.internal, sizeof(RootInfoContent)}).address_bytes != 0;
}

Endpoint read_root_info(const HcclRootInfo& info) {
  if (std::ranges::all_of(info.internal, [](char byte) { return byte == 0; })) {
    fail(HCCL_E_PARA,
         "root_info is all zeros; get one from HcclGetRootInfo on one rank, and send it to the "
         "others");
  }
  const auto content = from_bytes<RootInfoContent>({info.internal, sizeof(RootInfoContent)});
  if (content.protocol != kProtocol || content.checksum != content.compute_checksum() ||
      content.address_bytes > content.address.size()) {
    fail(HCCL_E_PARA, "root_info is damaged, or comes from another library or version; send all ",
         HCCL_ROOT_INFO_BYTES, " bytes as binary data, since they contain zeros");
  }
  Endpoint endpoint = endpoint_of(content);
  if (content.machine == machine_identity()) return endpoint;
  if (content.address_bytes == 0) {
    fail(HCCL_E_PARA,
         "root_info was made on another machine (or in another container), which opened no port; "
         "to span machines, set HCCL_IF_IP or HCCL_SOCKET_IFNAME on every rank");
  }
  SocketAddress address;
  address.length = content.address_bytes;
  std::memcpy(address.get(), content.address.data(), address.length);
  endpoint.remote = address;
  return endpoint;
}

}  // namespace hccl4py::engine
