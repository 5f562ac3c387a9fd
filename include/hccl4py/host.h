/* Calls that only the host engine has. All are optional, and none is on the data path. */
#ifndef HCCL4PY_HOST_H
#define HCCL4PY_HOST_H

#include "../hccl/hccl_types.h"

/* The chip being rehearsed: "a2", "a3", "950", or "" for none. NULL if HCCL4PY_CHIP is bad. */
HCCL4PY_API const char* Hccl4pyGetChip(void);

/* Whether the chip ("" for the plain engine) takes this type in the operator named as in Python,
 * such as "all_reduce". op counts only where the operator reduces. */
HCCL4PY_API HcclResult Hccl4pyCheckSupport(const char* chip, const char* operatorName,
                                           HcclDataType dataType, HcclReduceOp op);

typedef struct Hccl4pyTableFacts {
  uint32_t rankCount;
  uint32_t serverCount;
  uint32_t deviceId;  /* Of the rank that was asked about. */
  uint32_t localRank; /* Its place on its server. */
} Hccl4pyTableFacts;

/* Judges a rank table as an init call on that chip would, without waiting for anything.
 * A table that is still initialising gives HCCL_E_AGAIN. */
HCCL4PY_API HcclResult Hccl4pyReadRankTable(const char* path, const char* chip, uint32_t rank,
                                            Hccl4pyTableFacts* facts);

/* Init calls made later by this thread poll verdict(argument) while they wait. HCCL_SUCCESS means
 * "go on"; any other code ends the init with that code, and the other ranks are told. */
HCCL4PY_API void Hccl4pySetInitWatch(HcclResult (*verdict)(void*), void* argument);

/* Fails the communicator with HCCL_E_TIMEOUT because the caller's own limit has passed. The
 * explanation names who is missing, and `setting` as the limit that fired. */
HCCL4PY_API HcclResult Hccl4pyCommExpire(HcclComm comm, const char* setting);

/* Makes later inits span machines through this local address, unless HCCL_IF_IP or
 * HCCL_SOCKET_IFNAME chooses one. */
HCCL4PY_API HcclResult Hccl4pySetDefaultAddress(const char* ip);

#endif
