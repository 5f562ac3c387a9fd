#include "rehearsal/chip.h"

#include <array>

#include "support/environment.h"
#include "support/error.h"

namespace hccl4py::engine {
namespace {

constexpr std::array<ChipNames, 4> kChips{{
    {"", "the host engine", "Hccl4pyHost"},
    {"a2", "Atlas A2", "Ascend910B3"},
    {"a3", "Atlas A3", "Ascend910_9392"},
    {"950", "Ascend 950", "Ascend950PR_9599"},
}};

}  // namespace

const ChipNames& names_of(Chip chip) { return kChips[static_cast<size_t>(chip)]; }

Chip chip_named(std::string_view setting) {
  for (size_t i = 0; i < kChips.size(); ++i) {
    if (lowered(setting) == kChips[i].setting) return static_cast<Chip>(i);
  }
  fail(HCCL_E_PARA, "the chip (HCCL4PY_CHIP) is ", in_quotes(setting),
       ", but must be a2, a3 or 950");
}

Chip chip_in_environment() { return chip_named(environment_text("HCCL4PY_CHIP").value_or("")); }

}  // namespace hccl4py::engine
