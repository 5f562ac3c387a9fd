#include "support/control_groups.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

namespace hccl4py::engine {
namespace {

namespace fs = std::filesystem;

class Quota : public testing::Test {
 protected:
  ~Quota() override { fs::remove_all(root_); }

  void put(const fs::path& name, const char* text) const {
    fs::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }
  CpuQuota of(const char* memberships) const {
    put("memberships", memberships);
    return read_cpu_quota(root_ / "memberships", root_);
  }
  uint64_t memory_of(const char* memberships) const {
    put("memberships", memberships);
    return available_memory_bytes(root_ / "memberships", root_);
  }

 private:
  fs::path root_ = fs::temp_directory_path() / ("hccl4py-quota-" + std::to_string(getpid()));
};

TEST_F(Quota, IsTheTightestOnTheWayToTheRoot) {
  put("pod/cpu.max", "150000 100000\n");
  put("pod/a/cpu.max", "max 100000\n");
  put("pod/b/cpu.max", "400000 100000\n");
  put("pod/c/cpu.max", "25000 50000\n");
  EXPECT_EQ(of("0::/pod/a\n").millicores, 1500U);
  EXPECT_EQ(of("0::/pod/b\n").group, of("0::/pod/a\n").group);
  EXPECT_EQ(of("0::/pod/c\n").millicores, 500U);
  EXPECT_NE(of("0::/pod/c\n").group, of("0::/pod/a\n").group);
  EXPECT_EQ(of("0::/\n").millicores, 0U);
}

TEST_F(Quota, OfVersionOneIsFoundWhereAContainerSeesIt) {
  const char* const memberships = "5:cpuset:/other\n4:cpu,cpuacct:/docker/a:b\n";
  put("cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  put("cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(of(memberships).millicores, 0U);
  put("cpu,cpuacct/cpu.cfs_quota_us", "200000\n");
  EXPECT_EQ(of(memberships).millicores, 2000U);
}

TEST_F(Quota, OfMemoryIsWhatTheTightestGroupHasLeft) {
  put("slurm/job/memory.max", "9000\n");
  put("slurm/job/memory.stat", "anon 1000\nfile 5000\nshmem 2000\n");
  put("slurm/job/step/memory.max", "max\n");
  put("slurm/job/small/memory.max", "500\n");
  EXPECT_EQ(memory_of("0::/slurm/job/step\n"), 6000U);
  EXPECT_EQ(memory_of("0::/slurm/job/small\n"), 500U);
  EXPECT_GT(memory_of("0::/slurm\n"), 9000U);
  put("memory/unit/memory.limit_in_bytes", "700\n");
  put("memory/unit/memory.stat", "total_rss 100\ntotal_shmem 200\n");
  EXPECT_EQ(memory_of("4:cpu:/slurm\n3:memory:/unit\n"), 400U);
}

}  // namespace
}  // namespace hccl4py::engine
