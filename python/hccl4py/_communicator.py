"""Communicator: the parts that are not on the data path, which is in C++."""

from __future__ import annotations

import atexit
import time
from _weakrefset import WeakSet

from . import _core
from ._arrays import DeviceArray
from ._backend import device_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import TracebackType
    from typing import Any, SupportsIndex

    from typing_extensions import Self

_EXIT_GRACE_SECONDS = 2.0


class Communicator(_core.Communicator):
    """Collectives on arrays, among `size` ranks. Most programs get one from `init()`.

    Every rank passes the same `root_info`, from `get_root_info()` on one of them. `device` defaults
    to this thread's, or else to the rank. `timeout`, in seconds, bounds each wait for peers.

    It may be used from any thread, and its calls run in the order in which they are made. In a
    `with` block it is closed at the end, or aborted by an exception. Raises HcclError.
    """

    __module__ = "hccl4py"

    def __init__(
        self,
        size: int,
        root_info: _core.HcclRootInfo | bytes,
        rank: int,
        *,
        device: int | None = None,
        timeout: float | None = None,
        config: _core.HcclCommConfig | None = None,
    ) -> None:
        if device is None:
            device = _core.current_device()
        if device is None:
            device = device_for(rank, "rank")
        self._open(size, root_info, None, rank, device, timeout, config)

    def _open(
        self,
        size: int,
        root_info: _core.HcclRootInfo | bytes | None,
        table: str | None,
        rank: int,
        device: int,
        timeout: float | None,
        config: _core.HcclCommConfig | None,
    ) -> Self:
        super().__init__(size, root_info, table, rank, device, check_timeout(timeout), config)
        # Registered again each time, so that it runs before the exit handlers of whoever started
        # the runtime, which may finalise it.
        atexit.unregister(_leave_all)
        atexit.register(_leave_all)
        _open_communicators.add(self)
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()

    def __repr__(self) -> str:
        state = "" if self.handle else ", closed"
        return f"<Communicator: rank {self.rank} of {self.size} on device {self.device}{state}>"

    def empty(self, shape: SupportsIndex | Sequence[SupportsIndex], dtype: object) -> DeviceArray:
        """Return an uninitialised array in device memory, which no method has to stage.

        `dtype` is NumPy's, torch's, or a name. Raises TypeError for one that HCCL cannot move, and
        AclError if memory runs out.
        """
        return DeviceArray(self, shape, dtype)

    def broadcast_object(self, obj: Any, *, root: int = 0) -> Any:
        """Return the root's `obj`, of any size, on every rank. It travels as a pickle.

        If it does not pickle, every rank raises. Raises HcclError if the operation fails.
        """
        from . import _objects

        return _objects.broadcast(self, obj, root)

    def all_gather_object(self, obj: Any) -> list[Any]:
        """Return a list of every rank's `obj`, of any size, in rank order. They travel as pickles.

        If one does not pickle, every rank raises. Raises HcclError if the operation fails.
        """
        from . import _objects

        return _objects.all_gather(self, obj)

    def split(self, color: object, key: int = 0) -> Communicator | None:
        """Return a new communicator for the ranks that give an equal `color`; None for None.

        Every rank must call it. The new ranks are ordered by `key`, then by their old rank. The
        device and the time-out carry over. Raises HcclError.
        """
        import operator

        choices = self.all_gather_object((color, operator.index(key)))
        members = sorted(
            (k, rank) for rank, (c, k) in enumerate(choices) if c == color or rank == self.rank
        )
        ranks = [rank for _, rank in members]
        leads = color is not None and ranks[0] == self.rank
        root_infos = self.all_gather_object(self._get_root_info() if leads else None)
        if color is None:
            return None
        return Communicator(
            len(ranks),
            root_infos[ranks[0]],
            ranks.index(self.rank),
            device=self.device,
            timeout=self.timeout,
        )

    def _all_reduce_number(self, number: Any, op: str) -> Any:
        from . import _objects

        return _objects.all_reduce_number(self, number, op)


def check_timeout(timeout: float | None) -> float | None:
    """Return it as a float, or refuse it."""
    if timeout is None:
        return None
    if isinstance(timeout, str) or not hasattr(timeout, "__float__"):
        raise TypeError(
            f"timeout must be a number of seconds or None, not {type(timeout).__name__}"
        )
    if not timeout > 0:
        raise ValueError(f"timeout is {timeout}, but must be positive, or None")
    return float(timeout)


_open_communicators: WeakSet[Communicator] = WeakSet()


def _leave_all() -> None:
    """Give forgotten work a moment to finish, since peers may need it, and then drop it."""
    deadline = time.monotonic() + _EXIT_GRACE_SECONDS
    for comm in list(_open_communicators):
        while comm._reap() and time.monotonic() < deadline:
            time.sleep(0.001)
        comm._abandon()
