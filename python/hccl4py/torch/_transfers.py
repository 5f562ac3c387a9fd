"""Sends and receives, alone or in a batch."""

from __future__ import annotations

import threading

from torch import Tensor

from .._errors import HcclError
from ._calls import Call
from ._group import Group


class Transfers(Call):
    """Sends and receives that are queued together."""

    __slots__ = ("_recvs", "_sends")
    is_collective = False

    def __init__(self, group: Group, name: str) -> None:
        super().__init__(group, name, True)
        self._sends: list[tuple[Tensor, int, int]] = []
        self._recvs: list[tuple[Tensor, int, int]] = []

    def add(self, tensor: Tensor, peer: int, tag: int, is_send: bool) -> None:
        """Add one, which `start` will queue."""
        (self._sends if is_send else self._recvs).append((self.take(tensor), peer, tag))
        self.outputs.append(tensor)

    def start(self) -> None:
        """Queue what has been added. Raises DistBackendError."""
        sends, recvs, self._sends, self._recvs = self._sends, self._recvs, [], []
        try:
            if sends or recvs:
                self.run(self.comm.batch_send_recv, sends, recvs)
        except HcclError as error:
            raise self.group.explain(error, self.name) from error

    def has_ended(self) -> bool:
        """Return whether `finish` would not wait."""
        start_deferred()
        return super().has_ended()

    def finish(self, seconds: float | None = None) -> None:
        """Wait. Raises DistBackendError."""
        start_deferred()
        super().finish(seconds)


# torch 2.13 does not say where a batch ends. So transfers that could not run one by one (on a chip,
# or to this rank itself) are deferred until the program next waits, or makes a collective.
deferred: dict[Group, Transfers] = {}
_lock = threading.RLock()


def defer(group: Group, tensor: Tensor, peer: int, tag: int, is_send: bool) -> Transfers:
    """Add a transfer to the group's next batch, and return that."""
    with _lock:
        batch = deferred.setdefault(group, Transfers(group, "batch_isend_irecv"))
        batch.add(tensor, peer, tag, is_send)
        return batch


def start_deferred() -> None:
    """Queue every group's batch, since a peer may need it before it can answer this rank."""
    with _lock:
        while deferred:
            deferred.pop(next(iter(deferred))).start()
