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

// Null unless the calling thread is one of the program's.
using ThreadTest = void* (*)();

// In libascendcl.so. From then on, polls of events go through Hccl4pyPollEvent.
HCCL4PY_API void Hccl4pySetThreadTest(ThreadTest test);
