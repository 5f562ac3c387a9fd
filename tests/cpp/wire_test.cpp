// Two wires on loopback, driven turn by turn, so that a test can stop at any point of a connect.
#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <poll.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <random>
#include <thread>

#include "support/clock.h"
#include "transport/net/module_loader.h"

namespace hccl4py::engine {
namespace {

// A few small messages come first. The rest fill a socket, and UCX sends them in different ways.
constexpr size_t kSmallMessages = 4;
constexpr size_t kMessages = 64;
size_t size_of(size_t message) {
  return message < kSmallMessages || message % 2 == 0 ? 8 : kLargestMessageBytes;
}

class Peer final : Wire::Listener {
 public:
  Peer(Node node, uint64_t job, std::string_view secret) {
    // UCX reports each connection that is refused.
    setenv("UCX_LOG_LEVEL", "fatal", 0);
    // A user's settings for an MPI, under which UCX would abort.
    for (const char* name : {"UCX_RNDV_THRESH", "UCX_ZCOPY_THRESH"}) setenv(name, "0", 0);
    for (const char* name : {"UCX_PROTO_ENABLE", "UCX_RESOLVE_REMOTE_EP_ID"}) setenv(name, "y", 0);
    sockaddr_in loopback{};
    loopback.sin_family = AF_INET;
    loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    wire = open_wire({"lo", reinterpret_cast<sockaddr*>(&loopback), node, job,
                      std::as_bytes(std::span(secret)), pool_},
                     *this);
  }

  // Each message is filled with its number, in one buffer.
  void send_all(Node to, size_t messages = kMessages) {
    for (; sent < messages && !has_lost; ++sent) {
      const auto number = static_cast<std::byte>(sent);
      std::ranges::fill(bytes_, number);
      wire->send(to, {number}, std::span(bytes_).first(size_of(sent)));
    }
  }

  size_t sent = 0;
  size_t received = 0;
  bool has_lost = false;
  bool has_seen_forgery = false;

 private:
  void on_message(Node /*from*/, const Wire::Prefix& prefix, Buffer payload) override {
    const auto number = static_cast<std::byte>(received);
    EXPECT_EQ(prefix[0], number);
    EXPECT_TRUE(std::ranges::equal(payload.bytes(), std::vector(size_of(received++), number)));
  }
  void on_broken(Node /*node*/) noexcept override { has_lost = true; }
  void on_forged(Node /*node*/) noexcept override { has_seen_forgery = true; }

  std::vector<std::byte> bytes_{kLargestMessageBytes};
  BufferPool pool_;

 public:
  std::unique_ptr<Wire> wire;
};

class WirePair {
 public:
  // Odd seeds encrypt.
  explicit WirePair(uint32_t seed, uint64_t second_job = 1,
                    std::string_view second_secret = "token")
      : peers{Peer(0, 1, seed % 2 == 1 ? "token" : ""),
              Peer(1, second_job, seed % 2 == 1 ? second_secret : "")},
        chance(seed) {
    const std::vector addresses{peers[0].wire->address(), peers[1].wire->address()};
    for (const Peer& peer : peers) peer.wire->learn_addresses(addresses);
  }

  // As a sleeping rank would, it makes progress only if the wire says that there is some to make.
  // The pause lets UCX's own thread accept a connection.
  void turn(uint32_t node) {
    std::this_thread::sleep_for(200us);
    if (!peers[node].wire) return;
    pollfd wake{peers[node].wire->arm(), POLLIN, 0};
    if (wake.fd < 0 || poll(&wake, 1, 0) != 0) peers[node].wire->progress();
  }

  // The nodes take turns in a random order.
  bool run_until(const auto& is_done) {
    for (const Instant end = Clock::now() + 60s; !is_done() && Clock::now() < end;)
      turn(chance() % 2);
    return is_done();
  }

  bool is_sent(Node node) const { return peers[node].wire->unsent_bytes(1 - node) == 0; }

  std::array<Peer, 2> peers;
  std::mt19937 chance;
};

constexpr uint32_t kTurnsOfAConnect = 14;

TEST(Wire, DeliversInOrderWheneverTheSecondNodeStartsToSend) {
  for (uint32_t turns = 0; turns < kTurnsOfAConnect; ++turns) {
    WirePair pair(turns);
    pair.peers[0].send_all(1);
    for (uint32_t turn = 1; turn <= turns; ++turn) pair.turn(turn % 2);
    pair.peers[1].send_all(0);
    ASSERT_TRUE(pair.run_until([&] {
      return pair.peers[0].received == kMessages && pair.peers[1].received == kMessages &&
             pair.is_sent(0) && pair.is_sent(1);
    })) << "after "
        << turns << " turns";
  }
}

// A send to a node that has left ends the connection, and discards what has not been read from it.
TEST(Wire, ANodeMaySendAndLeaveBetweenTheOthersFirstMessages) {
  for (uint32_t seed = 0; seed < 12; ++seed) {
    WirePair pair(seed);
    Peer& leaver = pair.peers[0];
    Peer& survivor = pair.peers[1];
    if (seed % 2 == 0) leaver.send_all(1, 1);
    survivor.send_all(0, kSmallMessages);
    const size_t held_bytes = survivor.wire->unsent_bytes(0);
    ASSERT_TRUE(pair.run_until([&] { return survivor.wire->unsent_bytes(0) < held_bytes; }));
    leaver.send_all(1, kSmallMessages);
    for (int turns = 0; turns < 1000 && !pair.is_sent(0); ++turns) pair.turn(0);
    pair.turn(0);
    leaver.wire.reset();
    ASSERT_TRUE(pair.run_until([&] { return survivor.has_lost; }));
    EXPECT_EQ(survivor.received, kSmallMessages) << "seed " << seed;
  }
}

TEST(Wire, IgnoresANodeOfAnotherJob) {
  WirePair pair(/*seed=*/0, /*second_job=*/2);
  pair.peers[0].send_all(1);
  for (uint32_t turn = 0; turn < 10 * kTurnsOfAConnect; ++turn) pair.turn(turn % 2);
  EXPECT_FALSE(pair.peers[1].wire->is_in_contact(0));
  EXPECT_EQ(pair.peers[1].received, 0);
}

TEST(Wire, UsesNothingFromANodeWithAnotherSecret) {
  WirePair pair(/*seed=*/1, /*second_job=*/1, "guess");
  pair.peers[1].send_all(0);
  ASSERT_TRUE(pair.run_until([&] { return pair.peers[0].has_seen_forgery && pair.is_sent(1); }));
  EXPECT_EQ(pair.peers[0].received, 0);
}

TEST(Wire, ANodeMayLeaveAtAnyPointOfAConnect) {
  for (uint32_t turns = 0; turns < kTurnsOfAConnect; ++turns) {
    for (const uint32_t leaver : {0, 1}) {
      for (const bool both_send : {false, true}) {
        SCOPED_TRACE(testing::Message() << "node " << leaver << " left after " << turns);
        WirePair pair(turns);
        pair.peers[0].send_all(1);
        if (both_send) pair.peers[1].send_all(0);
        for (uint32_t turn = 1; turn <= turns; ++turn) pair.turn(turn % 2);
        pair.peers[leaver].wire.reset();
        Peer& survivor = pair.peers[1 - leaver];
        survivor.send_all(leaver);
        ASSERT_TRUE(pair.run_until([&] { return survivor.has_lost && pair.is_sent(1 - leaver); }));
      }
    }
  }
}

}  // namespace
}  // namespace hccl4py::engine
