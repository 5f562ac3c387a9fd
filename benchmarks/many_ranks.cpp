// Usage: many_ranks RANKS
// Times init and an 8-byte all-reduce with the ranks as threads, and prints both in microseconds.
#include <hccl/hccl.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <thread>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

void check(bool holds) {
  if (holds) return;
  const char* const explanation = aclGetRecentErrMsg();
  std::cerr << (explanation != nullptr ? explanation : "a wrong result") << "\n";
  std::_Exit(1);
}

double microseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

void run_rank(uint32_t size, const HcclRootInfo& info, uint32_t rank, Clock::time_point start) {
  HcclComm comm = nullptr;
  aclrtStream stream = nullptr;
  check(HcclCommInitRootInfo(size, &info, rank, &comm) == 0 && aclrtCreateStream(&stream) == 0);
  const auto all_reduce = [&] {
    int64_t value = rank;
    check(HcclAllReduce(&value, &value, 1, HCCL_DATA_TYPE_INT64, HCCL_REDUCE_SUM, comm, stream) ==
          0);
    check(aclrtSynchronizeStream(stream) == 0 && value == int64_t{size} * (size - 1) / 2);
  };
  all_reduce();
  const double init = microseconds_since(start);
  const uint32_t calls = 20'000 / size;
  std::array<double, 7> times{};
  for (double& time : times) {
    start = Clock::now();
    for (uint32_t call = 0; call < calls; ++call) all_reduce();
    time = microseconds_since(start) / calls;
  }
  std::ranges::sort(times);
  if (rank == 0) std::cout << init << " " << times[times.size() / 2] << "\n";
  check(HcclCommDestroy(comm) == 0 && aclrtDestroyStream(stream) == 0);
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 2) return 2;
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  setrlimit(RLIMIT_NOFILE, &descriptors);

  const auto size = static_cast<uint32_t>(std::strtoul(arguments[1], nullptr, 10));
  const Clock::time_point start = Clock::now();
  HcclRootInfo info;
  check(HcclGetRootInfo(&info) == 0);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (uint32_t rank = 0; rank < size; ++rank)
    threads.emplace_back(run_rank, size, std::cref(info), rank, start);
}
