#include "chip/chip.h"

#include <array>

#include "support/environment.h"
#include "support/error.h"

namespace hccl4py::engine {
namespace {

constexpr std::array<ChipProfile, 4> kChips{{
    {"", "the host engine", "Hccl4pyHost"},
    {"a2", "Atlas A2", "Ascend910B3"},
    {"a3", "Atlas A3", "Ascend910_9392", 16},
    {.setting = "950",
     .product = "Ascend 950",
     .soc = "Ascend950PR_9599",
     .memory_gib = 128,
     .config_capability = HCCL_COMM_CONFIG_RETRY,
     .null_config = HCCL_E_PTR,
     .send_to_self = HCCL_E_NOT_SUPPORT,
     .unreadable_table = HCCL_E_PARA,
     .checks_empty_items = false,
     .is_always_deterministic = true},
}};

}  // namespace

const ChipProfile& profile_of(Chip chip) { return kChips[static_cast<size_t>(chip)]; }

Chip chip_named(std::string_view setting) {
  for (size_t i = 0; i < kChips.size(); ++i) {
    if (lowered(setting) == kChips[i].setting) return static_cast<Chip>(i);
  }
  fail(HCCL_E_PARA, "the chip (HCCL4PY_CHIP) is ", in_quotes(setting),
       ", but must be a2, a3 or 950");
}

uint64_t device_memory_bytes() {
  static const uint64_t bytes = [] {
    const auto text = environment_text("HCCL4PY_DEVICE_MEMORY");
    if (!text) return chip_profile().memory_gib << 30;
    if (const auto size = parse_size(*text); size && *size != 0) return *size;
    fail(HCCL_E_PARA, "HCCL4PY_DEVICE_MEMORY is ", in_quotes(*text),
         ", but must be a size such as 512M or 32G, up to 1024G");
  }();
  return bytes;
}

Chip chip_in_environment() { return chip_named(environment_text("HCCL4PY_CHIP").value_or("")); }

}  // namespace hccl4py::engine
