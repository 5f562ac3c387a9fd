// Does what Huawei's examples and hccl_test do, in their order, including what looks out of order.
// It includes no standard header, as they rely on HCCL's to bring printf and the integer types.
#include <acl/acl_prof.h>
#include <hccl/hccl.h>

// hccl_test defines these itself.
typedef signed char s8;
typedef unsigned long long u64;
#define KILO 1024
namespace hccl {}

#define EXPECT(call, code) \
  if (static_cast<int>(call) != (code)) return printf("line %d: %s\n", __LINE__, #call), 1
#define OK(call) EXPECT(call, 0)

static int unsupported_calls_say_so(HcclComm comm) {
  aclrtPhysicalMemProp prop = {aclrtMemHandleType::ACL_MEM_HANDLE_TYPE_NONE,
                               aclrtMemAllocationType::ACL_MEM_ALLOCATION_TYPE_PINNED,
                               aclrtMemAttr::ACL_HBM_MEM_HUGE,
                               {0, aclrtMemLocationType::ACL_MEM_LOCATION_TYPE_DEVICE},
                               0};
  void* address = nullptr;
  size_t bytes = 0;
  EXPECT(aclrtMemGetAllocationGranularity(&prop, ACL_RT_MEM_ALLOC_GRANULARITY_RECOMMENDED, &bytes),
         207000);
  EXPECT(aclrtReserveMemAddress(&address, KILO, 0, nullptr, 1), 207000);
  EXPECT(aclrtMallocPhysical(&address, KILO, &prop, 0), 207000);
  EXPECT(aclrtMapMem(address, KILO, 0, address, 0), 207000);
  EXPECT(aclrtUnmapMem(address), 207000);
  EXPECT(aclrtFreePhysical(address), 207000);
  EXPECT(aclrtReleaseMemAddress(address), 207000);
  EXPECT(aclrtSetDeviceSatMode(ACL_RT_OVERFLOW_MODE_SATURATION), 207000);
  EXPECT(aclprofInit("", 0), 207000);
  OK(aclprofCreateConfig(nullptr, 0, ACL_AICORE_PIPE_UTILIZATION, nullptr,
                         ACL_PROF_ACL_API | ACL_PROF_HCCL_TRACE) != nullptr);
  EXPECT(aclprofStart(nullptr), 207000);
  EXPECT(aclprofStop(nullptr), 207000);
  EXPECT(aclprofFinalize(), 207000);
  EXPECT(HcclCommSetMemoryRange(comm, address, KILO, 0, 0), 5);
  EXPECT(HcclCommUnsetMemoryRange(comm, address), 5);
  EXPECT(HcclCommActivateCommMemory(comm, address, KILO, 0, address, 0), 5);
  EXPECT(HcclCommDeactivateCommMemory(comm, address), 5);
  EXPECT(HcclCommSymWinRegister(comm, address, KILO, &address, 1), 5);
  EXPECT(HcclCommSymWinDeregister(address), 5);
  EXPECT(HcclCommSymWinGet(comm, address, KILO, &address, &bytes), 5);
  EXPECT(HcclCommSuspend(comm), 5);
  EXPECT(HcclCommResume(comm), 5);
  EXPECT(HcclCommWorkingDevNicSet(comm, nullptr, nullptr, 0), 5);
  return 0;
}

static int ordinary_runtime_calls(int32_t device) {
  aclrtContext usual = nullptr;
  aclrtContext made = nullptr;
  aclrtContext current = nullptr;
  int32_t found = -1;
  OK(aclrtGetCurrentContext(&usual));
  OK(aclrtCreateContext(&made, device + 2));
  OK(aclrtGetCurrentContext(&current));
  OK(aclrtGetDevice(&found));
  OK(current != made || found != device + 2);
  aclrtRunMode mode = ACL_DEVICE;
  OK(aclrtGetRunMode(&mode));
  EXPECT(mode, ACL_HOST);

  aclrtStream stream = nullptr;
  aclrtEvent never = nullptr;
  aclrtEventWaitStatus status = ACL_EVENT_WAIT_STATUS_RESERVED;
  OK(aclrtCreateStreamWithConfig(&stream, 0, ACL_STREAM_FAST_LAUNCH | ACL_STREAM_FAST_SYNC));
  OK(aclrtCreateEventWithFlag(&never, ACL_EVENT_SYNC));
  OK(aclrtSetOpWaitTimeout(1));
  OK(aclrtStreamWaitEvent(stream, never));
  OK(aclrtQueryEventWaitStatus(never, &status));
  EXPECT(status, ACL_EVENT_WAIT_STATUS_NOT_READY);
  EXPECT(aclrtSynchronizeStream(stream), 107019);
  EXPECT(aclrtGetLastError(ACL_RT_THREAD_LEVEL), 107019);
  OK(aclrtGetLastError(ACL_RT_THREAD_LEVEL));
  OK(aclrtQueryEventWaitStatus(never, &status));
  EXPECT(status, ACL_EVENT_WAIT_STATUS_COMPLETE);
  OK(aclrtSetOpWaitTimeout(0));

  char name[UDI_MAX_LENGTH] = "registered";  // NOLINT(modernize-avoid-c-arrays)
  void* mapped = nullptr;
  void* memory = nullptr;
  OK(aclrtMallocAlign32(&memory, sizeof name, ACL_MEM_MALLOC_HUGE_FIRST));
  OK(aclrtHostRegister(name, sizeof name, ACL_HOST_REGISTER_MAPPED, &mapped));
  OK(aclrtMemcpy(memory, sizeof name, mapped, sizeof name, ACL_MEMCPY_DEVICE_TO_DEVICE));
  OK(aclrtHostUnregister(name));
  EXPECT(aclrtHostUnregister(name), 107000);
  OK(aclrtFree(memory));
  OK(aclrtResetDeviceForce(device + 2));
  EXPECT(aclrtDestroyStream(stream) != 0, 1);
  OK(aclrtDestroyContext(made));
  EXPECT(aclrtSetCurrentContext(made), 107017);
  return aclrtSetCurrentContext(usual);
}

// With `gated`, as under -t 1: the stream is held until everything has been queued.
static int one_size(HcclComm comm, aclrtStream stream, aclrtEvent start, aclrtEvent end,
                    bool gated) {
  void* send = nullptr;
  void* recv = nullptr;
  void* host = nullptr;
  aclrtStream opener = nullptr;
  aclrtEvent gate = nullptr;
  OK(aclrtMalloc(&send, KILO, ACL_MEM_MALLOC_HUGE_ONLY));
  OK(aclrtMalloc(&recv, KILO, ACL_MEM_MALLOC_HUGE_ONLY));
  OK(aclrtMallocHost(&host, KILO));
  OK(aclrtMemset(host, KILO, 2, KILO));
  OK(aclrtMemcpy(send, KILO, host, KILO, ACL_MEMCPY_HOST_TO_DEVICE));
  OK(aclrtCreateStream(&opener));
  OK(aclrtCreateEventWithFlag(&gate, ACL_EVENT_SYNC));
  for (int round = 0; round < 2; ++round) {
    if (gated) {
      OK(aclrtStreamWaitEvent(stream, gate));
      OK(aclrtResetEvent(gate, stream));
    }
    OK(aclrtRecordEvent(start, stream));
    for (int i = 0; i < 100; ++i)
      OK(HcclAllReduce(send, recv, KILO, HCCL_DATA_TYPE_INT8, HCCL_REDUCE_SUM, comm, stream));
    OK(aclrtRecordEvent(end, stream));
    if (gated) {
      EXPECT(aclrtSynchronizeStreamWithTimeout(stream, 20), 507046);
      OK(aclrtRecordEvent(gate, opener));
    }
    OK(aclrtSynchronizeStream(stream));
    float milliseconds = 0;
    OK(aclrtEventElapsedTime(&milliseconds, start, end));
    OK(milliseconds <= 0);
  }
  OK(aclrtMemcpy(host, KILO, recv, KILO, ACL_MEMCPY_DEVICE_TO_HOST));
  printf("%d\n", static_cast<s8*>(host)[KILO - 1]);
  OK(aclrtDestroyEvent(gate));
  OK(aclrtDestroyStream(opener));
  OK(aclrtFree(send));
  OK(aclrtFree(recv));
  OK(aclrtFreeHost(host));
  return 0;
}

// The arguments are a rank table of two ranks, and this one's digit.
int main(int count, char** arguments) {
  uint32_t devices = 0;
  OK(aclrtGetSocName() == nullptr);
  OK(aclrtGetDeviceCount(&devices));
  if (count < 3) return aclFinalize();

  const int32_t rank = arguments[2][0] - '0';
  aclrtEvent start = nullptr;
  aclrtEvent end = nullptr;
  aclrtStream stream = nullptr;
  OK(aclInit(NULL));  // NOLINT(modernize-use-nullptr): the headers must bring NULL.
  EXPECT(aclInit(nullptr), 100002);
  OK(aclrtSetDevice(rank));
  OK(aclrtSetDevice(rank));
  OK(aclrtSetDeviceSatMode(ACL_RT_OVERFLOW_MODE_INFNAN));
  OK(aclrtCreateEvent(&start));
  OK(aclrtCreateEvent(&end));
  OK(aclrtCreateStream(&stream));
  OK(aclrtSetStreamFailureMode(stream, 1));

  HcclCommConfig config;
  HcclCommConfigInit(&config);
  config.hcclBufferSize = 1024;
  config.hcclOpExpansionMode = 6;
  HcclComm comm = nullptr;
  OK(HcclCommInitClusterInfoConfig(arguments[1], static_cast<uint32_t>(rank), &config, &comm));
  OK(one_size(comm, stream, start, end, false));
  OK(one_size(comm, stream, start, end, true));
  OK(unsupported_calls_say_so(comm));
  OK(ordinary_runtime_calls(rank));

  void* host = nullptr;
  OK(aclrtMallocHost(&host, KILO));
  OK(HcclCommDestroy(comm));
  OK(aclrtDestroyStream(stream));
  OK(aclrtDestroyEvent(start));
  OK(aclrtDestroyEvent(end));
  OK(aclrtResetDevice(rank));
  OK(aclFinalize());
  EXPECT(aclFinalize(), 100037);
  OK(aclrtResetDevice(rank));
  EXPECT(aclrtResetDevice(rank), 507007);
  return aclrtFreeHost(host);
}
