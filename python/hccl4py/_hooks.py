"""The hooks that the C++ binding calls, installed on import; see src/binding/hooks.h."""

from __future__ import annotations

import functools
import importlib
import zlib
from collections.abc import Mapping
from typing import Any

from . import _arrays, _backend, _core, _errors, _tensors
from ._enums import HcclResult


def _in_order(arrays: Mapping[Any, Any]) -> tuple[list[Any], int]:
    """Return the values in the order of their keys' texts, and a digest of those texts."""
    keys = sorted(arrays, key=str)
    if len(set(texts := [*map(str, keys)])) != len(keys):
        raise ValueError("two keys of the mapping have the same text, so they have no order")
    return [arrays[key] for key in keys], zlib.crc32(ascii(texts).encode())


@functools.cache
def _futures() -> Any:
    """Import _futures on first use: concurrent.futures is slow to import and seldom needed."""
    with _backend.loading:
        return importlib.import_module("._futures", __package__)


class _Hooks:
    success = HcclResult.HCCL_SUCCESS
    load_backend = _backend.load
    named_result = _errors.named_result
    make_error = _errors.make_error
    order_mapping = _in_order
    name_reduction = _tensors.name_reduction
    shape_of = _arrays.shape_of
    allocate = _arrays.allocate
    export_dlpack = _arrays.export_dlpack
    describe_tensor = _tensors.describe
    find_version_bump = _tensors.find_version_bump
    are_views = _tensors.are_views
    pack_on_npu = _tensors.pack_on_npu
    unpack_on_npu = _tensors.unpack_on_npu
    stream_address = _tensors.stream_address
    drain_torch_npu = _tensors.drain_torch_npu
    make_future = staticmethod(lambda work: _futures().WorkFuture(work))
    make_awaitable = staticmethod(lambda work: _futures().completion(work))

    @staticmethod
    def open_engine() -> int:
        return _backend.open_engine()._handle


_core.set_hooks(_Hooks)
