#include "support/settings.h"

#include "support/environment.h"
#include "support/error.h"

namespace hccl4py::engine {
namespace {

Limit make_limit(const char* name, uint64_t seconds, bool is_default) {
  Limit limit{std::nullopt, concat(name, "=", seconds, is_default ? " s, the default" : " s")};
  if (seconds != 0) limit.duration = std::chrono::seconds(seconds);
  return limit;
}

Limit read_limit(const char* variable, uint64_t least, uint64_t most, uint64_t fallback) {
  const auto seconds = environment_number(variable, least, most);
  return make_limit(variable, seconds.value_or(fallback), !seconds);
}

}  // namespace

Limit connect_limit() { return read_limit("HCCL_CONNECT_TIMEOUT", 1, 7200, 120); }

Limit exec_limit(int32_t configured) {
  const Limit variable = read_limit("HCCL_EXEC_TIMEOUT", 0, INT32_MAX, 1836);
  return configured < 0 ? variable
                        : make_limit("hcclExecTimeOut", static_cast<uint64_t>(configured), false);
}

StallWarning::StallWarning()
    : next_(std::chrono::seconds(
          environment_number("HCCL4PY_STALL_WARNING", 0, INT32_MAX).value_or(60))) {}

bool StallWarning::is_due(Duration waited) {
  if (next_ == Duration::zero() || waited < next_) return false;
  next_ *= 2;
  return true;
}

}  // namespace hccl4py::engine
