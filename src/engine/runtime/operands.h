// Every buffer that a program passes is checked here before the engine uses it.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "chip/chip.h"
#include "chip/races.h"
#include "runtime/heap.h"
#include "support/error.h"

namespace hccl4py::engine {

// The buffers of one call.
class Operands {
 public:
  enum class Rule : uint8_t { kAnyMemory, kDeviceMemory, kMemoryOfAnyDevice };

  Operands(const char* call, Rule rule) : call_(call), rule_(rule) {}

  // The memory behind `address`. An empty range may be anywhere, and resolves to null.
  std::byte* resolve(const char* argument, const void* address, size_t bytes, Access access,
                     size_t alignment = 1) {
    if (bytes == 0) return nullptr;
    if (address == nullptr) fail(HCCL_E_PTR, argument, " is null");
    if (rehearsing_) [[unlikely]]
      return resolve_strictly(argument, address, bytes, access, alignment, nullptr);
    // An overrun of the heap would reach the next allocation, or end the process with SIGBUS.
    if (Heap::instance().offset_of(static_cast<const std::byte*>(address), 1))
      Heap::instance().check_allocated(argument, address, bytes);
    return static_cast<std::byte*>(const_cast<void*>(address));
  }

  // In rehearsal. `bytes` is the extent of the `layout`, if there is one.
  std::byte* resolve_strictly(const char* argument, const void* address, size_t bytes,
                              Access access, size_t alignment,
                              const std::shared_ptr<const Layout>& layout);

  // The range that was resolved last, for writing, is read too.
  void add_read() { uses_.emplace_back(uses_.back()).access = Access::kRead; }

  // What has been resolved; empty outside rehearsal.
  std::span<const Use> uses() const { return uses_; }

 private:
  const char* call_;
  Rule rule_;
  bool rehearsing_ = rehearsing();
  std::vector<Use> uses_;
};

}  // namespace hccl4py::engine
