"""One process group's communicator and state, whichever of torch's classes stands for it."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.distributed import DistBackendError, PrefixStore, TCPStore

from .. import _core, _devices
from .._bootstrap import addresses, variables
from .._bootstrap.deadline import Deadline
from .._bootstrap.rendezvous import Rendezvous, secret_for_torchs_store
from .._communicator import Communicator
from .._errors import HcclError
from .._words import name_ranks


class Membership:
    """Made from what torch gives a back end's creator. Raises DistBackendError."""

    def __init__(self, options: Any) -> None:
        self.name = str(options.group_id)
        self.description = ""
        self.rank: int = options.group_rank
        self.size: int = options.group_size
        self.ranks: list[int] = list(options.global_ranks_in_group or range(self.size))
        self.kept: deque[object] = deque(maxlen=1024)
        """Works that C++ may still need."""
        self.batch: Any = None
        """The Transfers between start_coalescing and end_coalescing."""
        try:
            self.comm = self._open(options)
        except HcclError as error:
            raise self.explain(error, "init") from error
        self.chip = _devices.chip_of(_core.soc_name())
        """As in HCCL4PY_CHIP: "" on the plain engine, None for an unknown chip."""

    def _open(self, options: Any) -> Communicator:
        timeout = options.timeout.total_seconds() or None
        if (local_rank := variables.number("LOCAL_RANK")) is not None:
            device = _devices.thread_device(local_rank, "LOCAL_RANK")
        else:
            device = _devices.thread_device(self.ranks[self.rank], "with no LOCAL_RANK, the rank")
        config = _core.config_init()
        if not _core.needs_device_memory():  # A chip refuses a name that a device has already.
            config.hcclCommName = f"process group {self.name}"[:64]
        # A job has one world, but may have dozens of other groups.
        is_world = not options.global_ranks_in_group
        if not (is_world or _core.needs_device_memory() or variables.text("HCCL_BUFFSIZE")):
            config.hcclBufferSize = max(2, self.size // 4)
        # Disjoint groups may share a name, and so a store.
        store = PrefixStore(f"hccl4py/{self.ranks[0]}", options.store)
        host = _host_of(store)
        secret = secret_for_torchs_store(_may_span_machines(host))
        rendezvous = Rendezvous(store, host, self.rank, self.ranks, Deadline(timeout), secret)
        root_info, _ = rendezvous.follow() if self.rank else rendezvous.lead()
        comm = Communicator._of_job(
            self.ranks, self.rank, device, timeout, config, root_info=root_info
        )
        comm._holds_tensors = False
        if self.rank == 0:
            rendezvous.forget()
        return comm

    def error(self, call: str, cause: str) -> Exception:
        """Return the error for a call that failed."""
        description = f" ({self.description})" if self.description not in ("", "undefined") else ""
        error: Exception = DistBackendError(
            f"hccl4py: {call} failed in process group {self.name!r}{description}, "
            f"of the job's {name_ranks(self.ranks)}: {cause}"
        )
        return error

    def explain(self, error: HcclError, call: str) -> Exception:
        """Return torch's error for one of ours."""
        return self.error(call, str(error))

    @contextlib.contextmanager
    def timeout_of(self, seconds: float) -> Iterator[None]:
        """Use another time-out within the block."""
        usual = self.comm.timeout
        self.comm._set_timeout(seconds)
        try:
            yield
        finally:
            self.comm._set_timeout(usual)

    def leave(self) -> None:
        """Free the communicator. A call that nobody answers does not keep it."""
        _core.leave([self.comm], is_clean=False)
        self.kept.clear()


def _host_of(store: Any) -> str:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return str(store.host) if isinstance(store, TCPStore) else ""


def _may_span_machines(host: str) -> bool:
    if host and (here := variables.number("LOCAL_WORLD_SIZE")):
        return here != variables.number("WORLD_SIZE")
    return bool(host) and not addresses.is_loopback(host)
