"""What the C++ binding may call. Importing this module hands it over; see src/binding/hooks.h."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import _arrays, _backend, _core, _errors, _futures, _numbers, _tensors, _uneven
from ._enums import HcclResult

# The forms of a method that are written in Python: on a number, or with no counts.
_CONVENIENCES: dict[str, Callable[..., Any]] = {
    "all_reduce": _numbers.all_reduce,
    "all_gather": _numbers.all_gather,
    "broadcast": _numbers.broadcast,
    "all_gather_v": _uneven.all_gather,
}


class _Hooks:
    success = HcclResult.HCCL_SUCCESS
    load_backend = _backend.load
    named_result = _errors.named_result
    make_error = _errors.make_error
    allocate_like = _arrays.allocate_like
    allocate_blocks = _arrays.allocate_blocks
    export_dlpack = _arrays.export_dlpack
    describe_tensor = _tensors.describe
    find_version_bump = _tensors.find_version_bump
    are_views = _tensors.are_views
    pack_on_npu = _tensors.pack_on_npu
    unpack_on_npu = _tensors.unpack_on_npu
    stream_address = _tensors.stream_address
    drain_torch_npu = _tensors.drain_torch_npu
    make_future = _futures.WorkFuture
    make_awaitable = _futures.completion

    @staticmethod
    def open_engine() -> int:
        return _backend.open_engine()._handle

    @staticmethod
    def convenience(method: str, *arguments: Any) -> Any:
        return _CONVENIENCES[method](*arguments)


_core.set_hooks(_Hooks)
