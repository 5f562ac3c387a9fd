// Time limits, each with the name of the setting that it came from.
#pragma once

#include <optional>
#include <string>

#include "support/clock.h"

namespace hccl4py::engine {

struct Limit {
  std::optional<Duration> duration;  // None means never.
  std::string setting;               // Such as "HCCL_EXEC_TIMEOUT=30".
};

Limit connect_limit();
// `configured` is hcclExecTimeOut, which beats the variable unless it is negative.
Limit exec_limit(int32_t configured);

// Says when a long wait is worth a line on stderr: after HCCL4PY_STALL_WARNING seconds, then at
// doubling intervals.
class StallWarning {
 public:
  StallWarning();
  bool is_on() const { return next_ != Duration::zero(); }
  bool is_due(Duration waited);

 private:
  Duration next_;
};

}  // namespace hccl4py::engine
