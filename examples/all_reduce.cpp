// An HCCL program in C++, with one thread for each device. It builds against CANN, or against
// hccl4py's SDK on a machine with no NPU:
//
//   export ASCEND_HOME_PATH=$(hccl4py sdk)
//   export CPATH=$ASCEND_HOME_PATH/include LIBRARY_PATH=$ASCEND_HOME_PATH/lib64
//   c++ -pthread all_reduce.cpp -lhccl -lascendcl
//   LD_LIBRARY_PATH=$LIBRARY_PATH ./a.out
#include <acl/acl.h>
#include <hccl/hccl.h>

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

void check(int code, const char* call) {
  if (code == 0) return;
  const char* const explanation = aclGetRecentErrMsg();
  std::fprintf(stderr, "%s gave %d: %s\n", call, code, explanation != nullptr ? explanation : "");
  std::_Exit(1);
}

#define CHECK(call) check(static_cast<int>(call), #call)

float be_rank(const HcclRootInfo& root_info, uint32_t rank, uint32_t size) {
  CHECK(aclrtSetDevice(static_cast<int32_t>(rank)));
  HcclComm comm = nullptr;
  CHECK(HcclCommInitRootInfo(size, &root_info, rank, &comm));
  aclrtStream stream = nullptr;
  CHECK(aclrtCreateStream(&stream));

  std::vector<float> values(1000, static_cast<float>(rank + 1));
  const size_t bytes = values.size() * sizeof(float);
  void* buffer = nullptr;
  CHECK(aclrtMalloc(&buffer, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
  CHECK(aclrtMemcpy(buffer, bytes, values.data(), bytes, ACL_MEMCPY_HOST_TO_DEVICE));
  CHECK(HcclAllReduce(buffer, buffer, values.size(), HCCL_DATA_TYPE_FP32, HCCL_REDUCE_SUM, comm,
                      stream));
  CHECK(aclrtSynchronizeStream(stream));
  CHECK(aclrtMemcpy(values.data(), bytes, buffer, bytes, ACL_MEMCPY_DEVICE_TO_HOST));

  CHECK(aclrtFree(buffer));
  CHECK(HcclCommDestroy(comm));
  CHECK(aclrtDestroyStream(stream));
  CHECK(aclrtResetDevice(static_cast<int32_t>(rank)));
  return values.back();
}

}  // namespace

int main() {
  CHECK(aclInit(nullptr));
  uint32_t size = 0;
  CHECK(aclrtGetDeviceCount(&size));
  CHECK(aclrtSetDevice(0));
  HcclRootInfo root_info;
  CHECK(HcclGetRootInfo(&root_info));

  std::vector<float> sums(size);
  std::vector<std::thread> threads;
  threads.reserve(size);
  for (uint32_t rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] { sums[rank] = be_rank(root_info, rank, size); });
  }
  for (uint32_t rank = 0; rank < size; ++rank) {
    threads[rank].join();
    std::printf("rank %u: %g\n", rank, sums[rank]);
  }
  CHECK(aclrtResetDevice(0));
  CHECK(aclFinalize());
}
