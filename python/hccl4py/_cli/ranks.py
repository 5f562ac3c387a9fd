"""The ranks on which bench and selftest run."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _core
from .._bootstrap import init, launchers
from .._bootstrap.machines import Entry
from .._communicator import Communicator
from .._launch import spawn


class Machine(NamedTuple):
    """One of a job's machines."""

    name: str
    ranks: list[int]


def run(function: Callable[..., int], count: int | None, *arguments: Any) -> int:
    """Return the status from function(comm, *arguments) on the launcher's ranks.

    With no launcher, it starts `count` ranks on this machine.
    """
    place = launchers.detect()
    if place.size == 1:
        return int(max(spawn(function, count or 2, *arguments)))
    with init() as comm:
        return function(comm, *arguments)


def every_npu() -> int | None:
    """Return the number of NPUs; None for the plain engine, whose devices are only numbers."""
    return _core.device_count() if _core.needs_device_memory() else None


def machines_of(comm: Communicator) -> list[Machine]:
    """Return the job's machines. Every rank calls it."""
    found: dict[str, Machine] = {}
    own = Entry.own("").machine, socket.gethostname()
    for rank, (identity, name) in enumerate(comm.all_gather_object(own)):
        found.setdefault(identity, Machine(name, [])).ranks.append(rank)
    return list(found.values())
