// Rehearsal: with HCCL4PY_CHIP set, the engine is as strict as that chip.
//
// This folder holds the facts that every layer may need. A layer's own rules are in that layer, and
// the rules for operators are in rehearsal/.
#pragma once

#include <hccl/hccl_types.h>

#include <cstdint>
#include <string_view>

namespace hccl4py::engine {

enum class Chip : uint8_t { kNone, kA2, kA3, k950 };

// Where the chips answer the same call differently.
struct ChipProfile {
  const char* setting;  // The value of HCCL4PY_CHIP.
  const char* product;
  const char* soc;
  uint32_t devices = 8;      // In one server.
  uint64_t memory_gib = 64;  // Of one device.
  uint32_t config_capability = HCCL_COMM_CONFIG_RESERVED;
  HcclResult null_config = HCCL_E_PARA;
  HcclResult send_to_self = HCCL_E_PARA;
  HcclResult unreadable_table = HCCL_E_INTERNAL;
  bool checks_empty_items = true;  // Of a batch, and an empty batch itself.
  bool is_always_deterministic = false;
};

const ChipProfile& profile_of(Chip chip);

// Fails with PARA for an unknown name.
Chip chip_named(std::string_view setting);

[[gnu::cold]] Chip chip_in_environment();

inline Chip rehearsed_chip() {
  static const Chip chip = chip_in_environment();
  return chip;
}

// A device's memory in rehearsal: HCCL4PY_DEVICE_MEMORY, or else the chip's.
uint64_t device_memory_bytes();

inline bool rehearsing() { return rehearsed_chip() != Chip::kNone; }
// Atlas A2 and A3 share one implementation of HCCL, and Ascend 950 has another.
inline bool rehearsing_atlas() { return rehearsing() && rehearsed_chip() != Chip::k950; }
inline const ChipProfile& chip_profile() { return profile_of(rehearsed_chip()); }

}  // namespace hccl4py::engine
