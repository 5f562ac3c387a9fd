"""The classes by which torch knows a group: a Backend from torch 2.14, and a ProcessGroup."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ._futures import follow_callbacks, follow_futures_through_cpp
from ._membership import Membership
from ._operators import Operators
from ._transfers import start_deferred

_CPU = torch.device("cpu")
_CAN_EXTEND_BACKEND = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 14)


def _barrier_within(operators: Operators, timeout: timedelta | None) -> None:
    """Any barrier of ours names the ranks that are missing."""
    opts = c10d.BarrierOptions()
    opts.asyncOp = False
    if timeout is not None:
        opts.timeout = timeout
    operators.barrier(opts)


class Backend(Operators, c10d.Backend):
    """Serves the CPU tensors of a real ProcessGroup."""

    def __init__(self, group: Membership) -> None:
        c10d.Backend.__init__(self, group.rank, group.size)
        self._group = group

    @property
    def supports_coalescing(self) -> bool:
        return True

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        _barrier_within(self, opts if isinstance(opts, timedelta) else opts.timeout)


class ProcessGroup(Operators, dist.ProcessGroup):
    """Stands for the whole group, so that Python's calls reach the operators directly."""

    _is_told_of_batches = _CAN_EXTEND_BACKEND

    def __init__(self, group: Membership, store: Any) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)
        self._group = group
        self._store = store
        self._backend = Backend(group) if _CAN_EXTEND_BACKEND else None
        if _CAN_EXTEND_BACKEND:
            self._set_default_backend(self.BackendType.CUSTOM)
            self._register_backend(_CPU, self.BackendType.CUSTOM, self._backend)

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU]

    def _get_backend(self, device: torch.device) -> Any:
        if device.type != "cpu":
            raise RuntimeError(f"hccl4py serves CPU tensors, and not those on {device.type}")
        return self._backend or self

    def get_group_store(self) -> Any:
        return self._store

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Any:
        return self.end_coalescing()

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        _barrier_within(self, timeout)

    def getGroupName(self) -> str:  # noqa: N802
        return self._group.name

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._group.name = name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._group.description

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._group.description = description


def _create(options: Any, backend_options: object) -> Any:
    """A Backend alone is the last resort: torch hides its Works' is_completed()."""
    start_deferred()
    group = Membership(options)
    if _CAN_EXTEND_BACKEND and _may_serve_other_devices(options.process_group):
        follow_futures_through_cpp()
        return Backend(group)
    return ProcessGroup(group, options.store)


def _may_serve_other_devices(process_group: Any) -> bool:
    """As in "cpu:hccl4py,cuda:nccl". A group is named after its accelerator's back end."""
    has_custom_device = torch._C._get_privateuse1_backend_name() != "privateuseone"
    return bool(has_custom_device or process_group.name() != "custom")


def _all_gather_out(
    tensor: torch.Tensor, group_size: int, group: Any, *, out: torch.Tensor
) -> torch.Tensor:
    """torch 2.13's own kernel cannot reach a ProcessGroup in Python. This one serves any group."""
    if isinstance(group, str):
        group = c10d._resolve_process_group(group)
    c10d._register_work(out, group.all_gather_single(out, tensor.contiguous()))
    return out


def register() -> None:
    """Make "hccl4py" a back end of torch.distributed. It may be repeated."""
    if "hccl4py" in dist.Backend.backend_list:
        return
    dist.Backend.register_backend("hccl4py", _create, extended_api=True, devices=["cpu"])
    follow_callbacks()
    if not _CAN_EXTEND_BACKEND:
        torch.library.impl("_c10d_functional::all_gather_into_tensor_out", "cpu", _all_gather_out)
