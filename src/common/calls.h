// Every call of the C ABI, with its number of parameters. The SDK forwards them all, and the
// binding fills its table from the lists that it uses.
#pragma once

// clang-format off

// Those of Huawei's calls that the binding uses.
#define HCCL4PY_OPERATOR_CALLS(X) \
  X(HcclBarrier, 2) X(HcclAllReduce, 7) X(HcclReduce, 8) X(HcclBroadcast, 6) X(HcclAllGather, 6) \
  X(HcclAllGatherV, 8) X(HcclScatter, 7) X(HcclReduceScatter, 7) X(HcclReduceScatterV, 9) \
  X(HcclAlltoAll, 8) X(HcclAlltoAllV, 10) X(HcclAlltoAllVC, 7) X(HcclSend, 6) X(HcclRecv, 6) \
  X(HcclBatchSendRecv, 4)
#define HCCL4PY_HCCL_CALLS(X) \
  X(HcclGetRootInfo, 1) X(HcclCommInitRootInfo, 4) X(HcclCommInitRootInfoConfig, 5) \
  X(HcclCommInitClusterInfo, 3) X(HcclCommInitClusterInfoConfig, 4) X(HcclCreateSubCommConfig, 7) \
  X(HcclCommInitAll, 3) X(HcclCommDestroy, 1) X(HcclGetRankSize, 2) X(HcclGetRankId, 2) \
  X(HcclGetCommName, 2) X(HcclGetCommAsyncError, 2) X(HcclGetErrorString, 1) \
  X(HcclGetCommConfigCapability, 0) HCCL4PY_OPERATOR_CALLS(X) \
  X(HcclSetConfig, 2) X(HcclGetConfig, 2) X(HcclGroupStart, 0) X(HcclGroupEnd, 0) \
  X(HcclGroupStatusGet, 1) X(HcclCommGetHandleWithName, 2) X(HcclCommGetStatus, 2) \
  X(HcclConfigGetInfo, 4) X(HcclCommRegCommStateCallback, 3) X(HcclCommSuspend, 1) \
  X(HcclCommResume, 1) X(HcclCommWorkingDevNicSet, 4) X(HcclCommSetMemoryRange, 5) \
  X(HcclCommUnsetMemoryRange, 2) X(HcclCommActivateCommMemory, 6) \
  X(HcclCommDeactivateCommMemory, 2) X(HcclCommSymWinRegister, 5) X(HcclCommSymWinDeregister, 1) \
  X(HcclCommSymWinGet, 5) X(HcclGetRootInfoScalable, 1) X(HcclCommInitRootInfoScalable, 7) \
  X(HcclGroupEnqueueOp, 4)
#define HCCL4PY_ACL_CALLS(X) \
  X(aclInit, 1) X(aclGetRecentErrMsg, 0) X(aclrtGetSocName, 0) X(aclrtGetDeviceCount, 1) \
  X(aclrtSetDevice, 1) X(aclrtGetDevice, 1) X(aclrtGetCurrentContext, 1) \
  X(aclrtSetCurrentContext, 1) X(aclrtMalloc, 3) X(aclrtFree, 1) X(aclrtMallocHost, 2) \
  X(aclrtFreeHost, 1) X(aclrtMemcpy, 5) X(aclrtMemcpyAsync, 6) X(aclrtCreateStream, 1) \
  X(aclrtDestroyStream, 1) X(aclrtSynchronizeStreamWithTimeout, 2) X(aclrtStreamAbort, 1) \
  X(aclrtCreateEvent, 1) X(aclrtDestroyEvent, 1) X(aclrtRecordEvent, 2) \
  X(aclrtStreamWaitEvent, 2) X(aclrtQueryEventStatus, 2) X(aclrtSynchronizeEventWithTimeout, 2) \
  X(aclrtStreamQuery, 2)
// Huawei's calls that the binding uses if the library has them.
#define HCCL4PY_OPTIONAL_ACL_CALLS(X) \
  X(aclrtPointerGetAttributes, 2) X(aclmdlRICaptureGetInfo, 3) X(aclrtDestroyStreamForce, 1)

// The host engine's own.
#define HCCL4PY_ENGINE_CALLS(X) \
  X(Hccl4pyGetChip, 0) X(Hccl4pyCheckSupport, 4) X(Hccl4pyReadRankTable, 4) \
  X(Hccl4pySetDefaultAddress, 1) X(Hccl4pySetInitOptions, 1) X(Hccl4pyCommGetMember, 3) \
  X(Hccl4pyGetRecentPeers, 1) X(Hccl4pyCommExpire, 3) X(Hccl4pyCommAbort, 2) \
  X(Hccl4pyStreamGetMoves, 2) X(Hccl4pyEventNotify, 2) X(Hccl4pyRegisterElement, 4) \
  X(Hccl4pyDescribeCalls, 1) X(Hccl4pyGetSecret, 2) X(Hccl4pyGetCpuQuota, 1) \
  X(Hccl4pyPrintRefusals, 1) X(Hccl4pyCommShrink, 3) X(Hccl4pyCommSplit, 7) \
  X(Hccl4pyCommMatchLayout, 3) X(Hccl4pySurvey, 1) \
  X(Hccl4pyRegisterMethod, 4) X(Hccl4pyCommIsDeadlocked, 2) X(Hccl4pyIntroduce, 2) \
  X(Hccl4pyCommSelectByTag, 1) X(Hccl4pyRootInfoOpensPort, 2) X(Hccl4pyBeginKernel, 5) \
  X(Hccl4pyPollEvent, 3) X(Hccl4pyGetAvailableMemory, 1) X(Hccl4pyGetInterface, 1) \
  X(Hccl4pyTwinSettle, 3) X(Hccl4pyTwinWait, 4) X(Hccl4pyTwinCheck, 3) X(Hccl4pyTwinExpire, 3) \
  X(Hccl4pyTwinFinish, 2) X(Hccl4pyTwinStop, 3)

// The rest, which only C programs use.
#define HCCL4PY_OTHER_ACL_CALLS(X) \
  X(aclFinalize, 0) X(aclrtResetDevice, 1) \
  X(aclrtSynchronizeDevice, 0) X(aclrtSetDeviceSatMode, 1) X(aclrtMemset, 4) \
  X(aclrtMemsetAsync, 5) X(aclrtGetMemInfo, 3) \
  X(aclrtCtxGetCurrentDefaultStream, 1) X(aclrtSynchronizeStream, 1) \
  X(aclrtSetStreamFailureMode, 2) X(aclrtCreateEventWithFlag, 2) X(aclrtCreateEventExWithFlag, 2) \
  X(aclrtResetEvent, 2) X(aclrtSynchronizeEvent, 1) X(aclrtEventElapsedTime, 3) \
  X(aclrtMemGetAllocationGranularity, 3) X(aclrtReserveMemAddress, 5) \
  X(aclrtReleaseMemAddress, 1) X(aclrtMallocPhysical, 4) X(aclrtFreePhysical, 1) \
  X(aclrtMapMem, 5) X(aclrtUnmapMem, 1) X(aclrtResetDeviceForce, 1) X(aclrtGetRunMode, 1) \
  X(aclrtGetLastError, 1) X(aclrtCreateContext, 2) X(aclrtDestroyContext, 1) \
  X(aclrtMallocAlign32, 3) X(aclrtHostRegister, 4) X(aclrtHostUnregister, 1) \
  X(aclrtCreateStreamWithConfig, 3) X(aclrtQueryEventWaitStatus, 2) X(aclrtSetOpWaitTimeout, 1)

// clang-format on
