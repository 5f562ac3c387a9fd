/* Profiling. The host engine exports these so that programs link; none is supported. */
#ifndef HCCL4PY_ACL_PROF_H
#define HCCL4PY_ACL_PROF_H

#include "acl_base.h"

#define ACL_PROF_ACL_API 0x1ULL
#define ACL_PROF_TASK_TIME 0x2ULL
#define ACL_PROF_AICORE_METRICS 0x4ULL
#define ACL_PROF_AICPU 0x8ULL
#define ACL_PROF_HCCL_TRACE 0x20ULL
#define ACL_PROF_MSPROFTX 0x80ULL
#define ACL_PROF_RUNTIME_API 0x100ULL

typedef enum aclprofAicoreMetrics HCCL4PY_ENUM_BASE {
  ACL_AICORE_PIPE_UTILIZATION = 1
} aclprofAicoreMetrics;

typedef struct aclprofConfig aclprofConfig;
typedef struct aclprofAicoreEvents aclprofAicoreEvents;

HCCL4PY_API aclError aclprofInit(const char* resultPath, size_t length);
HCCL4PY_API aclError aclprofFinalize(void);
HCCL4PY_API aclError aclprofStart(const aclprofConfig* config);
HCCL4PY_API aclError aclprofStop(const aclprofConfig* config);
HCCL4PY_API aclprofConfig* aclprofCreateConfig(uint32_t* devices, uint32_t deviceCount,
                                               aclprofAicoreMetrics metrics,
                                               const aclprofAicoreEvents* events,
                                               uint64_t dataTypes);

#endif
