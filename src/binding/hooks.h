// What the binding needs from the package's Python, which holds the code off the data path.
// _hooks.py hands the hooks over once, at import; no C++ code imports a module of the package.
#pragma once

#include "python.h"

// clang-format off
#define HCCL4PY_HOOKS(X) \
  X(success) X(load_backend) X(open_engine) X(named_result) X(make_error) \
  X(order_mapping) X(name_reduction) X(shape_of) X(allocate) X(export_dlpack) \
  X(describe_tensor) X(find_version_bump) X(are_views) \
  X(pack_on_npu) X(unpack_on_npu) X(stream_address) X(drain_torch_npu) \
  X(make_future) X(make_awaitable)
// clang-format on

namespace hccl4py {

struct Hook : nb::handle {
  template <class... Arguments>
  nb::object operator()(const Arguments&... arguments) const {
    return call_or_park(*this, arguments...);
  }
};

inline struct Hooks {
#define HCCL4PY_DECLARE(name) Hook name;
  HCCL4PY_HOOKS(HCCL4PY_DECLARE)
#undef HCCL4PY_DECLARE
} hooks;

inline void set_hooks(nb::handle given) {
#define HCCL4PY_TAKE(name) hooks.name = {immortal(given.attr(#name))};
  HCCL4PY_HOOKS(HCCL4PY_TAKE)
#undef HCCL4PY_TAKE
}

}  // namespace hccl4py
