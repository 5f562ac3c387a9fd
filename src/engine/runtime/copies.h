// Copying and filling memory, at once or on a stream.
#pragma once

#include <cstddef>

#include "runtime/stream.h"

namespace hccl4py::engine {

// With no stream, each is done before it returns.
void copy_memory(const char* call, void* to, const void* from, size_t bytes, Stream* stream);
void fill_memory(const char* call, void* to, int value, size_t bytes, Stream* stream);

}  // namespace hccl4py::engine
