"""From torch 2.14, a group is torch's own, and its dispatcher calls a Backend of ours."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._dynamo import not_compiled
from ._membership import Membership
from ._operators import Operators
from ._work import Work, find_inside

SHARES_GROUPS = True
_CPU = torch.device("cpu")
# Keeps Backends alive, since TORCH_DISTRIBUTED_DEBUG=DETAIL's wrapper holds only their C++ base.
_wrapped: set[Backend] = set()


class Backend(Operators, c10d.Backend):
    """Serves the CPU tensors of a ProcessGroup."""

    def __init__(self, group: Membership) -> None:
        c10d.Backend.__init__(self, group.rank, group.size)
        self._group = group
        # On the plain engine, as on Gloo, batch_isend_irecv returns a Work for each transfer.
        self._is_told_of_batches = group.chip != ""
        if dist.get_debug_level() == dist.DebugLevel.DETAIL:
            _wrapped.add(self)

    def split(self, store: Any, ranks: list[int], opts: Any) -> Backend | None:
        part = self._group.split(store, ranks, opts.group_name, opts._timeout)
        return None if part is None else Backend(part)

    def merge(self, store: Any, opts: Any, rank: int, size: int) -> Backend:
        return Backend(self._group.like(store, rank, range(size), opts.group_name, opts._timeout))

    def monitored_barrier(self, opts: Any = None, wait_all_ranks: bool = False) -> None:
        self._monitored_barrier(opts if isinstance(opts, timedelta | None) else opts.timeout)

    def shutdown(self) -> None:
        super().shutdown()
        _wrapped.discard(self)


def adapt(group: Membership, options: Any) -> Any:
    """Return what torch expects of a back end's creator."""
    whole = weakref.ref(options.process_group)
    group.describe = lambda: getattr(whole(), "group_desc", "")
    return Backend(group)


def whole_group(group: Membership) -> Any:
    """Return a ProcessGroup that has only our back end."""
    whole = dist.ProcessGroup(group.store, group.rank, group.size)
    whole._set_default_backend(whole.BackendType.CUSTOM)
    whole._register_backend(_CPU, whole.BackendType.CUSTOM, Backend(group))
    whole._set_group_name(group.name)
    return whole


def install() -> None:
    """Patch torch to forward the methods that it does not pass on to our Work and Backend."""
    _reach_works()
    _reach_backends()


def _reach_works() -> None:
    """Forward Work's methods. torch's holder forwards only `wait` and the C++ half of a future."""
    get_future = dist.Work.get_future
    known: weakref.WeakKeyDictionary[Any, Work | None] = weakref.WeakKeyDictionary()

    def ours_in(holder: Any) -> Work | None:
        if type(holder) is not dist.Work:
            return None
        if holder not in known:
            known[holder] = None
            with contextlib.suppress(RuntimeError):  # Another back end's Work, with no future.
                known[holder] = find_inside(holder, get_future)[0]
        return known[holder]

    def passing_on(name: str) -> Callable[[Any], Any]:
        @functools.wraps(original := getattr(dist.Work, name))
        @not_compiled
        def method(holder: Any) -> Any:
            ours = ours_in(holder)
            return original(holder) if ours is None else getattr(ours, name)()

        return method

    @functools.wraps(get_future)
    @not_compiled
    def get_own_future(holder: Any) -> Any:
        ours, future = find_inside(holder, get_future)
        return future if ours is None else ours.get_future()

    for name in [
        "is_completed",
        "is_success",
        "exception",
        "result",
        "source_rank",
        "_source_rank",
    ]:
        setattr(dist.Work, name, passing_on(name))
    dist.Work.get_future = get_own_future


def _backend_of(whole: Any) -> Backend | None:
    backend = whole._get_backend(_CPU) if _CPU in whole._device_types else None
    backend = getattr(backend, "wrapped_pg", backend)
    return backend if isinstance(backend, Backend) else None


def _reach_backends() -> None:
    group_type = dist.ProcessGroup
    name_of, gather_single, split_group = (
        group_type.name,
        group_type.gather_single,
        group_type.split_group,
    )

    @functools.wraps(name_of)
    def name(whole: Any) -> Any:
        found = name_of(whole)
        return ours.name() if found == "custom" and (ours := _backend_of(whole)) else found

    @functools.wraps(gather_single)
    def gather(whole: Any, output: Any, *arguments: Any, **keywords: Any) -> Any:
        if output.is_cpu and (ours := _backend_of(whole)) is not None:
            return ours.gather_single(output, *arguments, **keywords)
        return gather_single(whole, output, *arguments, **keywords)

    @functools.wraps(split_group)
    def split(whole: Any, ranks: list[int], *arguments: Any, **keywords: Any) -> Any:
        if whole.rank() not in ranks and whole._device_types == [_CPU] and _backend_of(whole):
            return None
        return split_group(whole, ranks, *arguments, **keywords)

    group_type.name = group_type._get_backend_name = name
    # Before torch 2.16, gather_single is not passed on, and a split that returns None crashes.
    if torch.__version__ < "2.16":
        group_type.gather_single, group_type.split_group = gather, split
