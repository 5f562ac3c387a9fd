// How a Python object travels. First comes a *frame* of fixed size, which holds the whole pickle of
// a small object. Any other object's *parts* follow: a table of its buffers' sizes, its pickle, and
// each of those buffers, which pickle's protocol 5 does not copy. _objects.py moves the parts.
#pragma once

#include "python.h"

namespace hccl4py {

// Memory for a part. It is not initialised.
nb::object empty_bytes(size_t size);

void bind_objects(nb::module_& module);

}  // namespace hccl4py
