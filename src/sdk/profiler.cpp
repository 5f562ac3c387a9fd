// libmsprofiler.so.
#include <acl/acl_prof.h>

#include "forward.h"

FORWARD(aclprofInit, 2)
FORWARD(aclprofFinalize, 0)
FORWARD(aclprofStart, 1)
FORWARD(aclprofStop, 1)
FORWARD(aclprofCreateConfig, 5)
