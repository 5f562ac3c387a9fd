"""In torch 2.13, a back end in Python replaces the whole group, and the dispatcher sees no call."""

from __future__ import annotations

import functools
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .._tensors import active_tracer
from ._membership import Membership
from ._operators import Operators
from ._work import Work

SHARES_GROUPS = False
_CPU = torch.device("cpu")


class ProcessGroup(Operators, dist.ProcessGroup):
    """A process group that is also its own back end."""

    _is_told_of_batches = False

    def __init__(self, group: Membership) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)
        self._group = group

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU]

    def _get_backend(self, device: torch.device) -> Any:
        if torch.device(device).type != "cpu":
            raise RuntimeError(f"hccl4py serves CPU tensors, and not those on {device}")
        return self

    def _check_dispatch_modes(self, name: str) -> None:
        counter = getattr(sys.modules.get("torch.distributed.tensor.debug"), "CommDebugMode", ())
        is_counted = any(isinstance(mode, counter) for mode in _get_current_dispatch_mode_stack())
        if blind := "CommDebugMode" if is_counted else active_tracer():
            raise self._group.error(name, f"{blind} would miss this call; it needs torch 2.14")

    def _hand_out(self, work: Work) -> Work:
        if c10d._allow_inflight_collective_as_graph_input():
            for tensor in work._call.outputs:
                c10d._register_work(tensor, work)
        return work

    def get_group_store(self) -> Any:
        return self._group.store

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Any:
        return self.end_coalescing()

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self._monitored_barrier(timeout)

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> ProcessGroup | None:
        name = group_name or f"{self._group.name}:split:{sorted(ranks)}"
        store = dist.PrefixStore(f"{name}/", self._group.store)
        part = self._group.split(store, sorted(ranks), name, timeout or self.options._timeout)
        return None if part is None else _described(part, group_desc)

    def merge_remote_group(
        self,
        store: Any,
        size: int,
        timeout: timedelta = dist.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> ProcessGroup:
        rank, name = store.add("hccl4py/merged", 1) - 1, group_name or f"{self._group.name}:merge"
        return _described(self._group.like(store, rank, range(size), name, timeout), group_desc)

    def getGroupName(self) -> str:  # noqa: N802
        return self._group.name

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._group.name = name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._group.describe()

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._group.describe = lambda: description


def adapt(group: Membership, options: Any) -> Any:
    """Return what torch expects of a back end's creator."""
    return ProcessGroup(group)


whole_group = ProcessGroup


def install() -> None:
    """Make the parts of torch that do not expect a group in Python work with ours."""
    torch.library.impl("_c10d_functional::all_gather_into_tensor_out", "cpu", _all_gather_out)
    set_timeout, register = distributed_c10d._set_pg_timeout, c10d._register_work
    set_handle = dist.Reducer._set_forward_pass_work_handle

    @functools.wraps(set_timeout)
    def set_any_timeout(timeout: timedelta, group: Any = None) -> None:
        if isinstance(ours := group or dist.group.WORLD, ProcessGroup):
            ours.set_timeout(timeout)
        else:
            set_timeout(timeout, group)

    distributed_c10d._set_pg_timeout = set_any_timeout
    c10d._register_work = lambda tensor, work: register(tensor, _held(work))
    dist.Reducer._set_forward_pass_work_handle = lambda reducer, work, is_static: set_handle(
        reducer, _held(work), is_static
    )


def _described(group: Membership, description: str | None) -> ProcessGroup:
    whole = ProcessGroup(group)
    whole.setGroupDesc(description or "")
    return whole


class _Holding(dist.ProcessGroup):
    """Passes a Work through C++, which wraps the Work in a holder that owns the Python object."""

    def __init__(self, work: Work) -> None:
        super().__init__(0, 1)
        self.work = work

    def barrier(self, opts: object) -> Work:
        return self.work


def _held(work: Any) -> Any:
    """Return a holder of the Work. C++ would keep only a bare Work's C++ base, whose wait hangs."""
    return dist.ProcessGroup.barrier(_Holding(work)) if isinstance(work, Work) else work


def _all_gather_out(
    tensor: torch.Tensor, group_size: int, group: Any, *, out: torch.Tensor
) -> torch.Tensor:
    """torch's own kernel cannot reach a ProcessGroup in Python. This kernel serves any group."""
    if isinstance(group, str):
        group = c10d._resolve_process_group(group)
    c10d._register_work(out, group.all_gather_single(out, tensor.contiguous()))
    return out
