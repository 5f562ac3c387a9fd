"""The methods that torch calls, on a Backend or a ProcessGroup alike."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C import _len_torch_dispatch_stack
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import _profiler_enabled
from torch.distributed import DistBackendError

from .._dynamo import not_compiled
from .._errors import HcclError
from . import _arguments, _collectives, _transfers
from ._membership import Membership
from ._transfers import Transfers, deferred
from ._translation import Translation
from ._work import Work

_NO_EVENT = contextlib.nullcontext()
_NO_TIME = timedelta()


def _event(name: str, inputs: Any) -> Any:
    """Return the profiler's event for a call. Like Gloo's, it has the shapes of the inputs."""
    while isinstance(inputs, list) and inputs and isinstance(inputs[0], list):
        inputs = inputs[0]
    return _RecordFunctionFast(
        f"hccl4py:{name}", [inputs] if isinstance(inputs, Tensor) else inputs
    )


def _collective(operator: Callable[..., None], name: str, options_type: type) -> Any:
    """Return the method for a function of _collectives, which torch.distributed calls `name`."""
    operands = len(inspect.signature(operator).parameters) - 2

    def run(self: Operators, arguments: tuple[Any, ...]) -> Work:
        group, opts = self._group, arguments[-1]
        group.calls += 1
        if deferred:
            _transfers.start_deferred()
        if _len_torch_dispatch_stack():
            self._check_dispatch_modes(name)
        is_async, timeout = opts.asyncOp, opts.timeout
        # Only a queued call can have a time-out of its own.
        call = Translation(group, name, is_async or timeout > _NO_TIME)
        try:
            operator(call, *arguments)
        except HcclError as error:
            raise group.explain(error, name) from error
        if call.work is not None:
            if timeout > _NO_TIME:
                call.work._set_timeout(timeout.total_seconds())
            if not is_async:
                call.wait()
            elif group.batch is not None:
                group.batch.follow(call)
        return self._hand_out(Work(call)) if is_async else Work(call)

    @not_compiled
    def method(self: Operators, *arguments: Any, **keywords: Any) -> Work:
        if len(arguments) != operands + 1 or type(arguments[-1]) is not options_type:
            arguments = _arguments.in_full(arguments, keywords, operands, options_type)
        if not _profiler_enabled():
            return run(self, arguments)
        with _event(name, arguments[min(operands, 2) - 1] if operands else []):
            return run(self, arguments)

    return method


def _started(batch: Transfers) -> Work:
    batch.start()
    if batch.failure is not None:
        raise batch.failure
    return Work(batch)


class Operators:
    """The part of a Backend or a ProcessGroup that is the same in both."""

    _group: Membership
    _is_told_of_batches: bool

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
        _collectives.all_gather_single_coalesced,
        "all_gather_single_coalesced",
        c10d.AllgatherOptions,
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

    @not_compiled
    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Work:  # noqa: N803
        return self._transfer("send", tensors, dstRank, tag)

    @not_compiled
    def recv(self, tensors: list[Tensor], srcRank: int, tag: int = 0) -> Work:  # noqa: N803
        return self._transfer("recv", tensors, srcRank, tag)

    @not_compiled
    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._transfer("recvAnySource", tensors, None, tag)

    def _transfer(self, name: str, tensors: list[Tensor], peer: int | None, tag: int) -> Work:
        group, tensor, is_send = self._group, _collectives.one_tensor(tensors), name == "send"
        group.calls += 1
        if _len_torch_dispatch_stack():
            self._check_dispatch_modes(name)
        if tag < 0:
            raise ValueError(f"tag is {tag}, but must not be negative")
        with _event(name, tensor) if _profiler_enabled() else _NO_EVENT:
            if peer is None:
                return self._hand_out(Work(*_transfers.recv_from_any(group, tensor, tag)))
            call: Translation
            if (call := group.batch) is not None:
                try:
                    group.batch.add(tensor, peer, tag, is_send)
                except DistBackendError as error:
                    # torch would never end its batch, and would swallow later calls.
                    call.failure = error
            elif peer == group.rank or (group.chip != "" and not self._is_told_of_batches):
                call = _transfers.defer(group, tensor, peer, tag, is_send)
            else:
                call = _transfers.start(group, tensor, peer, tag, is_send)
        return self._hand_out(Work(call, None if is_send else [peer]))

    def _check_dispatch_modes(self, name: str) -> None:
        """Refuse a call that an active tracer or CommDebugMode would miss. Only 2.13 needs this."""

    def _hand_out(self, work: Work) -> Work:
        """Return an asynchronous call's Work. On 2.13, also register it as the dispatcher would."""
        return work

    def _monitored_barrier(self, timeout: timedelta | None) -> None:
        """A plain barrier names the missing ranks. As on Gloo, only rank 0 applies `timeout`."""
        opts = c10d.BarrierOptions()
        opts.asyncOp = False
        if timeout is not None and self._group.rank == 0:
            opts.timeout = max(timeout, timedelta(milliseconds=1))
        self.barrier(opts)

    def start_coalescing(self) -> None:
        self._group.batch = Transfers(self._group, "batch_isend_irecv")

    @not_compiled
    def end_coalescing(self) -> Any:
        batch, self._group.batch = self._group.batch, None
        if batch is None:
            raise self._group.error("end_coalescing", "no batch has been started")
        return _started(batch)

    @property
    def supports_coalescing(self) -> bool:
        return self._is_told_of_batches

    @property
    def supports_splitting(self) -> bool:
        return True

    @property
    def options(self) -> Any:
        return self._group.options()

    def _get_sequence_number_for_group(self) -> int:
        return self._group.calls

    def _set_sequence_number_for_group(self) -> None:
        """The count starts at 0 on every rank."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.comm._set_timeout(timeout.total_seconds() or None)

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        _transfers.start_deferred()
        self._group.leave()

    def abort(self) -> None:
        deferred.pop(self._group, None)
        self._group.comm.abort()

    def getBackendName(self) -> str:  # noqa: N802
        """For C++, never "gloo": DDP's logger would take this object for Gloo's own class."""
        return "hccl4py"

    def name(self) -> str:
        return self._group.backend_name

    _get_backend_name = name
