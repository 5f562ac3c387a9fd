"""init(): from the launcher's environment to a communicator of all the ranks."""

from __future__ import annotations

import itertools
import time

from .. import _backend, _core
from .._communicator import Communicator
from .._enums import HcclResult
from .._errors import HcclError
from . import launchers, store

_calls = itertools.count()
_from_table: Communicator | None = None


def join(timeout: float | None, config: _core.HcclCommConfig | None) -> Communicator:
    """Meet the other ranks."""
    place = launchers.detect()
    limit = store.Limit(timeout)
    if isinstance(place, launchers.TablePlacement) or place.size > 1:
        Communicator._job_rank = place.rank
    if isinstance(place, launchers.TablePlacement):
        return _join_by_table(place, limit, timeout, config)
    device = _backend.device_for(place.local_rank, place.local_rank_source)
    if _core.current_device() != device:
        _core.set_device(device)

    def use_address(ip: str) -> None:
        if _backend.load().is_engine:
            _core.set_default_address(ip)

    root_info = store.deliver(place, next(_calls), limit, use_address)
    return Communicator._made(
        place.size, root_info, None, place.rank, device, timeout, config, range(place.size)
    )


def _join_by_table(
    place: launchers.TablePlacement,
    limit: store.Limit,
    timeout: float | None,
    config: _core.HcclCommConfig | None,
) -> Communicator:
    global _from_table
    if (first := _from_table) is not None and first.handle:
        # A chip allows one communicator from a table at a time, so that one introduces the next.
        root_info = first.broadcast_object(first._get_root_info() if first.rank == 0 else None)
        return Communicator._made(
            first.size, root_info, None, first.rank, first.device, timeout, config, first.ranks
        )
    size, _, physical_device, local_rank = _await_table(place, limit)
    device = _device_for(physical_device, local_rank)
    comm = Communicator._made(
        size, None, place.path, place.rank, device, timeout, config, range(size)
    )
    if _core.needs_device_memory():
        _from_table = comm
    return comm


def _await_table(place: launchers.TablePlacement, limit: store.Limit) -> tuple[int, int, int, int]:
    """Return its numbers of ranks and servers, and this rank's device and place on its server."""
    while True:
        try:
            return _core.read_rank_table(place.path, "", place.rank)
        except HcclError as error:
            if error.result != HcclResult.HCCL_E_AGAIN:
                raise
            if limit.remaining() <= 0:
                raise limit.error(error.explanation) from None
        time.sleep(0.1)


def _device_for(physical_device: int, local_rank: int) -> int:
    """A table names physical devices."""
    if physical_device in (physical := launchers.physical_devices()):
        return physical.index(physical_device)
    return _backend.device_for(local_rank, "this rank's place on its server")
