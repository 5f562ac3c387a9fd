// libhccl.so and libhcomm.so.
#include <hccl/hccl.h>
#include <hccl4py/host.h>

#include "calls.h"
#include "forward.h"

HCCL4PY_HCCL_CALLS(FORWARD)
HCCL4PY_ENGINE_CALLS(FORWARD)
