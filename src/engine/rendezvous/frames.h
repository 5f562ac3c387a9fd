// What is said at a rendezvous, where ranks find one another.
//
// After the handshake, round after round, each client sends one kShare and gets back everyone's in
// a kGathered, until the last round. Either side may end the rendezvous with kFailure. Over a local
// socket the first kGathered also carries a fresh memory file.
#pragma once

#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/digest.h"
#include "support/error.h"
#include "support/hmac.h"
#include "support/protocol.h"

namespace hccl4py::engine {

struct Frame {
  enum Kind : uint32_t {
    kWelcome = 1,
    kChallenge,
    kRefusal,
    kShare,
    kLastShare,
    kGathered,
    kFailure,
    kGiveUp,
    kLabels,  // From a client, since a server that a root info has started has no labels.
  };

  Kind kind;
  uint32_t code;     // Of kFailure and kRefusal.
  std::string body;  // Of kGiveUp: the limit that the client has reached.

  static Frame of(const Error& error) { return {kFailure, error.result(), error.encode()}; }
  Error failure() const { return Error::decode(static_cast<HcclResult>(code), body); }

  std::string encode() const;
  // Removes a frame from the front of `buffer`, if a whole one is there. Fails on one whose body
  // would exceed `most_bytes`.
  static std::optional<Frame> take(std::string& buffer, size_t most_bytes);
};

// A frame on its way to any number of connections.
class EncodedFrame {
 public:
  EncodedFrame(const Frame& frame) : bytes_(frame.encode()) {}

  const std::string& bytes() const { return bytes_; }
  // Worked out once, since a kGathered is large and goes to every client.
  const Mac& hash() const;

 private:
  std::string bytes_;
  mutable std::optional<Mac> hash_;
};

// One direction of a connection. With a key, each frame is followed by the HMAC of its number and
// its hash, so no frame can be altered, forged or replayed.
class Signer {
 public:
  Signer() = default;
  explicit Signer(const Mac& key) : key_(key) {}

  std::string sign(const EncodedFrame& frame);
  // As Frame::take. Fails with NETWORK if the signature is wrong.
  std::optional<Frame> take(std::string& buffer, size_t most_bytes);

 private:
  Mac next_signature(const EncodedFrame& frame);

  std::optional<Mac> key_;
  uint64_t frames_ = 0;
  std::optional<Frame> unsigned_;  // Taken, while its signature is on its way.
};

inline constexpr size_t kMostShareBytes = size_t{16} * 1024;

std::string join_shares(std::span<const std::string> shares);
std::vector<std::string> split_shares(std::string_view body, size_t count);

[[noreturn]] void fail_protocol();

template <class T>
std::string to_bytes(const T& value) {
  static_assert(std::has_unique_object_representations_v<T>);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class T>
T from_bytes(std::string_view bytes) {
  if (bytes.size() != sizeof(T)) fail_protocol();
  T value;
  std::memcpy(static_cast<void*>(&value), bytes.data(), sizeof value);
  return value;
}

}  // namespace hccl4py::engine
