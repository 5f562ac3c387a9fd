"""init() and connect(). Their implementations are slow to import, so are imported on first use."""

from __future__ import annotations

from .. import _backend, _core, _devices
from .._communicator import Communicator, Device, check_timeout


def init(
    *, timeout: float | None = None, config: _core.HcclCommConfig | None = None
) -> Communicator:
    """Return a Communicator of all the launcher's ranks; with no launcher, of this process alone.

    The launcher may be `hccl4py run`, torchrun, a rank table, mpirun, srun or one of several more.
    init() uses this thread's device, or else sets a device by the local rank. All ranks together
    may call init() again.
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

    `where` is "host:port", where rank 0 listens, or a torch store. All ranks give the same `name`.
    `device` defaults to this thread's, or else to this rank's place among the members on its
    machine. All ranks together may connect again, so that a new process can replace a dead rank.

    Raises TypeError or ValueError for a bad argument, and HcclError: PARA for a wrong secret, or
    TIMEOUT if a rank does not come.
    """
    _backend.check_unchanged()
    with _backend.loading:
        from .side import Member

    return Member(rank, size, name, _devices.index_of(device), check_timeout(timeout), config).join(
        where
    )
