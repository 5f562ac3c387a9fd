// Calls that exist only so that programs written for HCCL link. None ever reports success.
#include <acl/acl_prof.h>
#include <hccl/hccl.h>

#include "api/boundary.h"

// NOLINTBEGIN(readability-named-parameter)

namespace {

void refuse(const char* call) {
  hccl4py::engine::fail(HCCL_E_NOT_SUPPORT, "the host engine does not support ", call);
}

HcclResult hccl_refusal(const char* call) {
  return hccl4py::engine::hccl_call([&] { refuse(call); }, call);
}

aclError acl_refusal(const char* call) {
  return hccl4py::engine::acl_call([&] { refuse(call); }, call);
}

}  // namespace

HcclResult HcclCommSuspend(HcclComm) { return hccl_refusal(__func__); }
HcclResult HcclCommResume(HcclComm) { return hccl_refusal(__func__); }
HcclResult HcclCommWorkingDevNicSet(HcclComm, uint32_t*, bool*, uint32_t) {
  return hccl_refusal(__func__);
}
HcclResult HcclGroupEnqueueOp(HcclComm, const HcclOpDesc*, aclrtStream, void*) {
  return hccl_refusal(__func__);
}
HcclResult HcclCommSymWinGet(HcclComm, void*, size_t, HcclCommSymWindow*, size_t*) {
  return hccl_refusal(__func__);
}
HcclResult HcclCommSetMemoryRange(HcclComm, void*, size_t, size_t, uint64_t) {
  return hccl_refusal(__func__);
}
HcclResult HcclCommUnsetMemoryRange(HcclComm, void*) { return hccl_refusal(__func__); }
HcclResult HcclCommActivateCommMemory(HcclComm, void*, size_t, size_t, aclrtDrvMemHandle,
                                      uint64_t) {
  return hccl_refusal(__func__);
}
HcclResult HcclCommDeactivateCommMemory(HcclComm, void*) { return hccl_refusal(__func__); }
HcclResult HcclCommSymWinRegister(HcclComm, void*, uint64_t, HcclCommSymWindow*, uint32_t) {
  return hccl_refusal(__func__);
}
HcclResult HcclCommSymWinDeregister(HcclCommSymWindow) { return hccl_refusal(__func__); }

aclError aclrtMemGetAllocationGranularity(aclrtPhysicalMemProp*, aclrtMemGranularityOptions,
                                          size_t*) {
  return acl_refusal(__func__);
}
aclError aclrtReserveMemAddress(void**, size_t, size_t, void*, uint64_t) {
  return acl_refusal(__func__);
}
aclError aclrtReleaseMemAddress(void*) { return acl_refusal(__func__); }
aclError aclrtMallocPhysical(aclrtDrvMemHandle*, size_t, const aclrtPhysicalMemProp*, uint64_t) {
  return acl_refusal(__func__);
}
aclError aclrtFreePhysical(aclrtDrvMemHandle) { return acl_refusal(__func__); }
aclError aclrtMapMem(void*, size_t, size_t, aclrtDrvMemHandle, uint64_t) {
  return acl_refusal(__func__);
}
aclError aclrtUnmapMem(void*) { return acl_refusal(__func__); }

aclError aclprofInit(const char*, size_t) { return acl_refusal(__func__); }
aclError aclprofFinalize() { return acl_refusal(__func__); }
aclError aclprofStart(const aclprofConfig*) { return acl_refusal(__func__); }
aclError aclprofStop(const aclprofConfig*) { return acl_refusal(__func__); }

aclprofConfig* aclprofCreateConfig(uint32_t*, uint32_t, aclprofAicoreMetrics,
                                   const aclprofAicoreEvents*, uint64_t) {
  acl_refusal(__func__);
  return nullptr;
}

// NOLINTEND(readability-named-parameter)
