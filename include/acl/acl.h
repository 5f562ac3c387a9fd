/* The part of the ACL runtime that HCCL programs use. */
#ifndef HCCL4PY_ACL_H
#define HCCL4PY_ACL_H

#include "acl_base.h"
#include "acl_rt.h"

HCCL4PY_API aclError aclInit(const char* configPath);
HCCL4PY_API aclError aclFinalize(void);

#endif
