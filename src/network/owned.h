#pragma once

#include <memory>

namespace hccl4py::engine {

template <class T, void (*Release)(T*)>
struct Releaser {
  void operator()(T* object) const { Release(object); }
};

// An object of a C library's.
template <class T, void (*Release)(T*)>
using Owned = std::unique_ptr<T, Releaser<T, Release>>;

}  // namespace hccl4py::engine
