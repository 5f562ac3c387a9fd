#pragma once

#include "queue/request_queue.h"

namespace hccl4py {

// Closes the communicators once their callbacks have run, and their unfinished calls have ended or
// have made no progress for 2 s. If `is_clean`, a send or a collective is dropped only if it can
// never end. At an exit that is not clean, callbacks get only the 2 s too. Whatever is dropped, and
// a failure that nobody has seen, is reported on stderr.
void leave(std::span<RequestQueue* const> queues, bool is_clean, bool is_exit);

}  // namespace hccl4py
