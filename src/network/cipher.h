// The primitives of session.h, all OpenSSL's. Failures are std::runtime_error.
#pragma once

#include <openssl/evp.h>

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "owned.h"

namespace hccl4py::engine {

using ByteView = std::span<const std::byte>;

// Key material, which is wiped when it goes.
class SecretBytes {
 public:
  explicit SecretBytes(size_t size) : bytes_(size) {}
  SecretBytes(SecretBytes&&) = default;
  SecretBytes& operator=(SecretBytes&&) = delete;
  ~SecretBytes() { OPENSSL_cleanse(bytes_.data(), bytes_.size()); }

  std::span<std::byte> span() { return bytes_; }
  ByteView span() const { return bytes_; }

 private:
  std::vector<std::byte> bytes_;
};

// X25519 (RFC 7748).
class KeyPair {
 public:
  static constexpr size_t kBytes = 32;  // Of either key, and of a shared secret.
  using PublicKey = std::array<std::byte, kBytes>;

  // A fresh pair.
  KeyPair();
  explicit KeyPair(ByteView private_key);

  PublicKey public_key() const;
  void agree(const PublicKey& theirs, std::span<std::byte, kBytes> shared) const;

 private:
  Owned<EVP_PKEY, EVP_PKEY_free> key_;
};

// AES-128-GCM in one direction. A message's nonce is four zero bytes and then its number.
class Cipher {
 public:
  using Tag = std::array<std::byte, 16>;
  // A piece of a message. `to` may be where `from` is.
  struct Part {
    ByteView from;
    std::byte* to;
  };

  // The key is HKDF-SHA-256 (RFC 5869) of `secret` and `info`, with no salt.
  Cipher(ByteView secret, ByteView info, bool encrypts);

  // No number may be used twice.
  Tag encrypt(uint64_t number, ByteView associated, std::initializer_list<Part> parts);
  // False if the message is not authentic. What has been written must then not be used.
  bool decrypt(uint64_t number, ByteView associated, std::initializer_list<Part> parts, Tag tag);

 private:
  void run(uint64_t number, ByteView associated, std::initializer_list<Part> parts);
  bool finish();

  Owned<EVP_CIPHER_CTX, EVP_CIPHER_CTX_free> context_;
};

}  // namespace hccl4py::engine
