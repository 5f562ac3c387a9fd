"""Making hccl4py's process groups: by the back end's name, from a store, or in place of Gloo."""

from __future__ import annotations

import functools
import inspect
import operator
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from . import _futures, _transfers
from ._membership import Membership

if torch.__version__ >= "2.14.0.dev":
    from . import _torch_2_14 as release
else:
    from . import _torch_2_13 as release  # type: ignore[no-redef]

_backend_name = ContextVar("backend_name", default="hccl4py")


def register() -> None:
    """Make "hccl4py" a back end of torch.distributed. The call may be repeated."""
    if "hccl4py" in dist.Backend.backend_list:
        return
    dist.Backend.register_backend("hccl4py", _create, extended_api=True, devices=["cpu"])
    _futures.follow_callbacks()
    release.install()


def process_group(
    store: dist.Store, rank: int, size: int, timeout: timedelta = dist.default_pg_timeout
) -> dist.ProcessGroup:
    """Return a group of the `size` processes that meet through `store`, outside torch's world.

    The group needs no init_process_group. Pass it as `group=`, naming peers by `group_src=` and
    `group_dst=`, or call its methods. `shutdown()` frees the group. Raises TypeError or ValueError
    for a bad argument, and DistBackendError if the init fails.
    """
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a timedelta, not {type(timeout).__name__}")
    rank, size = operator.index(rank), operator.index(size)
    if not 0 <= rank < size:
        raise ValueError(f"rank is {rank}, but must be at least 0 and below the size, {size}")
    _transfers.start_deferred()
    return release.whole_group(Membership(store, rank, range(size), "standalone", timeout))


def _create(options: Any, backend_options: object) -> Any:
    _transfers.start_deferred()
    group = Membership(
        options.store,
        options.group_rank,
        options.global_ranks_in_group or range(options.group_size),
        str(options.group_id),
        options.timeout,
        _backend_name.get(),
        is_world=not options.global_ranks_in_group,
    )
    return release.adapt(group, options)


@functools.cache
def answer_to_gloo() -> None:
    """Replace Gloo for CPU tensors in each new group. The backend name stays as requested."""
    make_group = distributed_c10d._new_process_group_helper
    distributed_c10d._new_process_group_helper = _with_ours_for_gloo(make_group)


def _with_ours_for_gloo(make_group: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(make_group)

    @functools.wraps(make_group)
    def make(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        asked = call.arguments["backend"]
        config = dist.BackendConfig(asked)
        if (ours := _in_place_of(config.get_device_backend_map())) is None:
            return make_group(*arguments, **keywords)
        call.arguments["backend"] = ours
        world, token = distributed_c10d._world, _backend_name.set("gloo")
        earlier = set(world.pg_map)
        try:
            group, store = make_group(*call.args, **call.kwargs)
        finally:
            _backend_name.reset(token)
        if group in world.pg_map and group not in earlier:
            world.pg_map[group] = asked, store
            world.pg_backend_config[group] = str(config)
        return group, store

    return make


def _in_place_of(backends: dict[str, str]) -> str | None:
    """Return a backend string with hccl4py for the CPU; None to leave the group to torch."""
    if backends.get("cpu") != "gloo":
        return None
    # Gloo also claims the devices that this machine does not have.
    present = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
    others = [
        f"{device}:{name}"
        for device, name in backends.items()
        if device != "cpu" and (name != "gloo" or device == present)
    ]
    if others and not release.SHARES_GROUPS:
        warnings.warn(
            f"HCCL4PY_AS_GLOO: this group stays on Gloo, since it also has {', '.join(others)}, "
            "and torch 2.13 cannot share a group with hccl4py; use torch 2.14 or later",
            RuntimeWarning,
            stacklevel=3,
        )
        return None
    return ",".join(["cpu:hccl4py", *others]) if others else "hccl4py"
