#include "session.h"

#include <algorithm>

namespace hccl4py::engine {
namespace {

template <class T>
ByteView bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

}  // namespace

Session::Session(const Wire::Options& options, Node peer, const KeyPair* own_keys,
                 const KeyPair::PublicKey& peers_key)
    : job_(options.job),
      pool_(options.pool),
      outgoing_{{.from = options.node, .to = peer, .senders_key = {}, .receivers_key = peers_key}},
      incoming_{{.from = peer, .to = options.node, .senders_key = peers_key, .receivers_key = {}}} {
  if (options.secret.empty()) return;
  outgoing_.info.senders_key = incoming_.info.receivers_key = own_keys->public_key();
  const std::span secret = secret_.emplace(options.secret.size() + KeyPair::kBytes).span();
  std::ranges::copy(options.secret, secret.begin());
  own_keys->agree(peers_key, secret.last<KeyPair::kBytes>());
}

Cipher& Session::cipher_for(Direction& direction, uint64_t number) {
  if (!direction.cipher || direction.info.generation != number / kMessagesPerKey) {
    direction.info.generation = number / kMessagesPerKey;
    direction.cipher.emplace(secret_->span(), bytes_of(direction.info), &direction == &outgoing_);
  }
  return *direction.cipher;
}

Record Session::seal(const Wire::Prefix& prefix, ByteView payload, Buffer& encrypted) {
  const uint64_t number = outgoing_.next++;
  Record record{{job_, number, outgoing_.info.from, outgoing_.info.to}, prefix, {}};
  if (!secret_) return record;
  encrypted = pool_.take(payload.size());
  record.tag = cipher_for(outgoing_, number)
                   .encrypt(number, bytes_of(record.envelope),
                            {{prefix, record.prefix.data()}, {payload, encrypted.bytes().data()}});
  return record;
}

bool Session::open(Record record, ByteView payload, Wire::Listener& listener) {
  if (payload.size() > kLargestMessageBytes) return false;
  const uint64_t number = record.envelope.number;
  Buffer plain = secret_ ? pool_.take(payload.size()) : pool_.copy(payload);
  if (secret_ &&
      !cipher_for(incoming_, number)
           .decrypt(number, bytes_of(record.envelope),
                    {{record.prefix, record.prefix.data()}, {payload, plain.bytes().data()}},
                    record.tag))
    return false;
  if (number != incoming_.next) {
    if (number > incoming_.next) early_.try_emplace(number, record.prefix, std::move(plain));
    return true;
  }
  listener.on_message(incoming_.info.from, record.prefix, std::move(plain));
  while (auto early = early_.extract(++incoming_.next))
    listener.on_message(incoming_.info.from, early.mapped().first,
                        std::move(early.mapped().second));
  return true;
}

}  // namespace hccl4py::engine
