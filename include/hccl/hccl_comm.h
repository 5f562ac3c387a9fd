/* Creating, querying and destroying communicators. */
#ifndef HCCL4PY_HCCL_COMM_H
#define HCCL4PY_HCCL_COMM_H

#include <string.h>

#include "../acl/acl.h"
#include "hccl_types.h"

/* One root info serves one communicator. The process that made it must stay alive until the ranks
 * have met. */
HCCL4PY_API HcclResult HcclGetRootInfo(HcclRootInfo* rootInfo);
HCCL4PY_API HcclResult HcclCommInitRootInfo(uint32_t nRanks, const HcclRootInfo* rootInfo,
                                            uint32_t rank, HcclComm* comm);
HCCL4PY_API HcclResult HcclCommInitRootInfoConfig(uint32_t nRanks, const HcclRootInfo* rootInfo,
                                                  uint32_t rank, const HcclCommConfig* config,
                                                  HcclComm* comm);
/* The same for very large jobs, with several roots. Every rank passes the same list. */
HCCL4PY_API HcclResult HcclGetRootInfoScalable(HcclRootInfo* rootInfo);
HCCL4PY_API HcclResult HcclCommInitRootInfoScalable(uint32_t nRanks, uint32_t nRoot,
                                                    const HcclRootInfo* rootInfoList, uint32_t rank,
                                                    uint32_t nExtRoot, const HcclCommConfig* config,
                                                    HcclComm* comm);
/* clusterInfo is the path of a rank table. */
HCCL4PY_API HcclResult HcclCommInitClusterInfo(const char* clusterInfo, uint32_t rank,
                                               HcclComm* comm);
HCCL4PY_API HcclResult HcclCommInitClusterInfoConfig(const char* clusterInfo, uint32_t rank,
                                                     HcclCommConfig* config, HcclComm* comm);
/* The position in rankIds is the new rank. Exchanges no messages. */
HCCL4PY_API HcclResult HcclCreateSubCommConfig(HcclComm* comm, uint32_t rankNum, uint32_t* rankIds,
                                               uint64_t subCommId, uint32_t subCommRankId,
                                               HcclCommConfig* config, HcclComm* subComm);
HCCL4PY_API HcclResult HcclCommInitAll(uint32_t ndev, int32_t* devices, HcclComm* comms);
HCCL4PY_API HcclResult HcclCommDestroy(HcclComm comm);

HCCL4PY_API HcclResult HcclGetRankSize(HcclComm comm, uint32_t* rankSize);
HCCL4PY_API HcclResult HcclGetRankId(HcclComm comm, uint32_t* rank);
/* commName has room for COMM_NAME_MAX_LENGTH bytes. */
HCCL4PY_API HcclResult HcclGetCommName(HcclComm comm, char* commName);
HCCL4PY_API HcclResult HcclGetCommAsyncError(HcclComm comm, HcclResult* asyncError);
HCCL4PY_API const char* HcclGetErrorString(HcclResult code);
HCCL4PY_API uint32_t HcclGetCommConfigCapability(void);
HCCL4PY_API HcclResult HcclSetConfig(HcclConfig config, HcclConfigValue configValue);
HCCL4PY_API HcclResult HcclGetConfig(HcclConfig config, HcclConfigValue* configValue);
HCCL4PY_API HcclResult HcclBarrier(HcclComm comm, aclrtStream stream);

/* This thread's calls between these two start together, at the outermost end. Until then, the
 * memory that the calls' arguments point to must not change. */
HCCL4PY_API HcclResult HcclGroupStart(void);
HCCL4PY_API HcclResult HcclGroupEnd(void);
HCCL4PY_API HcclResult HcclGroupStatusGet(bool* isInGroup);

/* These two look among the communicators of this thread's device. */
HCCL4PY_API HcclResult HcclCommGetHandleWithName(const char* commName, HcclComm* comm);
HCCL4PY_API HcclResult HcclCommGetStatus(const char* commName, HcclCommStatus* status);
HCCL4PY_API HcclResult HcclConfigGetInfo(HcclComm comm, HcclConfigType type, uint32_t infoLen,
                                         void* info);
/* For all communicators. It replaces an earlier callback of the same name. */
HCCL4PY_API HcclResult HcclCommRegCommStateCallback(const char* name,
                                                    HcclCommStateCallback callback, void* args);

/* The host engine exports these so that programs link; each returns HCCL_E_NOT_SUPPORT. */
HCCL4PY_API HcclResult HcclGroupEnqueueOp(HcclComm comm, const HcclOpDesc* opDesc,
                                          aclrtStream stream, void* func);
HCCL4PY_API HcclResult HcclCommSuspend(HcclComm comm);
HCCL4PY_API HcclResult HcclCommResume(HcclComm comm);
HCCL4PY_API HcclResult HcclCommWorkingDevNicSet(HcclComm comm, uint32_t* ranks, bool* useBackup,
                                                uint32_t nRanks);
HCCL4PY_API HcclResult HcclCommSymWinGet(HcclComm comm, void* address, size_t size,
                                         HcclCommSymWindow* window, size_t* offset);
HCCL4PY_API HcclResult HcclCommSetMemoryRange(HcclComm comm, void* base, size_t size,
                                              size_t alignment, uint64_t flags);
HCCL4PY_API HcclResult HcclCommUnsetMemoryRange(HcclComm comm, void* base);
HCCL4PY_API HcclResult HcclCommActivateCommMemory(HcclComm comm, void* address, size_t size,
                                                  size_t offset, aclrtDrvMemHandle handle,
                                                  uint64_t flags);
HCCL4PY_API HcclResult HcclCommDeactivateCommMemory(HcclComm comm, void* address);
HCCL4PY_API HcclResult HcclCommSymWinRegister(HcclComm comm, void* address, uint64_t size,
                                              HcclCommSymWindow* window, uint32_t flag);
HCCL4PY_API HcclResult HcclCommSymWinDeregister(HcclCommSymWindow window);

/* Inline in Huawei's header too: no library exports it. */
static inline void HcclCommConfigInit(HcclCommConfig* config) {
  const size_t size = sizeof(HcclCommConfig);
  const uint32_t identity[2] = {HCCL_COMM_CONFIG_MAGIC_WORD, HCCL_COMM_CONFIG_VERSION};
  if (!config) return;
  memset(config, 0, size);
  memcpy(config->reserved, &size, sizeof size);
  memcpy(config->reserved + sizeof size, identity, sizeof identity);
  config->hcclBufferSize = HCCL_COMM_BUFFSIZE_CONFIG_NOT_SET;
  config->hcclDeterministic = HCCL_COMM_DETERMINISTIC_CONFIG_NOT_SET;
  config->hcclRdmaTrafficClass = HCCL_COMM_TRAFFIC_CLASS_CONFIG_NOT_SET;
  config->hcclRdmaServiceLevel = HCCL_COMM_SERVICE_LEVEL_CONFIG_NOT_SET;
  config->hcclExecTimeOut = HCCL_COMM_EXECTIMEOUT_CONFIG_NOT_SET;
  config->hcclQos = HCCL_COMM_QOS_CONFIG_NOT_SET;
  config->hcclSymWinMaxMemSizePerRank = HCCL_DEFAULT_SYMMETRIC_MEMORY_STRIDE;
  config->hcclChannelSqDepth = HCCL_COMM_SQ_DEPTH_CONFIG_NOT_SET;
  config->hcclChannelScqDepth = HCCL_COMM_SCQ_DEPTH_CONFIG_NOT_SET;
}

#endif
