"""What the ranks tell one another of their machines on meeting, and the choices that follow."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from .. import _backend, _core
from .._errors import HcclError
from . import addresses
from .variables import bad_environment, first_set


class Outcome(NamedTuple):
    """What a rank learns from meeting the others."""

    invitation: bytes
    """HCCL's root info, followed on a chip by the monitor's; see _monitor.py."""
    local_rank: int


class Entry(NamedTuple):
    """What one rank tells the others of its machine."""

    machine: str
    address: str
    """The rank's address on its route to the meeting's host; "" for loopback, or if unknown."""

    @classmethod
    def own(cls, host: str) -> Entry:
        """Return this rank's entry. Ranks of one kernel and network namespace share a machine."""
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text()
        machine = hashlib.sha256(f"{kernel}{os.stat('/proc/self/ns/net').st_ino}".encode())
        return cls(machine.hexdigest()[:16], addresses.towards(host))


def local_ranks(entries: list[Entry]) -> list[int]:
    """Return each rank's place on its machine."""
    seen: Counter[str] = Counter()
    places = []
    for entry in entries:
        places.append(seen[entry.machine])
        seen[entry.machine] += 1
    return places


def peer_of_first(entries: list[Entry]) -> str | None:
    """Return the address of a rank that is not on the first rank's machine, if there is any."""
    return max(
        (each.address for each in entries if each.machine != entries[0].machine), default=None
    )


def choose_address(own: Entry, peer: str | None, interface: str = "") -> None:
    """Give the host engine this rank's address, if the job spans machines.

    On the meeting's own machine the host's name may resolve to loopback, so the route to `peer`,
    an address on another machine, is the fallback.
    """
    backend = _backend.load()
    if peer is None or not (backend.is_engine or backend.monitors):
        return
    address = interface or own.address or addresses.towards(peer)
    if backend.monitors:
        with contextlib.suppress(HcclError):  # The monitor says why, when it starts.
            _core.set_default_address(address)
    elif address:
        _core.set_default_address(address)
    elif not first_set("HCCL_IF_IP", "HCCL_SOCKET_IFNAME"):
        raise bad_environment(
            "the ranks span machines, but their store has no address; set HCCL_SOCKET_IFNAME"
        )
