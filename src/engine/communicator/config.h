#pragma once

#include <hccl/hccl_types.h>

#include <string>

#include "support/settings.h"

namespace hccl4py::engine {

// What the engine takes from an HcclCommConfig and the environment.
struct Config {
  std::string name;
  uint64_t job = 0;
  uint64_t buffer_ceiling_bytes = 0;
  Limit exec_limit;
  StallWarning warning;
  std::string algorithm;  // Kept only for HcclConfigGetInfo, as is `udi`.
  std::string udi;

  // `given` may be null, or of any release's size. Fails with PARA, naming a bad field or variable.
  static Config read(const HcclCommConfig* given);
};

// Fails with PARA unless the field is valid or not set.
void check_field(const char* name, uint32_t value, bool is_valid, const char* valid);

// HCCL_DETERMINISTIC as 0, 1 or 2, if it is set.
std::optional<int32_t> deterministic_variable();

}  // namespace hccl4py::engine
