// HCCL's element types.
#pragma once

#include <hccl/hccl_types.h>

#include <array>

namespace hccl4py {

struct TypeInfo {
  const char* name;
  uint32_t bytes;  // 0 for a value that names no type.
};

inline constexpr std::array<TypeInfo, 18> kTypes{{
    {"INT8", 1},
    {"INT16", 2},
    {"INT32", 4},
    {"FP16", 2},
    {"FP32", 4},
    {"INT64", 8},
    {"UINT64", 8},
    {"UINT8", 1},
    {"UINT16", 2},
    {"UINT32", 4},
    {"FP64", 8},
    {"BFP16", 2},
    {"INT128", 16},
    {"", 0},
    {"HIF8", 1},
    {"FP8E4M3", 1},
    {"FP8E5M2", 1},
    {"FP8E8M0", 1},
}};

constexpr size_t element_bytes(HcclDataType type) {
  return type < kTypes.size() ? kTypes[type].bytes : 0;
}

// The 16-bit floats, whose running sums are kept in FP32.
constexpr bool is_half(HcclDataType type) {
  return type == HCCL_DATA_TYPE_FP16 || type == HCCL_DATA_TYPE_BFP16;
}

// Of the types that can be reduced.
constexpr bool is_float(HcclDataType type) {
  return is_half(type) || type == HCCL_DATA_TYPE_FP32 || type == HCCL_DATA_TYPE_FP64;
}

}  // namespace hccl4py
