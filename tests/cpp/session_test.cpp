// Two sessions, with the test as the network between them.
#include "../../src/network/session.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <iomanip>
#include <random>

#include "concat.h"

namespace hccl4py::engine {
namespace {

ByteView bytes_of_text(std::string_view text) { return std::as_bytes(std::span(text)); }

std::string hex_of(ByteView bytes) {
  std::string text;
  for (const std::byte byte : bytes)
    text += concat(std::hex, std::setfill('0'), std::setw(2), static_cast<int>(byte));
  return text;
}

struct Sealed {
  Record record;
  std::vector<std::byte> payload;
};

class End final : Wire::Listener {
 public:
  End(Node node, const KeyPair& own, const KeyPair& peers, std::string_view secret = "token")
      : session_({nullptr, nullptr, node, 7, bytes_of_text(secret), pool_}, 1 - node, &own,
                 peers.public_key()) {}

  Sealed seal(std::string_view text) {
    Buffer encrypted;
    const Record record = session_.seal({}, bytes_of_text(text), encrypted);
    return {record, {encrypted.bytes().begin(), encrypted.bytes().end()}};
  }
  bool open(const Sealed& sealed) { return session_.open(sealed.record, sealed.payload, *this); }

  std::vector<std::string> heard;

 private:
  void on_message(Node /*from*/, const Wire::Prefix& /*prefix*/, Buffer payload) override {
    heard.emplace_back(reinterpret_cast<const char*>(payload.bytes().data()),
                       payload.bytes().size());
  }
  void on_broken(Node /*node*/) noexcept override {}
  void on_forged(Node /*node*/) noexcept override {}

  BufferPool pool_;
  Session session_;
};

class Sessions : public testing::Test {
 protected:
  const KeyPair first_keys_{bytes_of_text(std::string(32, 1))};
  const KeyPair second_keys_{bytes_of_text(std::string(32, 2))};
  End first_{0, first_keys_, second_keys_};
  End second_{1, second_keys_, first_keys_};
};

// The values come from PyCryptodome, which does not use OpenSSL.
TEST_F(Sessions, EncryptAsAnotherLibraryDoesAndChangeTheirKey) {
  const auto next = [&] {
    const Sealed sealed = first_.seal("weights");
    EXPECT_TRUE(second_.open(sealed));
    return hex_of(sealed.payload) + " " + hex_of(sealed.record.tag);
  };
  EXPECT_EQ(next(), "9e5cedf830aa6e 4e2d864d4007020fe4c6151cbb01774a");
  for (uint64_t number = 1; number < Session::kMessagesPerKey; ++number) first_.seal("");
  EXPECT_EQ(next(), "f50e1f1a08dd0b 98513515f2c749c0addb7c38b3ef1e9c");
}

TEST_F(Sessions, UseNoMessageWithAnyBitChanged) {
  const Sealed sealed = first_.seal("weights");
  for (size_t bit = 0; bit < 8 * (sizeof(Record) + sealed.payload.size()); ++bit) {
    Sealed altered = sealed;
    const auto record = std::as_writable_bytes(std::span(&altered.record, 1));
    (bit / 8 < record.size() ? record[bit / 8] : altered.payload[bit / 8 - record.size()]) ^=
        std::byte{1} << bit % 8;
    EXPECT_FALSE(second_.open(altered)) << "bit " << bit;
  }
  EXPECT_FALSE(second_.open({sealed.record, {sealed.payload.begin(), sealed.payload.end() - 1}}));
  EXPECT_TRUE(second_.heard.empty());
}

TEST_F(Sessions, UseNoMessageOfAnotherDirectionRunOrToken) {
  EXPECT_FALSE(second_.open(second_.seal("reflected")));
  EXPECT_FALSE(second_.open(End(0, first_keys_, KeyPair()).seal("of an earlier run")));
  EXPECT_FALSE(second_.open(End(0, KeyPair(), second_keys_).seal("with the token alone")));
  EXPECT_FALSE(second_.open(End(0, first_keys_, second_keys_, "guess").seal("with no token")));
  EXPECT_TRUE(second_.heard.empty());
}

TEST_F(Sessions, DeliverOnceAndInOrderWhateverIsRepeatedOrOvertaken) {
  std::vector<std::string> texts;
  std::vector<Sealed> traffic;
  for (int number = 0; number < 50; ++number)
    traffic.insert(traffic.end(), 3, first_.seal(texts.emplace_back(std::to_string(number))));
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::ranges::shuffle(traffic, random);
  for (const Sealed& sealed : traffic) EXPECT_TRUE(second_.open(sealed));
  EXPECT_EQ(second_.heard, texts);
}

}  // namespace
}  // namespace hccl4py::engine
