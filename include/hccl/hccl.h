/* The 14 operators. Each queues work on a stream; success means "queued".
 * Counts and displacements are in elements. Arrays of them are uint64_t in host memory, one entry
 * per rank, and are read before the call returns. */
#ifndef HCCL4PY_HCCL_H
#define HCCL4PY_HCCL_H

#include <stdio.h> /* Programs written for HCCL call printf without including this. */

#include "../acl/acl.h"
#include "hccl_comm.h"
#include "hccl_types.h"

HCCL4PY_API HcclResult HcclAllReduce(void* sendBuf, void* recvBuf, uint64_t count,
                                     HcclDataType dataType, HcclReduceOp op, HcclComm comm,
                                     aclrtStream stream);
HCCL4PY_API HcclResult HcclReduce(void* sendBuf, void* recvBuf, uint64_t count,
                                  HcclDataType dataType, HcclReduceOp op, uint32_t root,
                                  HcclComm comm, aclrtStream stream);
HCCL4PY_API HcclResult HcclBroadcast(void* buf, uint64_t count, HcclDataType dataType,
                                     uint32_t root, HcclComm comm, aclrtStream stream);
HCCL4PY_API HcclResult HcclAllGather(void* sendBuf, void* recvBuf, uint64_t sendCount,
                                     HcclDataType dataType, HcclComm comm, aclrtStream stream);
HCCL4PY_API HcclResult HcclAllGatherV(void* sendBuf, uint64_t sendCount, void* recvBuf,
                                      const void* recvCounts, const void* recvDispls,
                                      HcclDataType dataType, HcclComm comm, aclrtStream stream);
HCCL4PY_API HcclResult HcclScatter(void* sendBuf, void* recvBuf, uint64_t recvCount,
                                   HcclDataType dataType, uint32_t root, HcclComm comm,
                                   aclrtStream stream);
HCCL4PY_API HcclResult HcclReduceScatter(void* sendBuf, void* recvBuf, uint64_t recvCount,
                                         HcclDataType dataType, HcclReduceOp op, HcclComm comm,
                                         aclrtStream stream);
HCCL4PY_API HcclResult HcclReduceScatterV(void* sendBuf, const void* sendCounts,
                                          const void* sendDispls, void* recvBuf, uint64_t recvCount,
                                          HcclDataType dataType, HcclReduceOp op, HcclComm comm,
                                          aclrtStream stream);

/* The all-to-all calls write to recvBuf in spite of its const. */
HCCL4PY_API HcclResult HcclAlltoAll(const void* sendBuf, uint64_t sendCount, HcclDataType sendType,
                                    const void* recvBuf, uint64_t recvCount, HcclDataType recvType,
                                    HcclComm comm, aclrtStream stream);
HCCL4PY_API HcclResult HcclAlltoAllV(const void* sendBuf, const void* sendCounts,
                                     const void* sdispls, HcclDataType sendType,
                                     const void* recvBuf, const void* recvCounts,
                                     const void* rdispls, HcclDataType recvType, HcclComm comm,
                                     aclrtStream stream);
/* Entry [i][j] of the row-major matrix is what rank i sends to rank j. Blocks are packed. */
HCCL4PY_API HcclResult HcclAlltoAllVC(const void* sendBuf, const void* sendCountMatrix,
                                      HcclDataType sendType, const void* recvBuf,
                                      HcclDataType recvType, HcclComm comm, aclrtStream stream);

/* A send holds its stream until the matching receive has started. */
HCCL4PY_API HcclResult HcclSend(void* sendBuf, uint64_t count, HcclDataType dataType,
                                uint32_t destRank, HcclComm comm, aclrtStream stream);
HCCL4PY_API HcclResult HcclRecv(void* recvBuf, uint64_t count, HcclDataType dataType,
                                uint32_t srcRank, HcclComm comm, aclrtStream stream);
/* The items progress independently of one another. */
HCCL4PY_API HcclResult HcclBatchSendRecv(HcclSendRecvItem* sendRecvInfo, uint32_t itemNum,
                                         HcclComm comm, aclrtStream stream);

#endif
