// The messages between this node and one other: their order, and their encryption.
//
// Each node makes an X25519 key pair for the job, and the rendezvous passes the public keys on. The
// secret of two nodes is the job's token followed by their shared X25519 secret. So whoever lacks
// the token cannot take part, and whoever merely reads the traffic learns no key, even with the
// token. Each direction has keys of its own, and numbers its messages from 0. The number is the
// nonce, and it tells a replay.
#pragma once

#include <map>
#include <optional>

#include "cipher.h"
#include "transport/net/wire.h"

namespace hccl4py::engine {

// Goes before each payload, as it is.
struct Record {
  // In the clear, and authenticated.
  struct Envelope {
    uint64_t job;
    uint64_t number;
    Node from;
    Node to;
  };

  Envelope envelope;
  Wire::Prefix prefix;
  Cipher::Tag tag;
};
static_assert(std::has_unique_object_representations_v<Record>);

class Session {
 public:
  // A key serves this many messages, which is at most 128 GiB: well within AES-GCM's limits.
  static constexpr uint64_t kMessagesPerKey = uint64_t{1} << 18;

  // With no secret in the options, nothing is encrypted and the keys are not read.
  Session(const Wire::Options& options, Node peer, const KeyPair* own_keys,
          const KeyPair::PublicKey& peers_key);

  // Returns the next message's record. If the payload is encrypted, `encrypted` gets the
  // ciphertext.
  Record seal(const Wire::Prefix& prefix, ByteView payload, Buffer& encrypted);
  // Gives the listener each message whose turn has come. A replay is dropped. False, with nothing
  // given, if the message is not authentic.
  bool open(Record record, ByteView payload, Wire::Listener& listener);

 private:
  // The info from which a key is derived.
  struct KeyInfo {
    std::array<char, 16> label{"hccl4py wire 1"};
    Node from;
    Node to;
    KeyPair::PublicKey senders_key;
    KeyPair::PublicKey receivers_key;
    uint64_t generation = 0;
  };
  static_assert(std::has_unique_object_representations_v<KeyInfo>);

  struct Direction {
    KeyInfo info;
    std::optional<Cipher> cipher{};
    uint64_t next = 0;
  };

  Cipher& cipher_for(Direction& direction, uint64_t number);

  const uint64_t job_;
  BufferPool& pool_;
  std::optional<SecretBytes> secret_;
  Direction outgoing_;
  Direction incoming_;
  // UCX does not promise to keep the order of messages.
  std::map<uint64_t, std::pair<Wire::Prefix, Buffer>> early_;
};

}  // namespace hccl4py::engine
