#include "communicator/config.h"

#include <hccl/hccl_comm.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "communicator/chip_rules.h"
#include "rehearsal/rules.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/memory_file.h"

namespace hccl4py::engine {
namespace {

struct Prefix {
  uint64_t size;
  uint32_t magic;
  uint32_t version;
};

// How many bytes each version shares with today's layout. Version 7's last fields have moved.
constexpr std::array<size_t, 13> kBytesOfVersion{24,  32,   160,  288,  292,  300, 312,
                                                 312, 2098, 2226, 2240, 2244, 2248};

HcclCommConfig complete(const HcclCommConfig* given) {
  HcclCommConfig config;
  HcclCommConfigInit(&config);
  if (given == nullptr) return config;
  Prefix prefix{};
  std::memcpy(&prefix, given, sizeof prefix);
  if (prefix.magic != HCCL_COMM_CONFIG_MAGIC_WORD) {
    fail(HCCL_E_PARA, "config has not been initialised; call HcclCommConfigInit on it first");
  }
  const size_t version = std::min<size_t>(prefix.version, kBytesOfVersion.size() - 1);
  std::memcpy(&config, given, std::min<size_t>(prefix.size, kBytesOfVersion[version]));
  return config;
}

void check_fields(const HcclCommConfig& config) {
  check_field("hcclBufferSize", config.hcclBufferSize, config.hcclBufferSize != 0,
              "at least 1 (MiB)");
  const uint32_t deterministic = config.hcclDeterministic;
  check_field("hcclDeterministic", deterministic, deterministic <= 2, "0, 1 or 2");
  if (rehearsed_chip() != Chip::k950) {
    check_field("aclGraphZeroCopyEnable", config.aclGraphZeroCopyEnable,
                config.aclGraphZeroCopyEnable <= 1, "0 or 1");
  }
  rehearsal::check_config(config);
}

}  // namespace

void check_field(const char* name, uint32_t value, bool is_valid, const char* valid) {
  if (value != UINT32_MAX && !is_valid)
    fail(HCCL_E_PARA, "config.", name, " is ", value, ", but must be ", valid);
}

Config Config::read(const HcclCommConfig* given) {
  const HcclCommConfig config = complete(given);
  check_fields(config);
  // Results are always deterministic here, but a chip refuses a misspelt value.
  deterministic_variable();
  const uint64_t variable_mib = environment_number("HCCL_BUFFSIZE", 1, UINT32_MAX).value_or(200);
  return {std::string(config.hcclCommName, strnlen(config.hcclCommName, COMM_NAME_MAX_LENGTH - 1)),
          config.hcclJobID,
          (config.hcclBufferSize != UINT32_MAX ? config.hcclBufferSize : variable_mib) * kMiB,
          engine::exec_limit(config.hcclExecTimeOut),
          {},
          std::string(config.hcclAlgo, strnlen(config.hcclAlgo, sizeof config.hcclAlgo - 1)),
          std::string(config.hcclUdi, strnlen(config.hcclUdi, sizeof config.hcclUdi - 1))};
}

std::optional<int32_t> deterministic_variable() {
  const auto text = environment_text("HCCL_DETERMINISTIC");
  if (!text) return std::nullopt;
  constexpr std::array<std::string_view, 3> kValues{"false", "true", "strict"};
  const auto* const found = std::ranges::find(kValues, lowered(*text));
  if (found == kValues.end()) {
    fail(HCCL_E_PARA, "HCCL_DETERMINISTIC is ", in_quotes(*text),
         ", but must be false, true or strict");
  }
  return static_cast<int32_t>(found - kValues.begin());
}

}  // namespace hccl4py::engine
