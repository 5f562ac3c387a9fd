"""What the C++ binding may call. Importing this module hands it over; see src/binding/hooks.h."""

from __future__ import annotations

from . import _arrays, _backend, _core, _errors, _tensors
from ._enums import HcclResult
from ._lazy import LazyModule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _lazily(module: str, name: str) -> Callable[..., Any]:
    """For a module that is slow to import, and that many programs never need."""
    lazy = LazyModule(module)
    return lambda *arguments: getattr(lazy, name)(*arguments)


class _Hooks:
    success = HcclResult.HCCL_SUCCESS
    load_backend = _backend.load
    named_result = _errors.named_result
    make_error = _errors.make_error
    is_number = _arrays.is_number
    allocate_like = _arrays.allocate_like
    allocate_blocks = _arrays.allocate_blocks
    export_dlpack = _arrays.export_dlpack
    describe_tensor = _tensors.describe
    find_version_bump = _tensors.find_version_bump
    pack_on_npu = _tensors.pack_on_npu
    unpack_on_npu = _tensors.unpack_on_npu
    stream_address = _tensors.stream_address
    drain_torch_npu = _tensors.drain_torch_npu

    @staticmethod
    def open_engine() -> int:
        return _backend.open_engine()._handle

    all_reduce_number = _lazily("_numbers", "all_reduce")
    all_gather_number = _lazily("_numbers", "all_gather")
    broadcast_number = _lazily("_numbers", "broadcast")
    all_gather_uneven = _lazily("_uneven", "all_gather")
    make_future = _lazily("_futures", "WorkFuture")
    make_awaitable = _lazily("_futures", "completion")
    join_callbacks = _lazily("_futures", "join_callbacks")


_core.set_hooks(_Hooks)
