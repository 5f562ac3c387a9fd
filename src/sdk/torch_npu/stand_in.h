// What the stand-in libraries for torch_npu offer to hccl4py/_npu, which reaches them by ctypes.
#pragma once

#include <acl/acl.h>

#include <cstdint>

// A tensor, as the host can reach it.
struct HostTensor {
  void* data;
  int32_t type;  // An aclDataType.
  int32_t dimensions;
  const int64_t* shape;
  const int64_t* strides;
};

// Fills `out` from `x`, which it first pads with zeros by `padding`. False on failure.
using CopyFunction = bool (*)(const HostTensor* out, const HostTensor* x, const int64_t* padding,
                              uint64_t count);

// In libopapi.so.
HCCL4PY_API void Hccl4pySetCopyFunction(CopyFunction copy);

// In libascendcl.so. After the first, each poll of an event counts as torch_npu's own, except in a
// thread that says that the program is asking.
HCCL4PY_API void Hccl4pyExpectLibraryPolls();
HCCL4PY_API void Hccl4pySetProgramPolls(bool is_asking);
