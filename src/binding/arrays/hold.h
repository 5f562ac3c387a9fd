// Keeping an array's memory in place while a call uses it, where a reference alone does not.
#pragma once

#include <memory>
#include <span>

#include "arrays/array.h"

namespace hccl4py {

// What the program can do during the call.
enum class HeldFor : uint8_t {
  kBlockingCall,   // Only its other threads run.
  kQueuedCall,     // Anything, but the array may yet be staged.
  kQueuedInPlace,  // Anything.
};

// Needs the GIL, and no other lock: its methods can run any Python code.
class MemoryHold {
 public:
  // Does nothing for an array whose buffer view or capsule already holds the memory.
  explicit MemoryHold(const Array& array);

  // Comes once each of the call's arrays has its hold. From then on the memory stays allocated, and
  // resizing the array raises. Returns false if the memory cannot be held, so that the array must
  // be staged. Refreshes the array's address.
  bool secure(Array& array, HeldFor call, bool is_written_in_place);
  // If share_memory_ has moved the tensor meanwhile, copies the results to the new memory.
  void deliver() const;
  // If the tensor had moved before this call: its old memory, which earlier calls still use.
  const std::optional<Region>& former_region() const { return former_region_; }

 private:
  class Storage;

  nb::object weak_reference_;
  std::shared_ptr<Storage> storage_;
  std::optional<Region> former_region_;
  std::span<std::byte> written_;
};

// Whether a CPU tensor's storage has a tensor besides `array` and its base.
bool has_alias(const Array& array);

}  // namespace hccl4py
