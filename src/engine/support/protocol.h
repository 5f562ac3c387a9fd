#pragma once

#include <cstdint>

namespace hccl4py::engine {

// Changes with any format that two ranks must share, the segment's included.
inline constexpr uint64_t kProtocol = 0x0979'7034'6C63'6368;

}  // namespace hccl4py::engine
