"""Communicator: the parts that are not on the data path, which is in C++."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Protocol, SupportsIndex, overload

from . import _backend, _core, _exit, _monitor, _objects, _parts
from ._arrays import DeviceArray
from ._devices import device_for, index_of
from ._errors import HcclError

if TYPE_CHECKING:
    from ctypes import c_void_p

    from typing_extensions import Buffer, Self


class _TorchDevice(Protocol):
    @property
    def type(self) -> str: ...


Device = SupportsIndex | str | _TorchDevice | None
Pairs = list[tuple[str, Any]]


class Communicator(_core.Communicator):
    """Collectives on arrays, among `size` ranks. Most programs get one from `init()`.

    Every rank passes the same `root_info`, from `get_root_info()` on one of them. `device` defaults
    to this thread's, or else to the rank. `timeout` is the most seconds to wait with no progress.

    Any thread may use a Communicator. Collectives run in the order in which they are made, and so
    do the sends to one peer, the receives from one peer, and calls that use the same memory. A
    `with` block closes the communicator at its end, or aborts it on an exception. Raises HcclError.
    """

    __module__ = "hccl4py"
    # The identity of this process's job, and the process's rank in that job. init() sets both.
    _job, _job_rank = 0, -1

    def __init__(
        self,
        size: int,
        root_info: _core.HcclRootInfo | Buffer,
        rank: int,
        *,
        device: Device = None,
        timeout: float | None = None,
        config: _core.HcclCommConfig | None = None,
    ) -> None:
        if (index := index_of(device)) is None and (index := _core.current_device()) is None:
            index = device_for(rank, "rank", "pass device=")
        place, timeout = (size, root_info, None, rank, index), check_timeout(timeout)
        super().__init__(*place, timeout, config, self._job_rank, None, (), self._job, ())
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
        invitation: bytes = b"",
        table: str | None = None,
        parent: _core.HcclComm | None = None,
        parent_ranks: Sequence[int] = (),
    ) -> Self:
        """Return a communicator of these `ranks` of the job, from an invitation or a rank table.

        With a `parent`, the init fails as soon as any of `parent_ranks` has left the parent.
        """
        self, timeout = cls.__new__(cls), check_timeout(timeout)
        job_rank = ranks[rank] if rank < len(ranks) else -1
        place = len(ranks), _monitor.root_info_in(invitation), table, rank, device
        try:
            _core.Communicator.__init__(
                self, *place, timeout, config, job_rank, parent, parent_ranks, 0, ranks
            )
        except HcclError as error:
            if list(ranks) != list(range(len(ranks))):
                error.rank, error._job_ranks = rank, tuple(ranks)
            raise
        _monitor.start(self._adopt(ranks, config), invitation, table)
        return self

    def _adopt(self, ranks: Sequence[int] | None, config: _core.HcclCommConfig | None) -> Self:
        self._ranks = tuple(ranks or self._job_ranks or range(self.size))
        self._job_ranks = list(self._ranks)
        # A copy, since the caller may go on to change the config.
        self._config_fields = {} if config is None else config.__getstate__()[0]
        self._turns = _objects.Turns()
        _exit.track(self)
        return self

    @classmethod
    def from_handle(
        cls, handle: _core.HcclComm | int | c_void_p, *, timeout: float | None = None
    ) -> Self:
        """Return a Communicator on an HcclComm that someone else made, such as torch_npu.

        Closing the Communicator does not destroy the handle, which must outlive the Communicator.
        On a chip, this thread's device must be the handle's. Raises HcclError.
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

        `dtype` is NumPy's, torch's, or a name. Raises TypeError for a type that HCCL cannot move,
        and AclError if memory runs out.
        """
        return DeviceArray(self, shape, dtype)

    def broadcast_object(self, obj: Any, *, root: int = 0) -> Any:
        """Return the root's `obj`, of any size, on every rank. It travels as a pickle.

        If `obj` does not pickle, every rank raises. Raises HcclError if the operation fails.
        """
        return _objects.broadcast(self, obj, root)

    def all_gather_object(self, obj: Any) -> list[Any]:
        """Return a list of every rank's `obj`, of any size, in rank order. They travel as pickles.

        If any object does not pickle, every rank raises. Raises HcclError if the operation fails.
        """
        return _objects.all_gather(self, obj)

    def gather_object(self, obj: Any, *, root: int = 0) -> list[Any] | None:
        """Return on `root` a list of every rank's `obj`, in rank order; None on the other ranks.

        If any object does not pickle, every rank raises. Raises HcclError if the operation fails.
        """
        return _objects.gather(self, obj, root)

    def scatter_object(self, objs: Sequence[Any] | None, *, root: int = 0) -> Any:
        """Return this rank's entry of the root's `objs`, which may be None on the other ranks.

        If any object does not pickle, every rank raises. Raises HcclError if the operation fails.
        """
        return _objects.scatter(self, objs, root)

    def send_object(self, obj: Any, peer: int) -> None:
        """Send `obj`, as a pickle, to a peer that calls recv_object. Raises HcclError."""
        _objects.send(self, self._turns, obj, peer)

    @overload
    def recv_object(self, peer: int, *, async_op: Literal[True]) -> _core.Work[Any]: ...
    @overload
    def recv_object(self, peer: int, *, async_op: bool = False) -> Any: ...
    def recv_object(self, peer: int, *, async_op: bool = False) -> Any:
        """Return what `peer` gives to send_object, or with async_op=True a Work for that object.

        Raises HcclError.
        """
        return (_objects.start_recv if async_op else _objects.recv)(self, self._turns, peer)

    def broadcast_named(
        self,
        items: Mapping[str, Any] | Iterable[tuple[str, Any]] | None,
        *,
        root: int = 0,
        on_bucket: Callable[[Pairs], object] | None = None,
        bucket_bytes: int | None = None,
    ) -> dict[str, Any] | None:
        """Give the other ranks the root's named arrays, whose names and shapes they need not know.

        The root passes a mapping, or pairs (name, array) that are read once, and gets None. The
        others pass None, and get a dict of new arrays of the same kinds, on their own device.
        With `on_bucket` they get None, and `on_bucket` is called with each bucket's pairs while the
        next bucket arrives. A bucket has up to the root's `bucket_bytes`, or else one larger array.

        If any rank fails, for a bad item, for memory or in `on_bucket`, every rank raises, and the
        communicator stays usable. Raises HcclError if the operation fails.
        """
        with _backend.loading:
            from ._named import exchange

        return exchange.broadcast(self, items, self._to_root(root), on_bucket, bucket_bytes)

    def subgroup(self, ranks: Iterable[SupportsIndex], *, name: str | None = None) -> Communicator:
        """Return a new communicator of these ranks, in this order. Only the members call it.

        The first member exchanges a few transfers with each other member. The device, the time-out
        and the config carry over, except for the name. Raises ValueError, and HcclError.
        """
        members = [*map(operator.index, ranks)]
        if len(set(members) & set(range(self.size))) != len(members) or self.rank not in members:
            raise ValueError(
                f"ranks is {members}, but must have distinct ranks from 0 to {self.size - 1}, "
                f"with this rank, {self.rank}, among them"
            )
        return _parts.subgroup(self, members, self._config_named(name))

    @overload
    def split(self, color: None, key: int = 0, *, name: str | None = None) -> None: ...
    @overload
    def split(
        self, color: SupportsIndex | str | tuple[Any, ...], key: int = 0, *, name: str | None = None
    ) -> Communicator: ...
    @overload
    def split(
        self, color: object, key: int = 0, *, name: str | None = None
    ) -> Communicator | None: ...
    def split(self, color: object, key: int = 0, *, name: str | None = None) -> Communicator | None:
        """Return a new communicator for the ranks that give an equal `color`; None for None.

        Every rank must call it. The new ranks are ordered by `key`, then by their old rank. The
        device, the time-out and the config carry over, except for the name. Raises HcclError.
        """
        return _parts.split(self, color, operator.index(key), self._config_named(name))

    def _config_named(self, name: str | None) -> _core.HcclCommConfig:
        return _core.config_init(**{**self._config_fields, "hcclCommName": name or ""})

    def _invite(self) -> bytes:
        return _monitor.invite(self._get_root_info())

    def _part(
        self, ranks: list[int], config: _core.HcclCommConfig, invitation: bytes
    ) -> Communicator:
        return Communicator._of_job(
            [self.ranks[rank] for rank in ranks],
            ranks.index(self.rank),
            self.device,
            self.timeout,
            config,
            invitation=invitation,
            parent=self.handle,
            parent_ranks=ranks,
        )

    def _child(self, handle: _core.HcclComm, config_fields: dict[str, int | str]) -> Communicator:
        """Return a Communicator that owns `handle`, which the engine made by split or shrink."""
        child = Communicator.__new__(Communicator)
        _core.Communicator.__init__(child, handle, self.timeout, True)
        child._adopt(None, None)._config_fields = config_fields
        return child

    def shrink(self) -> Communicator:
        """Return a new communicator of the ranks that are left, in their order, and close this one.

        Each survivor calls shrink(), usually after an HcclError. Dead ranks are left out, and so is
        the rank that caused a time-out, unless that rank soon calls shrink() too. Any other rank is
        awaited for this communicator's `timeout`, or else HCCL_CONNECT_TIMEOUT. The name, device,
        time-out and config carry over, and `ranks` lists the survivors. If shrink() raises, on
        Ctrl-C too, this rank has left the job.

        Raises HcclError: UNAVAIL in a rank that has been left out, NETWORK on the smaller side of a
        cut network, and NOT_SUPPORT on a chip or in rehearsal.
        """
        return self._child(self._shrink(), self._config_fields)


def check_timeout(timeout: float | None) -> float | None:
    """Return the time-out as a float, or None. Raises TypeError or ValueError."""
    if timeout is None:
        return None
    if isinstance(timeout, str) or not hasattr(timeout, "__float__"):
        raise TypeError(
            f"timeout must be a number of seconds or None, not {type(timeout).__name__}"
        )
    if not timeout > 0:
        raise ValueError(f"timeout is {timeout}, but must be positive, or None")
    return float(timeout)
