// Turns a run-time type and operation into the instance of a kernel template.
#pragma once

#include <cstdint>

#include "half.h"
#include "kernels/kernels.h"

namespace hccl4py::engine {

// Sums and products are the same bits for signed and unsigned, and only unsigned ones may wrap.
template <template <class, HcclDataType, HcclReduceOp> class Kernel, HcclDataType Type, class T,
          class Wrapping = T>
ReduceKernel select_operation(HcclReduceOp op) {
  switch (op) {
    case HCCL_REDUCE_SUM:
      return Kernel<Wrapping, Type, HCCL_REDUCE_SUM>::run;
    case HCCL_REDUCE_PROD:
      return Kernel<Wrapping, Type, HCCL_REDUCE_PROD>::run;
    case HCCL_REDUCE_MAX:
      return Kernel<T, Type, HCCL_REDUCE_MAX>::run;
    case HCCL_REDUCE_MIN:
      return Kernel<T, Type, HCCL_REDUCE_MIN>::run;
    default:
      return nullptr;
  }
}

template <template <class, HcclDataType, HcclReduceOp> class Kernel>
ReduceKernel select_kernel(HcclDataType type, HcclReduceOp op) {
  switch (type) {
    case HCCL_DATA_TYPE_INT8:
      return select_operation<Kernel, HCCL_DATA_TYPE_INT8, int8_t, uint8_t>(op);
    case HCCL_DATA_TYPE_INT16:
      return select_operation<Kernel, HCCL_DATA_TYPE_INT16, int16_t, uint16_t>(op);
    case HCCL_DATA_TYPE_INT32:
      return select_operation<Kernel, HCCL_DATA_TYPE_INT32, int32_t, uint32_t>(op);
    case HCCL_DATA_TYPE_INT64:
      return select_operation<Kernel, HCCL_DATA_TYPE_INT64, int64_t, uint64_t>(op);
    case HCCL_DATA_TYPE_UINT8:
      return select_operation<Kernel, HCCL_DATA_TYPE_UINT8, uint8_t>(op);
    case HCCL_DATA_TYPE_UINT16:
      return select_operation<Kernel, HCCL_DATA_TYPE_UINT16, uint16_t>(op);
    case HCCL_DATA_TYPE_UINT32:
      return select_operation<Kernel, HCCL_DATA_TYPE_UINT32, uint32_t>(op);
    case HCCL_DATA_TYPE_UINT64:
      return select_operation<Kernel, HCCL_DATA_TYPE_UINT64, uint64_t>(op);
    case HCCL_DATA_TYPE_FP16:
      return select_operation<Kernel, HCCL_DATA_TYPE_FP16, Fp16>(op);
    case HCCL_DATA_TYPE_BFP16:
      return select_operation<Kernel, HCCL_DATA_TYPE_BFP16, Bfp16>(op);
    case HCCL_DATA_TYPE_FP32:
      return select_operation<Kernel, HCCL_DATA_TYPE_FP32, float>(op);
    case HCCL_DATA_TYPE_FP64:
      return select_operation<Kernel, HCCL_DATA_TYPE_FP64, double>(op);
    default:
      return nullptr;
  }
}

}  // namespace hccl4py::engine
