// Keeping an array's memory in place while a call uses it, where a reference alone does not.
#pragma once

#include <memory>
#include <span>

#include "arrays/array.h"

namespace hccl4py {

// While it lives, the memory stays allocated, and resizing the array raises. Needs the GIL, and no
// other lock: making one can run any Python code.
class MemoryHold {
 public:
  // Does nothing for an array that its description holds already. Refreshes its address.
  MemoryHold(Array& array, bool is_written);

  // If share_memory_ has moved the tensor meanwhile, its results follow it.
  void deliver() const;
  // Not 0 if the tensor had moved already, so that earlier calls know it this far back.
  ptrdiff_t shift() const { return shift_; }
  // Whether the array's address stays valid if torch moves the tensor.
  bool keeps_address() const;

 private:
  class Storage;

  nb::object weak_reference_;
  std::shared_ptr<Storage> storage_;
  ptrdiff_t shift_ = 0;
  std::span<std::byte> written_;
};

}  // namespace hccl4py
