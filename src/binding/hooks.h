// What the binding needs from the Python half of the package, which holds all that is cold.
// _hooks.py hands these over once, at import; no C++ code imports a module of the package.
#pragma once

#include "python.h"

namespace hccl4py {

struct Hooks {
  nb::handle success;  // HcclResult.HCCL_SUCCESS.
  nb::handle load_backend;
  nb::handle open_engine;
  nb::handle named_result;
  nb::handle make_error;
  nb::handle is_number;
  nb::handle allocate_like;
  nb::handle export_dlpack;
  nb::handle describe_tensor;
  nb::handle stream_address;
  nb::handle drain_torch_npu;
  nb::handle all_reduce_number;
  nb::handle find_version_bump;
  nb::handle pack_on_npu;
  nb::handle unpack_on_npu;
  nb::handle allocate_blocks;
  nb::handle all_gather_number;
  nb::handle broadcast_number;
  nb::handle all_gather_uneven;
  nb::handle make_future;
  nb::handle make_awaitable;
  nb::handle join_callbacks;
};

inline Hooks hooks;

void bind_hooks(nb::module_& module);

}  // namespace hccl4py
