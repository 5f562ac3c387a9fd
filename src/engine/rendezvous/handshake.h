// How a client and the server prove to each other that they know the token, without sending it.
//
// Over TCP the server opens with a random challenge, so that a recorded Hello is of no use. A local
// socket needs none: the kernel vouches for both ends. The client then sends a Hello, and the
// server answers kWelcome with its own proof, or kRefusal. Until then, neither believes the other.
// Afterwards, every frame over TCP is signed with a key that comes of the handshake.
#pragma once

#include "rendezvous/endpoint.h"
#include "rendezvous/frames.h"
#include "support/hmac.h"

namespace hccl4py::engine {

inline constexpr Digest kNoChallenge{{0, 0}};

// The code of a kRefusal.
enum class Refusal : uint8_t { kOtherJob, kOtherSecret };

enum class Direction : uint8_t { kToServer, kToClient };

struct Hello {
  uint64_t protocol;
  Digest job;
  Digest nonce;
  uint32_t size;
  uint32_t rank;
  Mac proof;

  static Hello make(const Endpoint& endpoint, const Digest& challenge, uint32_t size,
                    uint32_t rank) {
    Hello hello{kProtocol, endpoint.job, Digest::random(), size, rank, {}};
    hello.proof = hello.sign("client", endpoint, challenge);
    return hello;
  }

  bool is_proven(const Endpoint& endpoint, const Digest& challenge) const {
    return are_equal(proof, sign("client", endpoint, challenge));
  }

  Mac servers_proof(const Endpoint& endpoint, const Digest& challenge) const {
    return sign("server", endpoint, challenge);
  }

  // For the frames that follow, in one direction; none on a local socket.
  Signer signer_for(Direction direction, const Endpoint& endpoint, const Digest& challenge) const {
    return challenge == kNoChallenge
               ? Signer()
               : Signer(sign(direction == Direction::kToServer ? "frames to the server"
                                                               : "frames to a client",
                             endpoint, challenge));
  }

 private:
  Mac sign(const char* role, const Endpoint& endpoint, const Digest& challenge) const {
    return hmac(to_bytes(endpoint.token),
                role + to_bytes(challenge) + to_bytes(*this).substr(0, offsetof(Hello, proof)));
  }
};

}  // namespace hccl4py::engine
