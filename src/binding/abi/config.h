#pragma once

#include <array>

#include "abi/library.h"
#include "python.h"

namespace hccl4py {

// Python's HcclCommConfig.
struct Config {
  Config() { HcclCommConfigInit(&fields); }
  HcclCommConfig fields;
};

// A config in the layout that the loaded release understands. It is padded, since some releases
// read past the size that they are given.
class ConfigImage {
 public:
  // From an HcclCommConfig or None. Fails with NOT_SUPPORT for a field that would be dropped.
  explicit ConfigImage(nb::handle config);

  // If nothing is set, the plain init calls serve every release.
  bool is_default() const { return is_default_; }
  HcclCommConfig* get() { return &image_.config; }

  // Keeps the library's time-out from expiring before the binding's time-out of `seconds`.
  void allow_waits_of(double seconds);

 private:
  struct Padded {
    HcclCommConfig config;
    std::array<char, 4096 - sizeof(HcclCommConfig)> zeros;
  };

  Padded image_{};
  bool is_default_ = true;
};

void bind_config(nb::module_& module);

}  // namespace hccl4py
