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

// Unlike the other limits, HCCL_EXEC_TIMEOUT may have two decimals.
Limit read_exec_limit() {
  constexpr const char* kName = "HCCL_EXEC_TIMEOUT";
  const std::string text = environment_text(kName).value_or("");
  const size_t point = text.find('.');
  if (point == std::string::npos) return read_limit(kName, 0, INT32_MAX, 1836);
  const size_t decimals = text.size() - point - 1;
  const uint64_t whole = parse_number(text.substr(0, point)).value_or(UINT64_MAX);
  const auto fraction = parse_number(text.substr(point + 1));
  if (whole >= INT32_MAX || !fraction || decimals > 2) {
    fail(HCCL_E_PARA, kName, " is ", in_quotes(text), ", but must be a number from 0 to ",
         INT32_MAX, " with at most two decimals");
  }
  const std::chrono::milliseconds time(whole * 1000 + *fraction * (decimals == 1 ? 100 : 10));
  return {time.count() != 0 ? std::optional<Duration>(time) : std::nullopt,
          concat(kName, "=", text, " s")};
}

}  // namespace

Limit connect_limit() { return read_limit("HCCL_CONNECT_TIMEOUT", 1, 7200, 120); }

Limit exec_limit(int32_t configured) {
  const Limit variable = read_exec_limit();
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
