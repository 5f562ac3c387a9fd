// Rehearsal: with HCCL4PY_CHIP set, the engine is as strict as that chip.
#pragma once

#include <cstdint>
#include <string_view>

namespace hccl4py::engine {

enum class Chip : uint8_t { kNone, kA2, kA3, k950 };

struct ChipNames {
  const char* setting;  // The value of HCCL4PY_CHIP.
  const char* product;
  const char* soc;
};

const ChipNames& names_of(Chip chip);

// Fails with PARA for an unknown name.
Chip chip_named(std::string_view setting);

[[gnu::cold]] Chip chip_in_environment();

inline Chip rehearsed_chip() {
  static const Chip chip = chip_in_environment();
  return chip;
}

inline bool rehearsing() { return rehearsed_chip() != Chip::kNone; }

}  // namespace hccl4py::engine
