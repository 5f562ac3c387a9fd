#pragma once

#include <acl/acl_base.h>

#include "runtime/stream.h"

namespace hccl4py::engine {

// The stream to queue on: null means the default stream. In rehearsal the stream must belong to
// this thread's device.
Ref<Stream> own_stream_at(aclrtStream stream);

}  // namespace hccl4py::engine
