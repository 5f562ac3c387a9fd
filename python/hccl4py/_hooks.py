"""What the C++ binding may call. Importing this module hands it over; see src/binding/hooks.h."""

from __future__ import annotations

from . import _arrays, _backend, _core, _errors, _tensors
from ._enums import HcclResult

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Hooks:
    success = HcclResult.HCCL_SUCCESS
    load_backend = _backend.load
    named_result = _errors.named_result
    make_error = _errors.make_error
    is_number = _arrays.is_number
    allocate_like = _arrays.allocate_like
    export_dlpack = _arrays.export_dlpack
    describe_tensor = _tensors.describe
    stream_address = _tensors.stream_address

    @staticmethod
    def open_engine() -> int:
        return _backend.open_engine()._handle

    # The modules below are slow to import, and many programs never need them.

    @staticmethod
    def all_reduce_number(comm: _core.Communicator, number: Any, op: str) -> Any:
        from . import _objects

        return _objects.all_reduce_number(comm, number, op)

    @staticmethod
    def make_future(work: _core.Work[Any], comm: _core.Communicator) -> object:
        from . import _futures

        return _futures.WorkFuture(work, comm)

    @staticmethod
    def make_awaitable(work: _core.Work[Any]) -> object:
        from . import _futures

        return _futures.completion(work)

    @staticmethod
    def join_callbacks(comm: _core.Communicator, seconds: float | None) -> None:
        from . import _futures

        _futures.join_callbacks(comm, seconds)


_core.set_hooks(_Hooks)
