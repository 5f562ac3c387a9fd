#include "cipher.h"

#include <openssl/err.h>
#include <openssl/kdf.h>

#include <cstring>
#include <stdexcept>
#include <string>

namespace hccl4py::engine {
namespace {

using KeyContext = Owned<EVP_PKEY_CTX, EVP_PKEY_CTX_free>;

void require(bool has_worked, const char* action) {
  if (has_worked) return;
  const char* const reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();  // The thread's queue is shared with Python's ssl.
  throw std::runtime_error(std::string("OpenSSL could not ") + action + ": " +
                           (reason != nullptr ? reason : "no reason given"));
}

const unsigned char* chars(ByteView bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}
unsigned char* chars(std::byte* bytes) { return reinterpret_cast<unsigned char*>(bytes); }
int length(ByteView bytes) { return static_cast<int>(bytes.size()); }

SecretBytes derive_key(ByteView secret, ByteView info, size_t size) {
  SecretBytes key(size);
  const KeyContext context(EVP_PKEY_CTX_new_id(EVP_PKEY_HKDF, nullptr));
  require(context && EVP_PKEY_derive_init(context.get()) > 0 &&
              EVP_PKEY_CTX_set_hkdf_md(context.get(), EVP_sha256()) > 0 &&
              EVP_PKEY_CTX_set1_hkdf_key(context.get(), chars(secret), length(secret)) > 0 &&
              EVP_PKEY_CTX_add1_hkdf_info(context.get(), chars(info), length(info)) > 0 &&
              EVP_PKEY_derive(context.get(), chars(key.span().data()), &size) > 0,
          "derive a key");
  return key;
}

}  // namespace

KeyPair::KeyPair() {
  // A program may close its communicator in an exit handler, which could run after OpenSSL's own.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  const KeyContext context(EVP_PKEY_CTX_new_id(EVP_PKEY_X25519, nullptr));
  EVP_PKEY* key = nullptr;
  require(context && EVP_PKEY_keygen_init(context.get()) > 0 &&
              EVP_PKEY_keygen(context.get(), &key) > 0,
          "make an X25519 key");
  key_.reset(key);
}

KeyPair::KeyPair(ByteView private_key)
    : key_(EVP_PKEY_new_raw_private_key(EVP_PKEY_X25519, nullptr, chars(private_key),
                                        private_key.size())) {
  require(key_ != nullptr, "read an X25519 key");
}

KeyPair::PublicKey KeyPair::public_key() const {
  PublicKey key{};
  size_t size = key.size();
  require(EVP_PKEY_get_raw_public_key(key_.get(), chars(key.data()), &size) > 0,
          "give a public key");
  return key;
}

void KeyPair::agree(const PublicKey& theirs, std::span<std::byte, kBytes> shared) const {
  const Owned<EVP_PKEY, EVP_PKEY_free> peer(
      EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, nullptr, chars(theirs), theirs.size()));
  const KeyContext context(EVP_PKEY_CTX_new(key_.get(), nullptr));
  size_t size = shared.size();
  require(peer && context && EVP_PKEY_derive_init(context.get()) > 0 &&
              EVP_PKEY_derive_set_peer(context.get(), peer.get()) > 0 &&
              EVP_PKEY_derive(context.get(), chars(shared.data()), &size) > 0,
          "agree on a secret");
}

Cipher::Cipher(ByteView secret, ByteView info, bool encrypts) : context_(EVP_CIPHER_CTX_new()) {
  const EVP_CIPHER* const aes = EVP_aes_128_gcm();
  const SecretBytes key = derive_key(secret, info, EVP_CIPHER_key_length(aes));
  require(context_ && EVP_CipherInit_ex(context_.get(), aes, nullptr, chars(key.span()), nullptr,
                                        encrypts ? 1 : 0) > 0,
          "set up AES-GCM");
}

void Cipher::run(uint64_t number, ByteView associated, std::initializer_list<Part> parts) {
  std::array<unsigned char, 12> nonce{};
  std::memcpy(nonce.data() + 4, &number, sizeof number);
  const auto update = [&](ByteView from, std::byte* to) {
    int written = 0;
    return from.empty() ||
           EVP_CipherUpdate(context_.get(), chars(to), &written, chars(from), length(from)) > 0;
  };
  require(EVP_CipherInit_ex(context_.get(), nullptr, nullptr, nullptr, nonce.data(), -1) > 0 &&
              update(associated, nullptr),
          "begin a message");
  for (const Part& part : parts) require(update(part.from, part.to), "run AES-GCM");
}

bool Cipher::finish() {
  std::array<unsigned char, EVP_MAX_BLOCK_LENGTH> unused;  // GCM holds no bytes back.
  int written = 0;
  return EVP_CipherFinal_ex(context_.get(), unused.data(), &written) > 0;
}

Cipher::Tag Cipher::encrypt(uint64_t number, ByteView associated,
                            std::initializer_list<Part> parts) {
  run(number, associated, parts);
  Tag tag{};
  require(finish() && EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_GET_TAG, length(tag),
                                          tag.data()) > 0,
          "end a message");
  return tag;
}

bool Cipher::decrypt(uint64_t number, ByteView associated, std::initializer_list<Part> parts,
                     Tag tag) {
  run(number, associated, parts);
  require(EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_SET_TAG, length(tag), tag.data()) > 0,
          "take a tag");
  if (finish()) return true;
  ERR_clear_error();
  return false;
}

}  // namespace hccl4py::engine
