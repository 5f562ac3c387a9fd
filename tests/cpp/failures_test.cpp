#include <hccl4py/host.h>

#include <array>
#include <latch>
#include <random>
#include <tuple>

#include "ranks.h"

namespace {

using namespace std::chrono_literals;

TEST(Failures, AMismatchIsParaAndSticks) {
  run_ranks(3, [](const TestRank& self) {
    const Numbers values(50000 + self.rank / 2, false);
    EXPECT_OK(HcclAllReduce(values.data(), values.data(), 50000 + self.rank / 2, kInt32,
                            HCCL_REDUCE_SUM, self.comm, self.stream));
    EXPECT_EQ(self.failure(), HCCL_E_PARA);
    EXPECT_EQ(HcclBarrier(self.comm, self.stream), HCCL_E_PARA);
  });
}

TEST(Failures, APeerThatDestroysItsCommunicatorIsRemote) {
  run_ranks(3, [](const TestRank& self) {
    if (self.rank == 1) return;
    EXPECT_OK(HcclBarrier(self.comm, self.stream));
    EXPECT_EQ(self.failure(), HCCL_E_REMOTE);
  });
}

TEST(Failures, TheCallersOwnLimitNamesWhoIsMissing) {
  std::latch done(2);
  run_ranks(2, [&](const TestRank& self) {
    if (self.rank == 0) {
      EXPECT_OK(HcclBarrier(self.comm, self.stream));
      EXPECT_EQ(aclrtSynchronizeStreamWithTimeout(self.stream, 200),
                ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
      EXPECT_OK(Hccl4pyCommExpire(self.comm, self.stream, "the test's limit"));
      EXPECT_EQ(self.failure(), HCCL_E_TIMEOUT);
      EXPECT_NE(explanation().find("Missing: rank 1"), std::string::npos);
    }
    done.arrive_and_wait();
  });
}

// The buffer is freed straight after the abort, so a late access is a sanitizer's finding.
TEST(Failures, AnAbortAtAnyMomentLeavesBuffersAlone) {
  for (int round = 0; round < 30; ++round) {
    run_ranks(2, [&](const TestRank& self) {
      const Numbers values(200000, false);
      for (int call = 0; call < 5 + static_cast<int>(self.rank); ++call) {
        HcclAllReduce(values.data(), values.data(), 200000, kInt32, HCCL_REDUCE_MAX, self.comm,
                      self.stream);
      }
      std::jthread aborter([&] {
        std::this_thread::sleep_for(round * 100us);
        if (self.rank == 1) aclrtStreamAbort(self.stream);
      });
      const aclError code = aclrtSynchronizeStream(self.stream);
      EXPECT_TRUE(self.rank == 0 || code == ACL_ERROR_RT_STREAM_ABORT) << code;
    });
  }
}

TEST(Failures, DestroyingWhileOtherThreadsQueueIsSafe) {
  for (int round = 0; round < 20; ++round) {
    int32_t device = 0;
    HcclComm comm = nullptr;
    aclrtStream stream = nullptr;
    EXPECT_OK(HcclCommInitAll(1, &device, &comm));
    EXPECT_OK(aclrtCreateStream(&stream));
    const auto queue = [&] {
      while (HcclBarrier(comm, stream) == HCCL_SUCCESS) aclrtSynchronizeStream(stream);
    };
    {
      const std::array threads{std::jthread(queue), std::jthread(queue)};
      std::this_thread::sleep_for(1ms);
      EXPECT_OK(HcclCommDestroy(comm));
    }
    EXPECT_EQ(HcclCommDestroy(comm), HCCL_E_PARA);
    EXPECT_OK(aclrtDestroyStream(stream));
  }
}

TEST(Streams, EventsOrderCopiesAndFailuresStopWhatFollows) {
  run_ranks(2, [](const TestRank& self) {
    constexpr size_t kCount = 300000;
    const Numbers values(kCount, true);
    const Numbers copy(kCount, true);
    aclrtStream other = nullptr;
    aclrtEvent event = nullptr;
    EXPECT_OK(aclrtCreateStream(&other));
    EXPECT_OK(aclrtCreateEventExWithFlag(&event, ACL_EVENT_SYNC));
    EXPECT_OK(aclrtMemsetAsync(values.data(), 4 * kCount, 1, 4 * kCount, self.stream));
    EXPECT_OK(HcclAllReduce(values.data(), values.data(), kCount, kInt32, HCCL_REDUCE_SUM,
                            self.comm, self.stream));
    EXPECT_OK(aclrtRecordEvent(event, self.stream));
    EXPECT_OK(aclrtStreamWaitEvent(other, event));
    EXPECT_OK(aclrtMemcpyAsync(copy.data(), 4 * kCount, values.data(), 4 * kCount,
                               ACL_MEMCPY_DEVICE_TO_DEVICE, other));
    EXPECT_OK(aclrtSynchronizeStream(other));
    copy.expect(kCount, "the copy", [](size_t) { return 0x02020202; });
    EXPECT_EQ(aclrtResetEvent(event, other), ACL_ERROR_RT_PARAM_INVALID);

    EXPECT_OK(aclrtSetStreamFailureMode(self.stream, ACL_STOP_ON_FAILURE));
    EXPECT_OK(HcclBroadcast(values.data(), 1, kInt32, self.rank, self.comm, self.stream));
    EXPECT_OK(aclrtMemsetAsync(copy.data(), 4, 0, 4, self.stream));
    EXPECT_OK(aclrtRecordEvent(event, self.stream));
    EXPECT_NE(aclrtSynchronizeEvent(event), ACL_SUCCESS);
    EXPECT_EQ(self.failure(), HCCL_E_PARA);
    EXPECT_EQ(*copy.data(), 0x02020202);
    EXPECT_NE(aclrtMemsetAsync(copy.data(), 4, 0, 4, self.stream), ACL_SUCCESS);
    EXPECT_OK(aclrtDestroyEvent(event));
    EXPECT_OK(aclrtDestroyStreamForce(other));
  });
}

TEST(Failures, WaitingInShortSlicesStillSeesAPeerLeave) {
  run_ranks(2, [](const TestRank& self) {
    if (self.rank == 1) return;
    EXPECT_OK(HcclBarrier(self.comm, self.stream));
    aclError code = ACL_ERROR_RT_STREAM_SYNC_TIMEOUT;
    for (int slice = 0; slice < 30000 && code == ACL_ERROR_RT_STREAM_SYNC_TIMEOUT; ++slice)
      code = aclrtSynchronizeStreamWithTimeout(self.stream, 1);
    EXPECT_EQ(code, ACL_ERROR_RT_SUSPECT_REMOTE_ERROR);
  });
}

TEST(Streams, NeitherACopyNorAnotherThreadHidesAFailureFromAnEvent) {
  run_ranks(2, [](const TestRank& self) {
    std::array<int32_t, 2> values{};
    aclrtEvent event = nullptr;
    EXPECT_OK(aclrtCreateEvent(&event));
    EXPECT_OK(HcclBroadcast(values.data(), 1, kInt32, self.rank, self.comm, self.stream));
    EXPECT_NE(aclrtMemcpyAsync(&values[1], 4, values.data(), 4, ACL_MEMCPY_DEFAULT, self.stream),
              ACL_SUCCESS);
    std::jthread([&] { EXPECT_EQ(self.failure(), HCCL_E_PARA); }).join();
    for (const aclError expected : {ACL_ERROR_RT_PARAM_INVALID, ACL_SUCCESS}) {
      EXPECT_OK(aclrtRecordEvent(event, self.stream));
      EXPECT_EQ(aclrtSynchronizeEvent(event), expected);
    }
    EXPECT_EQ(self.failure(), HCCL_E_PARA);
    EXPECT_OK(aclrtDestroyEvent(event));
  });
}

TEST(Streams, TheDefaultStreamBelongsToTheDevice) {
  aclrtStream first = nullptr;
  aclrtStream second = nullptr;
  EXPECT_OK(aclrtSetDevice(3));
  EXPECT_OK(aclrtCtxGetCurrentDefaultStream(&first));
  EXPECT_OK(aclrtCtxGetCurrentDefaultStream(&second));
  EXPECT_EQ(first, second);
  EXPECT_OK(aclrtSynchronizeStream(nullptr));
  EXPECT_EQ(aclrtSynchronizeStreamWithTimeout(first, 0), ACL_ERROR_RT_PARAM_INVALID);
  EXPECT_OK(aclrtResetDevice(3));
  EXPECT_EQ(aclrtSynchronizeStream(first), ACL_ERROR_RT_INVALID_HANDLE);
}

TEST(Memory, AllocationsNeverOverlapAndFreeingKeepsTheNeighbours) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<std::tuple<std::unique_ptr<Numbers>, size_t, size_t>> live;
  for (size_t serial = 0; serial < 1000; ++serial) {
    const size_t count = random() % (size_t{1} << random() % 14);
    std::get<0>(live.emplace_back(std::make_unique<Numbers>(count, true), count, serial))
        ->fill([&](size_t) { return serial; });
    if (live.size() < 40) continue;
    const auto victim = live.begin() + static_cast<ptrdiff_t>(random() % live.size());
    std::get<0>(*victim)->expect(std::get<1>(*victim), "an allocation",
                                 [&](size_t) { return std::get<2>(*victim); });
    live.erase(victim);
  }
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  EXPECT_OK(aclrtGetMemInfo(ACL_HBM_MEM, &free_bytes, &total_bytes));
  EXPECT_TRUE(0 < free_bytes && free_bytes <= total_bytes);
}

}  // namespace
