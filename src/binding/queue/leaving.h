#pragma once

#include "queue/request_queue.h"

namespace hccl4py {

enum class Leaving : uint8_t {
  kAtOnce,        // After an exception, or when torch destroys a group.
  kCleanly,       // One communicator, by sys.exit(0).
  kCleanProcess,  // All those of the process.
};

// Closes the communicators once their callbacks have run, and their unfinished calls have ended or
// have made no progress for 2 s. In leaving cleanly, a send or a collective is dropped only if it
// can never end. Whatever is dropped, and a failure that nobody has seen, is reported on stderr.
void leave(std::span<RequestQueue* const> queues, Leaving how);

}  // namespace hccl4py
