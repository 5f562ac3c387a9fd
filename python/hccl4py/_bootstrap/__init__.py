"""init(): its signature, apart from its machinery, which is slow to import."""

from __future__ import annotations

from .. import _backend, _core
from .._communicator import Communicator, check_timeout


def init(
    *, timeout: float | None = None, config: _core.HcclCommConfig | None = None
) -> Communicator:
    """Return a Communicator of all the ranks that the launcher started; with none, of this one.

    It knows `hccl4py run`, torchrun, rank tables, mpirun, srun and several more. It uses this
    thread's device, or else sets one by the local rank. It may be called again, by all ranks.
    `timeout` is the longest wait with no progress, in seconds.

    Raises HcclError: PARA for a wrong variable or secret, TIMEOUT if a rank does not come.
    """
    with _backend.loading:
        from . import world

    return world.join(check_timeout(timeout), config)
