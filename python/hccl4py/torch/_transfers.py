"""Sends and receives, alone or in a batch."""

from __future__ import annotations

import atexit
import threading
from array import array
from typing import Any

from torch import Tensor

from .. import _core
from .._errors import HcclError
from ._membership import Membership
from ._translation import Translation


def start(group: Membership, tensor: Tensor, peer: int, tag: int, is_send: bool) -> Translation:
    """Queue one send or receive."""
    name, method = ("send", group.comm.send) if is_send else ("recv", group.comm.recv)
    return _queued(group, name, method, tensor, peer, tag)


def recv_from_any(group: Membership, tensor: Tensor, tag: int) -> tuple[Translation, array[int]]:
    """Queue a receive. Return the call, and an array that will hold the sender's rank."""
    if group.chip != "":
        raise group.error("recv", "a chip cannot receive from any source; give src")
    if group.size == 1:
        raise group.error("recv", "the group has no other rank")
    source = array("i", [-1])
    return _queued(group, "recv", group.comm._recv_from_any, tensor, source, tag), source


def _queued(
    group: Membership, name: str, method: Any, tensor: Tensor, peer: object, tag: int
) -> Translation:
    call = Translation(group, name, True)
    call.outputs.append(tensor)
    try:
        call.run(method, call.take(tensor), peer, tag=tag)
    except HcclError as error:
        raise group.explain(error, name) from error
    return call


class Transfers(Translation):
    """Sends and receives that are queued together."""

    __slots__ = ("_collectives", "_recvs", "_sends", "_starting")

    def __init__(self, group: Membership, name: str) -> None:
        super().__init__(group, name, True)
        self._starting = threading.RLock()
        self._collectives: list[_core.Work[Any]] = []
        self._sends: list[tuple[Tensor, int, int]] = []
        self._recvs: list[tuple[Tensor, int, int]] = []

    def add(self, tensor: Tensor, peer: int, tag: int, is_send: bool) -> None:
        """Add a send or a receive, which `start` will queue."""
        (self._sends if is_send else self._recvs).append((self.take(tensor), peer, tag))
        self.outputs.append(tensor)

    def follow(self, collective: Translation) -> None:
        """Make the batch's end wait for a collective that was made within the batch."""
        if collective.work is not None:
            self._collectives.append(collective.work)

    def start(self) -> None:
        """Queue what has been added."""
        with self._starting:
            sends, recvs, self._sends, self._recvs = self._sends, self._recvs, [], []
            try:
                if (sends or recvs) and self.failure is None:
                    self.run(self.comm.batch_send_recv, sends, recvs)
            except HcclError as error:
                self.failure = self.group.explain(error, self.name)
                self.failure.__cause__ = error
            except (TypeError, ValueError, OverflowError) as error:
                self.failure = error
            while self._collectives:
                self.add_step(self._collectives.pop(0))

    def has_ended(self) -> bool:
        """Return whether `wait` would return or raise at once."""
        start_deferred()
        self.start()
        return super().has_ended()

    def wait(self, seconds: float | None = None) -> None:
        """Wait. Raises DistBackendError."""
        start_deferred()
        self.start()
        super().wait(seconds)


# torch does not always say where a batch ends. So transfers that could not run one by one (on a
# chip, or to this rank itself) are deferred until the program next waits, or makes a collective.
deferred: dict[Membership, Transfers] = {}
_lock = threading.RLock()


def defer(group: Membership, tensor: Tensor, peer: int, tag: int, is_send: bool) -> Transfers:
    """Add a transfer to the group's next batch, and return the batch."""
    with _lock:
        batch = deferred.setdefault(group, Transfers(group, "batch_isend_irecv"))
        batch.add(tensor, peer, tag, is_send)
        return batch


@atexit.register
def start_deferred() -> None:
    """Queue every group's batch, since a peer may need the transfers before it can answer."""
    while deferred:
        with _lock:  # Not held during a start, which on a chip waits for callbacks.
            batch = deferred.pop(next(iter(deferred))) if deferred else None
        if batch is not None:
            batch.start()
