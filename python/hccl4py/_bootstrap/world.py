"""init(): from the launcher's environment to a communicator of all the ranks."""

from __future__ import annotations

import itertools
import time

from .. import _backend, _core, _engine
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
    if isinstance(place, launchers.TablePlacement):
        return _join_by_table(place, limit, timeout, config)
    device = _backend.device_for(place.local_rank, place.local_rank_source)
    if _core.current_device() != device:
        _core.set_device(device)

    def use_address(ip: str) -> None:
        if _backend.load().is_engine:
            _engine.set_default_address(ip)

    root_info = store.deliver(place, next(_calls), limit, use_address)
    return Communicator(
        place.size, root_info, place.rank, device=device, timeout=timeout, config=config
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
        return Communicator(
            first.size, root_info, first.rank, device=first.device, timeout=timeout, config=config
        )
    facts = _await_table(place, limit)
    comm = Communicator.__new__(Communicator)
    comm._open(facts.ranks, None, place.path, place.rank, _device_in(facts), timeout, config)
    if _core.needs_device_memory():
        _from_table = comm
    return comm


def _await_table(place: launchers.TablePlacement, limit: store.Limit) -> _engine.TableFacts:
    while True:
        try:
            return _engine.read_table(place.path, rank=place.rank)
        except HcclError as error:
            if error.result != HcclResult.HCCL_E_AGAIN:
                raise
            if limit.remaining() <= 0:
                raise limit.error(error.explanation) from None
        time.sleep(0.1)


def _device_in(facts: _engine.TableFacts) -> int:
    """A table names physical devices."""
    if facts.device in (physical := launchers.physical_devices()):
        return physical.index(facts.device)
    return _backend.device_for(facts.local_rank, "this rank's place on its server")
