#include "rendezvous/frames.h"

#include <utility>

namespace hccl4py::engine {
namespace {

struct FrameHeader {
  uint32_t kind;
  uint32_t code;
  uint32_t body_bytes;
};

}  // namespace

void fail_protocol() { fail(HCCL_E_INTERNAL, "a malformed message arrived during the rendezvous"); }

std::string Frame::encode() const {
  return to_bytes(FrameHeader{kind, code, static_cast<uint32_t>(body.size())}) + body;
}

std::optional<Frame> Frame::take(std::string& buffer, size_t most_bytes) {
  if (buffer.size() < sizeof(FrameHeader)) return std::nullopt;
  const auto header =
      from_bytes<FrameHeader>(std::string_view(buffer).substr(0, sizeof(FrameHeader)));
  if (header.kind < kWelcome || header.kind > kLabels || header.body_bytes > most_bytes ||
      (header.kind == kFailure && header.code == HCCL_SUCCESS)) {
    fail_protocol();
  }
  if (buffer.size() - sizeof header < header.body_bytes) return std::nullopt;
  Frame frame{static_cast<Kind>(header.kind), header.code,
              buffer.substr(sizeof header, header.body_bytes)};
  buffer.erase(0, sizeof header + header.body_bytes);
  return frame;
}

const Mac& EncodedFrame::hash() const {
  if (!hash_) hash_ = hmac("", bytes_);
  return *hash_;
}

Mac Signer::next_signature(const EncodedFrame& frame) {
  return hmac(to_bytes(*key_), to_bytes(frames_++) + to_bytes(frame.hash()));
}

std::string Signer::sign(const EncodedFrame& frame) {
  return key_ ? frame.bytes() + to_bytes(next_signature(frame)) : frame.bytes();
}

std::optional<Frame> Signer::take(std::string& buffer, size_t most_bytes) {
  if (!key_) return Frame::take(buffer, most_bytes);
  if (!unsigned_) unsigned_ = Frame::take(buffer, most_bytes);
  if (!unsigned_ || buffer.size() < sizeof(Mac)) return std::nullopt;
  const auto signature = from_bytes<Mac>(std::string_view(buffer).substr(0, sizeof(Mac)));
  buffer.erase(0, sizeof signature);
  std::optional<Frame> frame = std::exchange(unsigned_, std::nullopt);
  if (!are_equal(signature, next_signature(*frame))) {
    fail(HCCL_E_NETWORK,
         "a message of the rendezvous failed authentication; something between the machines has "
         "altered or forged it");
  }
  return frame;
}

std::string join_shares(std::span<const std::string> shares) {
  std::string body;
  for (const std::string& share : shares)
    body += to_bytes(static_cast<uint32_t>(share.size())) + share;
  return body;
}

std::vector<std::string> split_shares(std::string_view body, size_t count) {
  std::vector<std::string> shares;
  while (shares.size() < count) {
    const auto bytes = from_bytes<uint32_t>(body.substr(0, sizeof(uint32_t)));
    body.remove_prefix(sizeof bytes);
    if (bytes > body.size()) fail_protocol();
    shares.emplace_back(body.substr(0, bytes));
    body.remove_prefix(bytes);
  }
  if (!body.empty()) fail_protocol();
  return shares;
}

}  // namespace hccl4py::engine
