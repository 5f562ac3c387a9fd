#include "hooks.h"

namespace hccl4py {

void bind_hooks(nb::module_& module) {
  module.def(
      "set_hooks",
      [](nb::handle given) {
#define HCCL4PY_TAKE(name) hooks.name = immortal(given.attr(#name))
        HCCL4PY_TAKE(success);
        HCCL4PY_TAKE(load_backend);
        HCCL4PY_TAKE(open_engine);
        HCCL4PY_TAKE(named_result);
        HCCL4PY_TAKE(make_error);
        HCCL4PY_TAKE(is_number);
        HCCL4PY_TAKE(allocate_like);
        HCCL4PY_TAKE(export_dlpack);
        HCCL4PY_TAKE(describe_tensor);
        HCCL4PY_TAKE(stream_address);
        HCCL4PY_TAKE(drain_torch_npu);
        HCCL4PY_TAKE(all_reduce_number);
        HCCL4PY_TAKE(find_version_bump);
        HCCL4PY_TAKE(pack_on_npu);
        HCCL4PY_TAKE(unpack_on_npu);
        HCCL4PY_TAKE(allocate_blocks);
        HCCL4PY_TAKE(all_gather_number);
        HCCL4PY_TAKE(broadcast_number);
        HCCL4PY_TAKE(all_gather_uneven);
        HCCL4PY_TAKE(make_future);
        HCCL4PY_TAKE(make_awaitable);
        HCCL4PY_TAKE(join_callbacks);
#undef HCCL4PY_TAKE
      },
      "hooks"_a);
}

}  // namespace hccl4py
