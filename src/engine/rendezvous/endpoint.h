// Where a rendezvous is, and the token that lets one in.
#pragma once

#include <hccl/hccl_types.h>

#include <optional>
#include <string>
#include <vector>

#include "support/digest.h"
#include "support/socket_address.h"

namespace hccl4py::engine {

struct Endpoint {
  Digest place;  // Names the local socket, so every user on the machine can see it.
  Digest token;
  Digest job = place;  // Public too, and the same on every machine.
  // Set if the rendezvous is to be reached over TCP.
  std::optional<SocketAddress> remote{};

  enum class Serving : uint8_t {
    kStanding,     // The server was there before the endpoint went out.
    kFirstClient,  // Whoever comes first serves it.
    kRankZero,
    kIntroduction,  // Rank 0 too, but the caller does the retrying; see introduction.h.
  };
  Serving serving = Serving::kFirstClient;

  // The rest is for messages. `names` are the ranks that the clients are known by, if not 0, 1, ...
  std::vector<uint32_t> names{};
  std::string source_of_ranks{};
  std::string advice_on_repeats{};
  std::string advice_on_refusal{};
  std::string advice_on_port = "give the job another host_port in the rank table";

  SocketAddress local() const { return local_address("meet", place); }

  // A further rendezvous, for some of the same clients on one machine.
  Endpoint derive(const Digest& purpose, std::vector<uint32_t> client_names) const {
    return {.place = Digest(place).add(purpose),
            .token = Digest(token).add(purpose),
            .job = Digest(job).add(purpose),
            .names = std::move(client_names)};
  }
};

// Starts a server in this process.
HcclRootInfo make_root_info();
// Whether ranks on other machines can use the root info.
bool opens_port(const HcclRootInfo& info);
// Fails with PARA for anything that make_root_info did not make.
Endpoint read_root_info(const HcclRootInfo& info);

}  // namespace hccl4py::engine
