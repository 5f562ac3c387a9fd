// Where a rendezvous is, and the token that admits a client.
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

  // The rest is for failures. The clients' ranks in the communicator, and the numbers by which
  // messages call them; each list is empty if it would be 0, 1, ...
  std::vector<uint32_t> ranks{};
  std::vector<uint32_t> labels{};
  std::string source_of_ranks{};
  std::string advice_on_repeats{};
  std::string advice_on_refusal{};
  std::string job_settings = "HCCL4PY_JOB_ID";
  std::string advice_on_port = "give the job another host_port in the rank table";

  uint32_t rank_of(uint32_t client) const { return client < ranks.size() ? ranks[client] : client; }
  uint32_t label_of(uint32_t client) const {
    return client < labels.size() ? labels[client] : client;
  }
  SocketAddress local() const { return local_address("meet", place); }

  // A further rendezvous, for some of the same clients on one machine.
  Endpoint derive(const Digest& purpose, std::vector<uint32_t> client_ranks,
                  std::vector<uint32_t> client_labels) const {
    return {.place = Digest(place).add(purpose),
            .token = Digest(token).add(purpose),
            .job = Digest(job).add(purpose),
            .ranks = std::move(client_ranks),
            .labels = std::move(client_labels)};
  }
};

// Starts a server in this process.
HcclRootInfo make_root_info(bool takes_any_port = false);
// Whether ranks on other machines can use the root info.
bool opens_port(const HcclRootInfo& info);
// Fails with PARA for anything that make_root_info did not make.
Endpoint read_root_info(const HcclRootInfo& info);

}  // namespace hccl4py::engine
