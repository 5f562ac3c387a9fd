"""The methods that torch calls, on a Backend or a ProcessGroup alike."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo import eval_frame
from torch.autograd import _profiler_enabled
from torch.distributed import DistBackendError
from torch.profiler import record_function

from .._errors import HcclError
from . import _collectives, _transfers
from ._membership import Membership
from ._transfers import Transfers, deferred
from ._translation import Translation
from ._work import FINISHED, Work

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NO_EVENT = contextlib.nullcontext()
_OpKind = c10d.ReduceOp.RedOpType


def _not_compiled(function: _Function) -> _Function:
    """As torch.compiler.disable, which would import Dynamo and add a microsecond to each call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    function.__dict__["_torchdynamo_disable"] = True
    return function


def _collective(operator: Callable[..., None], name: str, options_type: type) -> Any:
    """Return the method for one of _collectives. `name` is torch.distributed's."""
    operands = len(inspect.signature(operator).parameters) - 2
    label = f"hccl4py:{name}"

    def run(self: Operators, arguments: tuple[Any, ...]) -> Any:
        group = self._group
        if deferred:
            _transfers.start_deferred()
        call = Translation(group, name, arguments[-1].asyncOp)
        try:
            operator(call, *arguments)
        except HcclError as error:
            raise group.explain(error, name) from error
        if not call.is_async:
            return FINISHED
        if group.batch is not None:
            group.batch.follow(call)
        return Work(call)

    @_not_compiled
    def method(self: Operators, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != operands + 1 or type(arguments[-1]) is not options_type:
            if len(arguments) < operands:
                raise TypeError(f"hccl4py's {operator.__name__} takes its tensors by position")
            opts = _options_from((*arguments[operands:], *keywords.values()), options_type)
            arguments = (*arguments[:operands], opts)
        if not _profiler_enabled():
            return run(self, arguments)
        with record_function(label):
            return run(self, arguments)

    return method


def _options_from(extras: tuple[Any, ...], options_type: type) -> Any:
    """A group's own methods have short forms, such as allreduce(tensor, op) and barrier()."""
    opts = options_type()
    for extra in extras:
        if isinstance(extra, options_type):
            return extra
        if isinstance(extra, int):
            opts.rootRank = extra
        elif isinstance(extra, timedelta):
            opts.timeout = extra
        elif extra is not None:
            opts.reduceOp = c10d.ReduceOp(extra) if isinstance(extra, _OpKind) else extra
    return opts


def _started(batch: Transfers) -> Work:
    batch.start()
    if batch.failure is not None:
        raise batch.failure
    return Work(batch)


class Operators:
    """The part of a Backend or a ProcessGroup that is the same in both."""

    _group: Membership
    _is_told_of_batches = True

    allreduce = _collective(_collectives.allreduce, "all_reduce", c10d.AllreduceOptions)
    allreduce_coalesced = _collective(
        _collectives.allreduce_coalesced, "all_reduce_coalesced", c10d.AllreduceCoalescedOptions
    )
    reduce = _collective(_collectives.reduce, "reduce", c10d.ReduceOptions)
    broadcast = _collective(_collectives.broadcast, "broadcast", c10d.BroadcastOptions)
    allgather = _collective(_collectives.allgather, "all_gather", c10d.AllgatherOptions)
    allgather_coalesced = _collective(
        _collectives.allgather_coalesced, "all_gather_coalesced", c10d.AllgatherOptions
    )
    all_gather_single = _allgather_base = _collective(
        _collectives.all_gather_single, "all_gather_single", c10d.AllgatherOptions
    )
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _collective(
        _collectives.all_gather_single_coalesced, "all_gather_single", c10d.AllgatherOptions
    )
    gather = _collective(_collectives.gather, "gather", c10d.GatherOptions)
    gather_single = _collective(_collectives.gather_single, "gather_single", c10d.GatherOptions)
    scatter = _collective(_collectives.scatter, "scatter", c10d.ScatterOptions)
    reduce_scatter = _collective(
        _collectives.reduce_scatter, "reduce_scatter", c10d.ReduceScatterOptions
    )
    reduce_scatter_single = _reduce_scatter_base = _collective(
        _collectives.reduce_scatter_single, "reduce_scatter_single", c10d.ReduceScatterOptions
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _collective(
        _collectives.reduce_scatter_single_coalesced,
        "reduce_scatter_single",
        c10d.ReduceScatterOptions,
    )
    alltoall = _collective(_collectives.alltoall, "all_to_all", c10d.AllToAllOptions)
    all_to_all_single = alltoall_base = _collective(
        _collectives.all_to_all_single, "all_to_all_single", c10d.AllToAllOptions
    )
    barrier = _collective(_collectives.barrier, "barrier", c10d.BarrierOptions)

    @_not_compiled
    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Any:
        return self._transfer("send", tensors, peer, tag)

    @_not_compiled
    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Any:
        return self._transfer("recv", tensors, peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Any:
        raise self._group.error("recv", "HCCL cannot receive from any source; give src")

    def _transfer(self, name: str, tensors: list[Tensor], peer: int, tag: int) -> Any:
        group = self._group
        transfer = _collectives.one_tensor(tensors), peer, tag, name == "send"
        with record_function(f"hccl4py:{name}") if _profiler_enabled() else _NO_EVENT:
            if (batch := group.batch) is not None:
                try:
                    batch.add(*transfer)
                except DistBackendError as error:
                    # torch would never end its batch, and would swallow later calls.
                    batch.failure = error
                return Work(batch)
            if not self._is_told_of_batches and (group.chip != "" or peer == group.rank):
                return Work(_transfers.defer(group, *transfer))
            batch = Transfers(group, name)
            batch.add(*transfer)
            return _started(batch)

    def start_coalescing(self) -> None:
        self._group.batch = Transfers(self._group, "batch_isend_irecv")

    @_not_compiled
    def end_coalescing(self) -> Any:
        batch, self._group.batch = self._group.batch, None
        if batch is None:
            raise self._group.error("end_coalescing", "no batch has been started")
        return _started(batch)

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.comm._set_timeout(timeout.total_seconds() or None)

    def shutdown(self) -> None:
        _transfers.start_deferred()
        self._group.leave()

    def abort(self) -> None:
        deferred.pop(self._group, None)
        self._group.comm.abort()

    def getBackendName(self) -> str:  # noqa: N802
        return "hccl4py"
