// Ranks as threads, through the C ABI alone.
#pragma once

#include <gtest/gtest.h>
#include <hccl/hccl.h>

#include <functional>
#include <span>
#include <thread>
#include <vector>

#define EXPECT_OK(call) EXPECT_EQ(static_cast<int>(call), 0) << explanation()

inline std::string explanation() {
  const char* const text = aclGetRecentErrMsg();
  return text != nullptr ? text : "";
}

inline constexpr HcclDataType kInt32 = HCCL_DATA_TYPE_INT32;

struct TestRank {
  uint32_t rank;
  uint32_t size;
  HcclComm comm;
  aclrtStream stream;

  void synchronize() const { EXPECT_OK(aclrtSynchronizeStream(stream)); }

  // The code of a failure that has to surface now.
  HcclResult failure() const {
    EXPECT_NE(aclrtSynchronizeStream(stream), ACL_SUCCESS);
    HcclResult code = HCCL_SUCCESS;
    EXPECT_OK(HcclGetCommAsyncError(comm, &code));
    return code;
  }
};

inline void run_ranks(uint32_t size, const std::function<void(TestRank&)>& body) {
  HcclRootInfo info;
  ASSERT_EQ(HcclGetRootInfo(&info), HCCL_SUCCESS);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (uint32_t rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      TestRank self{rank, size, nullptr, nullptr};
      ASSERT_EQ(HcclCommInitRootInfo(size, &info, rank, &self.comm), HCCL_SUCCESS) << explanation();
      EXPECT_OK(aclrtCreateStream(&self.stream));
      body(self);
      EXPECT_OK(HcclCommDestroy(self.comm));
      EXPECT_OK(aclrtDestroyStream(self.stream));
    });
  }
}

// Integers in ordinary memory, which sanitizers watch, or in device memory, which peers borrow.
class Numbers {
 public:
  Numbers(size_t count, bool on_device)
      : ordinary_(on_device ? 0 : count + 1), values_(ordinary_.data(), on_device ? 0 : count) {
    if (!on_device) return;
    EXPECT_OK(aclrtMalloc(&device_, 4 * count + 1, ACL_MEM_MALLOC_HUGE_FIRST));
    values_ = {static_cast<int32_t*>(device_), count};
  }
  Numbers(const Numbers&) = delete;
  Numbers& operator=(const Numbers&) = delete;
  ~Numbers() {
    if (device_ != nullptr) aclrtFree(device_);
  }

  int32_t* data() const { return values_.data(); }

  void fill(const std::function<size_t(size_t)>& value) const {
    for (size_t i = 0; i < values_.size(); ++i) values_[i] = static_cast<int32_t>(value(i));
  }

  void expect(size_t count, const char* after, const std::function<size_t(size_t)>& value) const {
    for (size_t i = 0; i < count; ++i) {
      if (values_[i] != static_cast<int32_t>(value(i)))
        FAIL() << after << " is wrong at " << i << " of " << count;
    }
  }

 private:
  std::vector<int32_t> ordinary_;
  void* device_ = nullptr;
  std::span<int32_t> values_;
};
