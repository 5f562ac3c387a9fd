// libascendcl.so and libacl_rt.so.
#include <acl/acl.h>

#include "calls.h"
#include "forward.h"

HCCL4PY_ACL_CALLS(FORWARD)
HCCL4PY_OPTIONAL_ACL_CALLS(FORWARD)
HCCL4PY_OTHER_ACL_CALLS(FORWARD)
