#include <array>
#include <cstdlib>
#include <tuple>

#include "ranks.h"

namespace {

constexpr HcclReduceOp kSum = HCCL_REDUCE_SUM;

void check_every_operator(const TestRank& self, size_t count, bool on_device) {
  const size_t size = self.size;
  const size_t me = self.rank;
  const auto root = static_cast<uint32_t>(count % size);
  const auto of = [](size_t rank, size_t i) { return 1000 * rank + 3 * i + 1; };
  const auto sum = [&](size_t i) { return 500 * size * (size - 1) + size * of(0, i); };
  const auto exchanged = [&](size_t i) { return of(i / count, me * count + i % count); };
  const auto gathered = [&](size_t i) { return of(i / count, i % count); };
  const std::vector<uint64_t> counts(size * size, count);
  std::vector<uint64_t> displs(size);
  for (size_t rank = 0; rank < size; ++rank) displs[rank] = rank * count;

  const Numbers in(count * size, on_device);
  const Numbers out(count * size, on_device);
  int32_t* const x = in.data();
  int32_t* const y = out.data();
  HcclComm comm = self.comm;
  aclrtStream on = self.stream;
  in.fill([&](size_t i) { return of(me, i); });
  const auto check = [&](const char* name, HcclResult queued, size_t length,
                         const std::function<size_t(size_t)>& value) {
    EXPECT_OK(queued);
    self.synchronize();
    out.expect(length, name, value);
    out.fill([](size_t) { return 0; });
  };
  const auto own_sums = [&](size_t i) { return sum(me * count + i); };

  check("all_reduce", HcclAllReduce(x, y, count, kInt32, kSum, comm, on), count, sum);
  check("reduce", HcclReduce(x, y, count, kInt32, kSum, root, comm, on), me == root ? count : 0,
        sum);
  check("reduce_scatter", HcclReduceScatter(x, y, count, kInt32, kSum, comm, on), count, own_sums);
  check("reduce_scatter_v",
        HcclReduceScatterV(x, counts.data(), displs.data(), y, count, kInt32, kSum, comm, on),
        count, own_sums);
  check("broadcast", HcclBroadcast(me == root ? x : y, count, kInt32, root, comm, on),
        me == root ? 0 : count, [&](size_t i) { return of(root, i); });
  check("scatter", HcclScatter(x, y, count, kInt32, root, comm, on), count,
        [&](size_t i) { return of(root, me * count + i); });
  check("all_gather", HcclAllGather(x, y, count, kInt32, comm, on), count * size, gathered);
  check("all_gather_v", HcclAllGatherV(x, count, y, counts.data(), displs.data(), kInt32, comm, on),
        count * size, gathered);
  check("all_to_all", HcclAlltoAll(x, count, kInt32, y, count, kInt32, comm, on), count * size,
        exchanged);
  check("all_to_all_v",
        HcclAlltoAllV(x, counts.data(), displs.data(), kInt32, y, counts.data(), displs.data(),
                      kInt32, comm, on),
        count * size, exchanged);
  check("all_to_all_vc", HcclAlltoAllVC(x, counts.data(), kInt32, y, kInt32, comm, on),
        count * size, exchanged);
  std::vector<HcclSendRecvItem> items;
  for (uint32_t peer = 0; peer < size; ++peer) {
    items.push_back({HCCL_SEND, x + peer * count, count, kInt32, peer});
    items.push_back({HCCL_RECV, y + peer * count, count, kInt32, peer});
  }
  check("batch", HcclBatchSendRecv(items.data(), 2 * self.size, comm, on), count * size, exchanged);
  if (size > 1 && me < 2) {
    check(
        "send",
        me == 0 ? HcclSend(x, count, kInt32, 1, comm, on) : HcclRecv(y, count, kInt32, 0, comm, on),
        me * count, [&](size_t i) { return of(0, i); });
  }
}

class Operators : public testing::TestWithParam<std::tuple<uint32_t, bool>> {};

TEST_P(Operators, GiveTheRightResultsOnEveryPath) {
  setenv("HCCL4PY_L2_KIB", "128", 1);
  setenv("HCCL4PY_L3_KIB", "1024", 1);
  run_ranks(std::get<0>(GetParam()), [](const TestRank& self) {
    for (const size_t count : {0, 1, 9, 1500, 70001})
      check_every_operator(self, count, std::get<1>(GetParam()));
  });
}

INSTANTIATE_TEST_SUITE_P(Each, Operators,
                         testing::Combine(testing::Values(1, 2, 3, 5), testing::Bool()));

// From 17 ranks there is a tree, and from 65 shared memory is backed on demand.
TEST(ManyRanks, GiveTheRightResults) {
  for (const uint32_t size : {17, 66}) {
    run_ranks(size, [](const TestRank& self) {
      for (const size_t count : {0, 1, 9, 600}) check_every_operator(self, count, count == 600);
    });
  }
}

// Under ThreadSanitizer this shows a missing release or acquire, which x86 would hide.
TEST(Ordering, ALongRunOfSmallCallsCarriesItsNumbers) {
  run_ranks(3, [](const TestRank& self) {
    for (int32_t call = 0; call < 3000; ++call) {
      std::array<int32_t, 40> values{};
      values.fill(call << self.rank);
      const size_t count = call % 2 == 0 ? 2 : values.size();
      EXPECT_OK(
          HcclAllReduce(values.data(), values.data(), count, kInt32, kSum, self.comm, self.stream));
      self.synchronize();
      ASSERT_EQ(values[count - 1], 7 * call);
    }
  });
}

TEST(SubCommunicators, ConnectInTheBackground) {
  run_ranks(4, [](TestRank& self) {
    std::array<uint32_t, 2> members{self.rank % 2 + 2, self.rank % 2};
    HcclCommConfig config;
    HcclCommConfigInit(&config);
    TestRank part{1 - self.rank / 2, 2, nullptr, self.stream};
    EXPECT_OK(
        HcclCreateSubCommConfig(&self.comm, 2, members.data(), 1, part.rank, &config, &part.comm));
    check_every_operator(part, 3000, false);
    EXPECT_OK(HcclCommDestroy(part.comm));
  });
}

}  // namespace
