// Two wires on loopback, driven turn by turn, so that a test can stop at any point of a connect.
#include <arpa/inet.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <thread>

#include "support/clock.h"
#include "transport/net/ucx_loader.h"

namespace hccl4py::engine {
namespace {

constexpr size_t kLargeBytes = size_t{128} * 1024;
// Enough to fill a socket, and of sizes that UCX sends in different ways.
constexpr size_t kMessages = 64;
size_t size_of(size_t message) { return message % 2 == 0 ? 8 : kLargeBytes; }

class Peer final : Wire::Listener {
 public:
  Peer() {
    // UCX reports each connection that is refused.
    setenv("UCX_LOG_LEVEL", "fatal", 0);
    sockaddr_in loopback{};
    loopback.sin_family = AF_INET;
    loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    wire = open_ucx_wire({"lo", reinterpret_cast<sockaddr*>(&loopback), kLargeBytes + 1}, *this);
  }

  void send_all(uint32_t to) {
    for (; sent < kMessages && !has_lost; ++sent) {
      const std::span payload(bytes_.data(), size_of(sent));
      wire->send(to, payload.first(1), payload, nullptr);
    }
  }

  size_t sent = 0;
  size_t returned = 0;
  size_t received = 0;
  bool has_lost = false;

 private:
  void on_message(std::span<const std::byte> /*prefix*/,
                  std::span<const std::byte> payload) noexcept override {
    EXPECT_EQ(payload.size(), size_of(received++));
  }
  void on_sent(void* /*cookie*/) noexcept override { ++returned; }
  void on_lost(uint32_t /*node*/) noexcept override { has_lost = true; }

  std::vector<std::byte> bytes_{kLargeBytes};

 public:
  std::unique_ptr<Wire> wire;
};

class WirePair {
 public:
  WirePair() {
    const std::vector addresses{peers[0].wire->address(), peers[1].wire->address()};
    for (uint32_t node = 0; node < 2; ++node) peers[node].wire->learn_addresses(node, addresses);
  }

  // The pause lets UCX's own thread accept a connection.
  void turn(uint32_t node) {
    std::this_thread::sleep_for(200us);
    if (peers[node].wire) peers[node].wire->progress();
  }

  bool run_until(const auto& is_done) {
    for (const Instant end = Clock::now() + 60s; !is_done() && Clock::now() < end;) {
      turn(0);
      turn(1);
    }
    return is_done();
  }

  std::array<Peer, 2> peers;
};

constexpr uint32_t kTurnsOfAConnect = 14;

TEST(Wire, DeliversInOrderWheneverTheSecondNodeStartsToSend) {
  for (uint32_t turns = 0; turns < kTurnsOfAConnect; ++turns) {
    WirePair pair;
    pair.peers[0].send_all(1);
    for (uint32_t turn = 1; turn <= turns; ++turn) pair.turn(turn % 2);
    pair.peers[1].send_all(0);
    ASSERT_TRUE(pair.run_until([&] {
      return std::ranges::all_of(pair.peers, [](const Peer& peer) {
        return peer.received == kMessages && peer.returned == kMessages;
      });
    })) << "after "
        << turns << " turns";
  }
}

TEST(Wire, ANodeMayLeaveAtAnyPointOfAConnect) {
  for (uint32_t turns = 0; turns < kTurnsOfAConnect; ++turns) {
    for (const uint32_t leaver : {0, 1}) {
      for (const bool both_send : {false, true}) {
        SCOPED_TRACE(testing::Message() << "node " << leaver << " left after " << turns);
        WirePair pair;
        pair.peers[0].send_all(1);
        if (both_send) pair.peers[1].send_all(0);
        for (uint32_t turn = 1; turn <= turns; ++turn) pair.turn(turn % 2);
        pair.peers[leaver].wire.reset();
        EXPECT_EQ(pair.peers[leaver].returned, pair.peers[leaver].sent);
        Peer& survivor = pair.peers[1 - leaver];
        survivor.send_all(leaver);
        ASSERT_TRUE(pair.run_until(
            [&] { return survivor.has_lost && survivor.returned == survivor.sent; }));
      }
    }
  }
}

}  // namespace
}  // namespace hccl4py::engine
