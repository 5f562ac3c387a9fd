"""Communicator: the parts that are not on the data path, which is in C++."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, SupportsIndex

from . import _core, _exit, _methods, _objects
from ._arrays import DeviceArray
from ._devices import device_for
from ._errors import HcclError
from ._words import name_ranks

if TYPE_CHECKING:
    from ctypes import c_void_p

    from typing_extensions import Self


class Communicator(_core.Communicator):
    """Collectives on arrays, among `size` ranks. Most programs get one from `init()`.

    Every rank passes the same `root_info`, from `get_root_info()` on one of them. `device` defaults
    to this thread's, or else to the rank. `timeout` is the most seconds to wait with no progress.

    It may be used from any thread. Collectives run in the order in which they are made, and so do
    the sends to one peer, the receives from one peer, and calls that use the same memory. In a
    `with` block it is closed at the end, or aborted by an exception. Raises HcclError.
    """

    __module__ = "hccl4py"
    _job_rank = -1  # This process's, once init() has found it.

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
        timeout = check_timeout(timeout)
        super().__init__(
            size, root_info, None, rank, device, timeout, config, self._job_rank, None, ()
        )
        self._adopt(None, config)

    @classmethod
    def _of_job(
        cls,
        ranks: Sequence[int],
        rank: int,
        device: int,
        timeout: float | None,
        config: _core.HcclCommConfig | None,
        *,
        root_info: _core.HcclRootInfo | bytes | None = None,
        table: str | None = None,
        parent: _core.HcclComm | None = None,
        parent_ranks: Sequence[int] = (),
    ) -> Self:
        """Return one whose members have these `ranks` in the job, from a root info or a table.

        With a `parent`, the init fails as soon as one of `parent_ranks` has left that.
        """
        self, timeout = cls.__new__(cls), check_timeout(timeout)
        job_rank = ranks[rank] if rank < len(ranks) else -1
        place = len(ranks), root_info, table, rank, device
        try:
            _core.Communicator.__init__(
                self, *place, timeout, config, job_rank, parent, parent_ranks
            )
        except HcclError as error:
            # An init knows the ranks only by their new numbers.
            if error.peers and list(ranks) != list(range(len(ranks))):
                error.explanation = (
                    f"{error.explanation.rstrip('.')}. The new communicator numbers the job's "
                    f"{name_ranks(ranks)} from 0"
                )
            raise
        return self._adopt(ranks, config)

    def _adopt(self, ranks: Sequence[int] | None, config: _core.HcclCommConfig | None) -> Self:
        self._ranks = tuple(ranks or self._job_ranks or range(self.size))
        self._job_ranks = list(self._ranks)
        # A copy, since the caller may go on to change it.
        self._config_fields = {} if config is None else config.__getstate__()[0]
        _exit.track(self)
        return self

    @classmethod
    def from_handle(
        cls, handle: _core.HcclComm | int | c_void_p, *, timeout: float | None = None
    ) -> Self:
        """Return a Communicator on an HcclComm that someone else made, such as torch_npu.

        Closing it leaves the handle alive, and the handle must outlive it. On a chip, this thread's
        device must be the handle's. Raises HcclError.
        """
        self = cls.__new__(cls)
        _core.Communicator.__init__(self, handle, check_timeout(timeout), False)
        return self._adopt(None, None)

    @property
    def ranks(self) -> tuple[int, ...]:
        """Each member's rank in the job, in this communicator's order."""
        return self._ranks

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
        elif isinstance(error, SystemExit) and not error.code:
            _core.leave([self], is_clean=True)
        else:
            self.abort()

    def __repr__(self) -> str:
        state = ", closed" if self._is_closed else ""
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
        return _objects.broadcast(self, obj, root)

    def all_gather_object(self, obj: Any) -> list[Any]:
        """Return a list of every rank's `obj`, of any size, in rank order. They travel as pickles.

        If one does not pickle, every rank raises. Raises HcclError if the operation fails.
        """
        return _objects.all_gather(self, obj)

    def gather_object(self, obj: Any, *, root: int = 0) -> list[Any] | None:
        """Return on `root` a list of every rank's `obj`, in rank order; None on the other ranks.

        If one does not pickle, every rank raises. Raises HcclError if the operation fails.
        """
        return _objects.gather(self, obj, root)

    def scatter_object(self, objs: Sequence[Any] | None, *, root: int = 0) -> Any:
        """Return this rank's entry of the root's `objs`, which may be None on the other ranks.

        If one does not pickle, every rank raises. Raises HcclError if the operation fails.
        """
        return _objects.scatter(self, objs, root)

    def send_object(self, obj: Any, peer: int) -> None:
        """Send `obj`, as a pickle, to a peer that calls recv_object. Raises HcclError."""
        _objects.send(self, obj, peer)

    def recv_object(self, peer: int) -> Any:
        """Return what `peer` gives to send_object. Raises HcclError."""
        return _objects.recv(self, peer)

    def split(self, color: object, key: int = 0, *, name: str | None = None) -> Communicator | None:
        """Return a new communicator for the ranks that give an equal `color`; None for None.

        Every rank must call it. The new ranks are ordered by `key`, then by their old rank. The
        device, the time-out and the config carry over, except for the name. Raises HcclError.
        """
        config = _core.config_init(**{**self._config_fields, "hcclCommName": name or ""})
        choices = _objects.all_gather(self, (color, operator.index(key)), _methods.SPLIT)
        members = sorted(
            (k, rank) for rank, (c, k) in enumerate(choices) if c == color or rank == self.rank
        )
        ranks = [rank for _, rank in members]
        leads = color is not None and ranks[0] == self.rank
        root_info = self._get_root_info() if leads else None
        try:
            root_infos = _objects.all_gather(self, root_info, _methods.SPLIT)
        except HcclError:
            if root_info is not None:
                _discard(root_info, self.device)
            raise
        if color is None:
            return None
        return Communicator._of_job(
            [self.ranks[rank] for rank in ranks],
            ranks.index(self.rank),
            self.device,
            self.timeout,
            config,
            root_info=root_infos[ranks[0]],
            parent=self.handle,
            parent_ranks=ranks,
        )

    def shrink(self) -> Communicator:
        """Return a new communicator of the ranks that are left, in their order, and close this one.

        Each survivor calls it, usually after an HcclError. Ranks that have died are left out, and
        so are those that a time-out has named, unless they come at once. Any other rank gets
        this communicator's `timeout`, or else HCCL_CONNECT_TIMEOUT, to come. The name, device,
        time-out and config carry over, and `ranks` says who is left. If it raises, on Ctrl-C too,
        this rank has left the job.

        Raises HcclError: UNAVAIL in a rank that has been left out, NETWORK on the smaller side of a
        cut network, and NOT_SUPPORT on a chip or in rehearsal.
        """
        shrunk = Communicator.__new__(Communicator)
        _core.Communicator.__init__(shrunk, self._shrink(), self.timeout, True)
        shrunk._adopt(None, None)._config_fields = self._config_fields
        return shrunk


def _discard(root_info: _core.HcclRootInfo, device: int) -> None:
    """Use it up. Otherwise the engine keeps its thread and socket until HCCL_CONNECT_TIMEOUT."""
    if not _core.needs_device_memory():
        with contextlib.suppress(HcclError):
            Communicator(1, root_info, 0, device=device).close()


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
