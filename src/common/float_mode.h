#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace hccl4py {

// While it lives, this thread keeps subnormals, rounds to nearest and traps nothing, whatever
// mode the program has chosen (torch.set_flush_denormal, a library built with -ffast-math).
class IeeeFloatMode {
 public:
  IeeeFloatMode() : saved_(read()) {
    if (!is_ieee()) [[unlikely]]
      write(kIeee);
  }
  IeeeFloatMode(const IeeeFloatMode&) = delete;
  IeeeFloatMode& operator=(const IeeeFloatMode&) = delete;
  ~IeeeFloatMode() {
    if (!is_ieee()) [[unlikely]]
      write(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kIeee = 0x1F80;
  static constexpr uint64_t kStatusFlags = 0x3F;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#else
  static constexpr uint64_t kIeee = 0;
  static constexpr uint64_t kStatusFlags = 0;
  static uint64_t read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

  bool is_ieee() const { return (saved_ & ~kStatusFlags) == kIeee; }

  uint64_t saved_;
};

}  // namespace hccl4py
