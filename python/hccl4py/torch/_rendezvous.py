"""Getting a root info to a group's members through torch's store.

A store outlives its groups, and under torchrun its processes too, so an old value must never be
taken for a new one. Every key but the first is therefore named after a fresh random number:

    member: hello/RANK = MINE      leader: answer/MINE = ITS
    member: ITS/RANK = its place   leader: ITS = the root info
"""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from .. import _backend, _core
from .._bootstrap import launchers
from .._bootstrap.store import Limit


class _Place(NamedTuple):
    machine: str
    address: str
    """Its own on the way to the store; "" if that is on this machine, or unknown."""


class Rendezvous:
    """One member's part. `ranks` are the members' ranks in the job."""

    def __init__(self, store: Any, rank: int, ranks: Sequence[int], timeout: float | None) -> None:
        self._host = _host_of(store)
        # Disjoint groups may share a name, and so a store.
        self._store = dist.PrefixStore(f"hccl4py/{ranks[0]}", store)
        self._rank = rank
        self._ranks = ranks
        self._limit = Limit(timeout)
        self._token = secrets.token_hex(16)

    @contextlib.contextmanager
    def root_info(self) -> Iterator[bytes]:
        """Give the root info. Once the block has made the communicator, all have read it."""
        if len(self._ranks) == 1:
            yield bytes(_core.get_root_info())
        elif self._rank != 0:
            yield self._follow()
        else:
            yield self._lead()
            self._store.delete_key(self._token)

    def _follow(self) -> bytes:
        self._store.set(f"hello/{self._rank}", self._token)
        leader = self._await(f"answer/{self._token}", "has not come").decode()
        self._store.set(f"{leader}/{self._rank}", json.dumps(self._own_place()))
        self._store.delete_key(f"answer/{self._token}")
        message = self._await(leader, "has come, and waits for another member")
        places, root_info = json.loads(message)
        self._choose_address([_Place(*place) for place in places])
        return bytes.fromhex(root_info)

    def _lead(self) -> bytes:
        places = {self._own_place()}
        answered = dict.fromkeys(range(1, len(self._ranks)), b"")

        def have_all_come() -> bool:
            for rank in list(answered):
                if place := self._read(f"{self._token}/{rank}"):
                    places.add(_Place(*json.loads(place)))
                    del answered[rank]
                    self._store.delete_key(f"{self._token}/{rank}")
                    self._store.delete_key(f"hello/{rank}")
                elif (token := self._read(f"hello/{rank}")) != answered[rank]:
                    self._store.set(f"answer/{token.decode()}", self._token)
                    answered[rank] = token
            return not answered

        self._poll(have_all_come, lambda: list(answered), "did not come")
        self._choose_address(sorted(places))
        root_info = bytes(_core.get_root_info())
        self._store.set(self._token, json.dumps([sorted(places), root_info.hex()]))
        return root_info

    def _read(self, key: str) -> bytes:
        return bytes(self._store.get(key)) if self._store.check([key]) else b""

    def _await(self, key: str, state: str) -> bytes:
        self._poll(lambda: bool(self._store.check([key])), lambda: [0], state)
        return self._read(key)

    def _poll(
        self, is_over: Callable[[], bool], missing: Callable[[], list[int]], state: str
    ) -> None:
        """The store's own wait cannot be interrupted, nor say who is missing."""
        pause = 0.0002
        while not is_over():
            named = ", ".join(str(self._ranks[rank]) for rank in missing()[:16])
            description = f"the job's rank {named} {state}"
            if self._limit.remaining() <= 0:
                raise self._limit.error(description, missing())
            if self._rank <= 1:
                self._limit.warn_if_due(description)
            time.sleep(pause)
            pause = min(pause * 1.3, 0.05)

    def _own_place(self) -> _Place:
        """Ranks share memory on one kernel and in one network namespace."""
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return _Place(
            f"{kernel}/{os.stat('/proc/self/ns/net').st_ino}", _address_towards(self._host)
        )

    def _choose_address(self, places: list[_Place]) -> None:
        if len({place.machine for place in places}) == 1 or not _backend.load().is_engine:
            return
        # On the store's machine its name may mean loopback; the way to a peer does not.
        hosts = [self._host, *(place.address for place in places)]
        if address := next(filter(None, map(_address_towards, hosts)), ""):
            _core.set_default_address(address)
        elif not (launchers.text("HCCL_IF_IP") or launchers.text("HCCL_SOCKET_IFNAME")):
            raise launchers.bad_environment(
                "the group spans machines, but its store has no address; set HCCL_SOCKET_IFNAME"
            )


def _host_of(store: Any) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return str(store.host) if isinstance(store, dist.TCPStore) else ""


def _address_towards(host: str) -> str:
    """Return the local address of the route to `host`; "" for loopback or none. Sends nothing."""
    with contextlib.suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            address = ipaddress.ip_address(probe.getsockname()[0].partition("%")[0])
        return "" if address.is_loopback else str(address)
    return ""
