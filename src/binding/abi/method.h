// Methods that are made of HCCL's operators, by name. The host engine compares a call's method
// across the ranks, and errors show it. Needs the GIL.
#pragma once

#include <list>
#include <string>

#include "python.h"

namespace hccl4py {

class Method {
 public:
  // As in Hccl4pyRegisterMethod.
  Method(std::string name, std::string subject, uint32_t shows);

  // 0 until the engine has been loaded.
  uint32_t number() const { return entry_->number; }
  // Lets the engine name every method, whichever rank calls it.
  static void register_all();

  Method with_root(uint32_t own_root) const {
    Method copy = *this;
    copy.root = own_root;
    return copy;
  }

  uint32_t root = 0;  // The method's root, for an operator that takes no root.

 private:
  struct Entry {
    std::string name;
    std::string subject;
    uint32_t shows;
    uint32_t number = 0;
  };
  static std::list<Entry>& entries();

  const Entry* entry_;
};

void bind_method_class(nb::module_& module);

}  // namespace hccl4py
