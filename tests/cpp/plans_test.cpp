// Every planner, in the simulator.
#include <gtest/gtest.h>

#include <iostream>
#include <random>
#include <tuple>

#include "simulator.h"
#include "support/memory_file.h"

namespace hccl4py::engine::simulator {
namespace {

using enum Operator;

#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
constexpr size_t kMostRanks = 32;  // They would take minutes.
#else
constexpr size_t kMostRanks = kMaxRanks;
#endif

constexpr CacheSizes kSmallCaches{128 * kKiB, kMiB};
constexpr CacheSizes kUsualCaches{kMiB, 32 * kMiB};
constexpr std::array kCollectives{kAllReduce, kReduce,    kReduceScatter, kReduceScatterV,
                                  kBroadcast, kScatter,   kAllGather,     kAllGatherV,
                                  kAllToAll,  kAllToAllV, kBarrier};

constexpr std::array kTypesOfWords{HCCL_DATA_TYPE_FP16, HCCL_DATA_TYPE_INT16, kOrderFree};
constexpr std::array<Duration, 3> kRoundTrips{0us, 100us, 40ms};

Placement consecutive(size_t machines, size_t each) {
  Placement placement(machines * each);
  for (size_t rank = 0; rank < placement.size(); ++rank) placement[rank] = rank / each;
  return placement;
}

Placement shuffled(Placement placement, std::mt19937& random) {
  std::ranges::shuffle(placement, random);
  return placement;
}

Word word_of(size_t rank, size_t index) {
  return static_cast<Word>((rank + 1) * 40503 + index * 2 + (index * rank >> 3));
}

// One call on every rank, with blocks of about `words`.
class Scenario {
 public:
  Scenario(Operator kind, size_t size, size_t words, Rank root,
           HcclDataType type = HCCL_DATA_TYPE_INT16, bool has_data = true)
      : kind_(kind),
        size_(size),
        words_(words),
        root_(root),
        inputs_(size),
        outputs_(size),
        calls(size) {
    for (Rank rank = 0; rank < size; ++rank) {
      describe(rank, type);
      Collective& call = calls[rank];
      if (!has_data) continue;
      inputs_[rank].resize(call.send_bytes / 2);
      for (size_t i = 0; i < inputs_[rank].size(); ++i) inputs_[rank][i] = word_of(rank, i);
      outputs_[rank].assign(call.recv_bytes / 2, 0);
      call.send = reinterpret_cast<std::byte*>(inputs_[rank].data());
      call.recv = reinterpret_cast<std::byte*>(outputs_[rank].data());
    }
  }

  void expect_results() const {
    std::vector<Word> reduced(reduces(kind_) ? inputs_[0].size() : 0, 0);
    for (size_t rank = 0; rank < size_ && !reduced.empty(); ++rank) {
      for (size_t i = 0; i < reduced.size(); ++i) {
        reduced[i] = calls[0].type() == kOrderFree
                         ? static_cast<Word>(reduced[i] + word_of(rank, i))
                         : fold(reduced[i], word_of(rank, i));
      }
    }
    for (Rank rank = 0; rank < size_; ++rank) {
      std::vector<Word> expected(outputs_[rank].size(), 0);
      const auto place = [&](const std::vector<Word>& source, Block from, size_t to) {
        std::copy_n(source.begin() + static_cast<ptrdiff_t>(from.offset / 2), from.bytes / 2,
                    expected.begin() + static_cast<ptrdiff_t>(to / 2));
      };
      if (kind_ == kAllGather || kind_ == kAllGatherV || kind_ == kAllToAll ||
          kind_ == kAllToAllV) {
        for (Rank peer = 0; peer < size_; ++peer) {
          const Block whole{0, calls[peer].send_bytes};
          place(inputs_[peer], kind_ >= kAllToAll ? calls[peer].send_block(rank) : whole,
                calls[rank].recv_block(peer).offset);
        }
      } else if (!expected.empty()) {
        const bool is_scattered =
            kind_ == kScatter || kind_ == kReduceScatter || kind_ == kReduceScatterV;
        place(reduces(kind_) ? reduced : inputs_[root_],
              calls[root_].send_block(is_scattered ? rank : 0), 0);
      }
      ASSERT_TRUE(outputs_[rank] == expected) << "on rank " << rank;
    }
  }

 private:
  // From none to twice the usual.
  size_t uneven_bytes(size_t from, size_t to) const { return 2 * words_ * ((from * 5 + to) % 3); }

  // In reverse order, with gaps. Returns their extent.
  template <class BytesOf>
  size_t list(std::vector<Block>& blocks, const BytesOf& bytes_of) const {
    blocks.resize(size_);
    size_t offset = 0;
    for (size_t peer = size_; peer-- > 0; offset += blocks[peer].bytes + 2)
      blocks[peer] = {offset, bytes_of(peer)};
    return offset;
  }

  void describe(Rank rank, HcclDataType type) {
    Collective& call = calls[rank];
    const size_t bytes = kind_ == kBarrier ? 0 : 2 * words_;
    const bool is_root = rank == root_;
    call.signature.kind = kind_;
    // The engine would reorder a sum of integers. These two calls never look at the element's size.
    if (type == HCCL_DATA_TYPE_INT16 && (kind_ == kAllReduce || kind_ == kReduce))
      type = HCCL_DATA_TYPE_FP64;
    call.signature.type = call.signature.recv_type = type & 31U;
    call.signature.detail = root_;
    if (kind_ == kReduceScatterV) {
      call.send_bytes = list(call.send_blocks, [&](size_t peer) { return uneven_bytes(0, peer); });
      call.recv_bytes = uneven_bytes(0, rank);
    } else if (kind_ == kAllGatherV) {
      call.recv_bytes = list(call.recv_blocks, [&](size_t peer) { return uneven_bytes(0, peer); });
      call.send_bytes = uneven_bytes(0, rank);
      call.signature.set_count(call.send_bytes / 2);
    } else if (kind_ == kAllToAllV) {
      call.send_bytes =
          list(call.send_blocks, [&](size_t peer) { return uneven_bytes(rank, peer); });
      call.recv_bytes =
          list(call.recv_blocks, [&](size_t peer) { return uneven_bytes(peer, rank); });
    } else {
      call.signature.set_count(bytes / 2);
      call.block_bytes = bytes;
      const bool sends = is_root || (kind_ != kBroadcast && kind_ != kScatter);
      const bool receives = kind_ == kReduce ? is_root : kind_ != kBroadcast || !is_root;
      const bool sends_each = kind_ == kScatter || kind_ == kReduceScatter || kind_ == kAllToAll;
      call.send_bytes = sends ? bytes * (sends_each ? size_ : 1) : 0;
      call.recv_bytes =
          receives ? bytes * (kind_ == kAllGather || kind_ == kAllToAll ? size_ : 1) : 0;
    }
  }

  Operator kind_;
  size_t size_;
  size_t words_;
  Rank root_;
  std::vector<std::vector<Word>> inputs_;
  std::vector<std::vector<Word>> outputs_;

 public:
  std::vector<Collective> calls;
};

Outcome check(const Placement& placement, Operator kind, size_t words, Rank root = 0,
              HcclDataType type = HCCL_DATA_TYPE_INT16, Duration round_trip = {}) {
  SCOPED_TRACE(concat(name_of(kind), " of ", words, " words of ", name_of(type), ", root ", root,
                      ", a round trip of ", round_trip / 1us, " us, on ",
                      testing::PrintToString(placement)));
  const Scenario scenario(kind, placement.size(), words, root, type);
  Outcome outcome = run(placement, scenario.calls, kSmallCaches, true, round_trip);
  EXPECT_FALSE(outcome.deadlocks);
  scenario.expect_results();
  return outcome;
}

bool has_block_per_rank(Operator kind) {
  return kind != kAllReduce && kind != kReduce && kind != kBroadcast;
}

TEST(Plans, GiveTheRightDataOnRandomPlacements) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (size_t trial = 0; trial < 12 + kMostRanks / 20 && !HasFailure(); ++trial) {
    Placement placement;
    const size_t machines = trial % 4 == 0 ? 1 : 1 + random() % 7;
    for (size_t machine = 0; machine < machines; ++machine)
      placement.resize(placement.size() + 1 + random() % (machines == 1 ? 40 : 1 + trial % 9),
                       machine);
    if (trial % 3 == 0) placement = shuffled(placement, random);
    for (const Operator kind : kCollectives) {
      const size_t most_words = has_block_per_rank(kind) ? 300'000 / placement.size() : 300'000;
      for (const size_t words : {random() % 4, 1 + random() % 2000, 1 + random() % most_words}) {
        check(placement, kind, words, static_cast<Rank>(random() % placement.size()),
              kTypesOfWords[random() % 3], kRoundTrips[random() % 3]);
      }
    }
  }
}

TEST(Plans, GiveTheRightDataInTheLargestJobs) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (const Placement& placement : {consecutive(1, kMostRanks), consecutive(kMostRanks / 8, 8),
                                     shuffled(consecutive(kMostRanks / 8 - 1, 7), random)}) {
    for (const Operator kind : kCollectives)
      check(placement, kind, 1, static_cast<Rank>(random() % placement.size()));
    for (const Operator kind : {kAllReduce, kBroadcast}) check(placement, kind, 20'000, 3);
  }
}

// With many more chunks than a queue holds, and than the delay of a link.
TEST(Plans, OfLongCallsNeedNoMoreRoomThanALinkHas) {
  for (const Placement& placement : {consecutive(2, 1), consecutive(4, 1), consecutive(7, 1),
                                     consecutive(5, 2), Placement{0, 1, 0, 2, 2, 1}}) {
    for (const Operator kind : {kAllReduce, kReduce, kReduceScatter, kBroadcast, kAllGather}) {
      for (const HcclDataType type : {HCCL_DATA_TYPE_INT32, HCCL_DATA_TYPE_FP32}) {
        const Scenario scenario(kind, placement.size(),
                                8 * kMiB / (has_block_per_rank(kind) ? 2 : 1), 1, type, false);
        EXPECT_FALSE(run(placement, scenario.calls, kUsualCaches, false, 150us).deadlocks)
            << name_of(kind) << " on " << testing::PrintToString(placement);
      }
    }
  }
}

TEST(Plans, OfLargeRootedCallsPutTheDataOnEachLinkOnceInLogarithmicHops) {
  constexpr size_t kBytes = 2 * kMiB;
  for (const size_t machines : {3, 4, 5, 8, 13, 32}) {
    for (const auto& [kind, type, each] :
         std::initializer_list<std::tuple<Operator, HcclDataType, size_t>>{
             {kBroadcast, kOrderFree, 1},
             {kBroadcast, kOrderFree, 3},
             {kReduce, HCCL_DATA_TYPE_FP16, 1},
             {kReduce, kOrderFree, 3}}) {
      SCOPED_TRACE(concat(name_of(kind), " on ", machines, " x ", each));
      const Scenario scenario(kind, machines * each, kBytes / 2, 2, type, false);
      const Outcome outcome = run(consecutive(machines, each), scenario.calls, kUsualCaches, false);
      for (size_t machine = 0; machine < machines; ++machine) {
        const Outcome own{
            .by_rank = {&outcome.by_rank[machine * each], &outcome.by_rank[machine * each] + each}};
        EXPECT_LE(own.total(&Traffic::network_bytes), kBytes * 101 / 100);
        EXPECT_LE(own.total(&Traffic::received_bytes), kBytes * 101 / 100);
      }
      // The comparison of calls takes three.
      EXPECT_LE(outcome.network_hops, 3 + std::bit_width(machines));
    }
  }
}

TEST(Plans, OfSmallCallsGrowWithTheLogarithmAndCrossOnceForEachMachine) {
  for (size_t size = 32, levels = 2; size <= kMostRanks; size *= 2) {
    if (size > size_t{1} << 3 * levels) ++levels;
    for (const Operator kind :
         {kAllReduce, kReduce, kReduceScatter, kBroadcast, kScatter, kAllGather, kBarrier}) {
      // Each rank gives a block for every other, which is no longer small.
      if (kind == kReduceScatter && size == kMaxRanks) continue;
      const Scenario scenario(kind, size, 1, 5, HCCL_DATA_TYPE_INT16, false);
      EXPECT_LE(
          run(consecutive(1, size), scenario.calls, kUsualCaches, false).most(&Traffic::messages),
          7 * levels);
      // One message up from each machine and one down to it, or among at most four at the top,
      // three.
      const Outcome spread = run(consecutive(size / 8, 8), scenario.calls, kUsualCaches, false);
      EXPECT_LE(spread.total(&Traffic::network_messages), 2 * (size / 8 - 4) + size_t{4} * 3);
    }
  }
}

TEST(Plans, LetAnyRankThatDisagreesBeFound) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  for (size_t trial = 0; trial < 300; ++trial) {
    const Placement placement = shuffled(consecutive(1 + random() % 5, 2 + random() % 20), random);
    const auto any = [&](size_t words) {
      return Scenario(kCollectives[random() % 10], placement.size(), words, 0, HCCL_DATA_TYPE_INT16,
                      false)
          .calls;
    };
    const size_t words = size_t{1} << random() % 18;
    std::vector<Collective> calls = any(words);
    const auto odd = static_cast<Rank>(random() % placement.size());
    calls[odd] = any(size_t{1} << random() % 18)[odd];
    calls[odd].signature.tag = 1;
    try {
      run(placement, calls, kSmallCaches, false);
      ADD_FAILURE() << "nobody noticed in trial " << trial;
    } catch (const Error& error) {
      EXPECT_EQ(error.result(), HCCL_E_PARA) << error.what();
      EXPECT_EQ(std::ranges::count(error.peers(), odd), 1) << error.what();
    }
  }
}

// Prints the table of docs/machines.md.
TEST(Costs, DISABLED_Of128MachinesOf8Ranks) {
  constexpr HcclDataType kFloat = HCCL_DATA_TYPE_INT16;  // The simulator keeps its order.
  for (const auto& [kind, bytes, type] :
       std::initializer_list<std::tuple<Operator, size_t, HcclDataType>>{
           {kAllReduce, 8, kFloat},
           {kAllReduce, 16 * kMiB, kFloat},
           {kAllReduce, 16 * kMiB, kOrderFree},
           {kReduce, 16 * kMiB, kFloat},
           {kReduce, 16 * kMiB, kOrderFree},
           {kReduceScatter, 16 * kMiB, kFloat},
           {kAllGather, 8 * kKiB, kFloat},
           {kAllGather, 16 * kMiB, kFloat},
           {kBroadcast, 8, kFloat},
           {kBroadcast, 16 * kMiB, kFloat},
           {kAllToAll, 16 * kMiB, kFloat}}) {
    const size_t words = bytes / 2 / (has_block_per_rank(kind) ? kMaxRanks : 1);
    const Scenario scenario(kind, kMaxRanks, words, 0, type, false);
    const Outcome outcome = run(consecutive(128, 8), scenario.calls, kUsualCaches, false);
    EXPECT_FALSE(outcome.deadlocks);
    std::cout << "| " << name_of(kind) << (type == kOrderFree ? ", order-free | " : " | ") << bytes
              << " | " << outcome.total(&Traffic::network_messages) << " | "
              << outcome.most(&Traffic::network_messages) << " | "
              << outcome.most(&Traffic::network_bytes) << " | "
              << outcome.most(&Traffic::connections) << " | " << outcome.network_hops << " |\n";
  }
}

}  // namespace
}  // namespace hccl4py::engine::simulator
