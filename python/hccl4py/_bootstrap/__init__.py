"""init() and connect(): their signatures, apart from their machinery, which is slow to import."""

from __future__ import annotations

from .. import _backend, _core, _devices
from .._communicator import Communicator, Device, check_timeout


def init(
    *, timeout: float | None = None, config: _core.HcclCommConfig | None = None
) -> Communicator:
    """Return a Communicator of all the ranks that the launcher started; with none, of this one.

    It knows `hccl4py run`, torchrun, rank tables, mpirun, srun and several more. It uses this
    thread's device, or else sets one by the local rank. It may be called again, by all ranks.
    `timeout` is the longest wait with no progress, in seconds.

    Raises HcclError: PARA for a wrong variable or secret, TIMEOUT if a rank does not come.
    """
    _backend.check_unchanged()
    with _backend.loading:
        from . import world

    return world.join(check_timeout(timeout), config)


def connect(
    where: object,
    rank: int,
    size: int,
    *,
    name: str | None = None,
    device: Device = None,
    timeout: float | None = None,
    config: _core.HcclCommConfig | None = None,
) -> Communicator:
    """Return a Communicator of `size` processes that no common launcher has started.

    `where` is "host:port", where rank 0 listens, or a torch store. All give the same `name`.
    `device` defaults to this thread's, or else to this rank's place among the members on its
    machine. It may be called again, by all ranks, so that a new process takes a dead one's rank.

    Raises TypeError or ValueError for a bad argument, and HcclError: PARA for a wrong secret, or
    TIMEOUT if a rank does not come.
    """
    _backend.check_unchanged()
    with _backend.loading:
        from .side import Member

    return Member(rank, size, name, _devices.index_of(device), check_timeout(timeout), config).join(
        where
    )
