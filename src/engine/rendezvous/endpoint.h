// Where a meeting is, and the token that lets one in.
#pragma once

#include <hccl/hccl_types.h>

#include <optional>
#include <string>
#include <vector>

#include "support/digest.h"
#include "support/socket_address.h"

namespace hccl4py::engine {

struct Invitation {
  Digest place;  // Names the local socket, so every user on the machine can see it.
  Digest token;
  // Set if the meeting is to be reached over TCP.
  std::optional<SocketAddress> remote{};

  enum class Hosting : uint8_t {
    kStanding,    // The host was there before the invitation went out.
    kFirstGuest,  // Whoever comes first hosts it.
    kRankZero,
  };
  Hosting hosting = Hosting::kFirstGuest;

  // For messages: the ranks that the guests are known by, if not 0, 1, ..., and what to do about a
  // rank that comes twice.
  std::vector<uint32_t> names{};
  std::string advice_on_repeats{};

  SocketAddress local() const { return local_address("meet", place); }

  // A further meeting, for some of the same guests on one machine.
  Invitation derive(const Digest& purpose, std::vector<uint32_t> guest_names) const {
    return {.place = Digest(place).add(purpose),
            .token = Digest(token).add(purpose),
            .names = std::move(guest_names)};
  }
};

// Starts a host in this process.
HcclRootInfo make_root_info();
// Fails with PARA for anything that make_root_info did not make.
Invitation read_root_info(const HcclRootInfo& info);

}  // namespace hccl4py::engine
