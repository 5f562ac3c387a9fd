"""One process group's communicator and state, whichever of torch's classes stands for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch._C import _distributed_c10d as c10d
from torch.distributed import DistBackendError, PrefixStore

from _hccl4py_startup import is_on

from .. import _core, _devices
from .._bootstrap import variables
from .._bootstrap.deadline import Deadline
from .._bootstrap.rendezvous import Rendezvous
from .._bootstrap.torch_stores import host_of, is_private, with_all_calls
from .._communicator import Communicator
from .._enums import HcclResult
from .._errors import HcclError
from .._words import name_ranks


class Membership:
    """`ranks` are the members' ranks in the job. Raises DistBackendError."""

    def __init__(
        self,
        store: Any,
        rank: int,
        ranks: Sequence[int],
        name: str,
        timeout: timedelta,
        backend_name: str = "hccl4py",
        is_world: bool = False,
    ) -> None:
        self.store = store
        self.rank = rank
        self.ranks = list(ranks)
        self.size = len(ranks)
        self.name = name
        self.backend_name = backend_name
        self.describe: Callable[[], str] = str
        """Returns torch's description of the group, which is set after the group is made."""
        self.calls = 0
        self.sparse_sums: set[Any] = set()
        """The Translations of the sparse all-reduces that are under way."""
        self.batch: Any = None
        """The Transfers between start_coalescing and end_coalescing."""
        try:
            self.comm = self._open(timeout.total_seconds() or None, is_world)
        except HcclError as error:
            raise self.error("init", str(error)) from error
        self.chip = _devices.chip_of(_core.soc_name())
        """As in HCCL4PY_CHIP: "" on the plain engine, None for an unknown chip."""

    def _open(self, timeout: float | None, is_world: bool) -> Communicator:
        # Programs also set LOCAL_RANK to -1, to mean no local rank.
        if (local_rank := variables.text("LOCAL_RANK")).isdecimal():
            device = _devices.thread_device(int(local_rank), "LOCAL_RANK")
        else:
            device = _devices.thread_device(self.ranks[self.rank], "with no LOCAL_RANK, the rank")
        # Disjoint groups may share a name, and so a store.
        store = with_all_calls(PrefixStore(f"hccl4py/{self.ranks[0]}", self.store))
        interface = variables.text("GLOO_SOCKET_IFNAME") if is_on("HCCL4PY_AS_GLOO") else ""
        host = host_of(self.store)
        is_torchruns = bool(host) and variables.text("TORCHELASTIC_USE_AGENT_STORE") == "True"
        rendezvous = Rendezvous(
            store,
            host,
            self.rank,
            self.ranks,
            Deadline(timeout),
            interface,
            is_private(self.store) or is_torchruns,
        )
        invitation, _ = rendezvous.follow() if self.rank else rendezvous.lead()
        comm = Communicator._of_job(
            self.ranks, self.rank, device, timeout, self._config(is_world), invitation=invitation
        )
        comm._serve_torch()
        if self.rank == 0:
            rendezvous.forget()
        return comm

    def _config(self, is_world: bool) -> _core.HcclCommConfig:
        config = _core.config_init()
        if _core.needs_device_memory():
            return config  # Unnamed, since a chip refuses a name that is in use on the device.
        config.hcclCommName = f"process group {self.name}".encode()[:64].decode(errors="ignore")
        # A job has one world, but may have dozens of other groups.
        if not (is_world or variables.text("HCCL_BUFFSIZE")):
            config.hcclBufferSize = max(2, self.size // 4)
        # The group's own time-out bounds every wait, and the program may lengthen it later.
        if not variables.text("HCCL_EXEC_TIMEOUT"):
            config.hcclExecTimeOut = 0
        return config

    def like(
        self, store: Any, rank: int, ranks: Sequence[int], name: str, timeout: timedelta
    ) -> Membership:
        """Return a new group, whose back end has the same name."""
        return Membership(store, rank, ranks, name, timeout, self.backend_name)

    def split(
        self, store: Any, members: list[int], name: str, timeout: timedelta
    ) -> Membership | None:
        """Return a group of some of the members; None on a rank that is not among `members`."""
        if len(set(members) & set(range(self.size))) != len(members):
            raise ValueError(f"{members} are not distinct ranks of a group of {self.size}")
        if self.rank not in members:
            return None
        ranks = [self.ranks[member] for member in members]
        return self.like(store, members.index(self.rank), ranks, name, timeout)

    def options(self) -> Any:
        """Return a description of the group, as Backend.options has it."""
        options = c10d.Backend.Options(self.backend_name, timedelta(seconds=self.comm.timeout or 0))
        options.global_ranks_in_group, options.group_name = self.ranks, self.name
        return options

    def error(self, call: str, cause: str) -> Exception:
        """Return the error for a call that failed."""
        description = self.describe()
        description = f" ({description})" if description not in ("", "undefined") else ""
        error: Exception = DistBackendError(
            f"hccl4py: {call} failed in process group {self.name!r}{description}, "
            f"of the job's {name_ranks(self.ranks)}: {cause}"
        )
        return error

    def explain(self, error: HcclError, call: str) -> Exception:
        """Return the DistBackendError for an HcclError."""
        if error.result == HcclResult.HCCL_E_PTR and self.comm._is_closed:
            return self.error(
                call, "the group has been destroyed; destroy it only after its last use"
            )
        error._can_shrink = False  # A process group cannot shrink, so do not suggest it.
        return self.error(call, str(error))

    def leave(self) -> None:
        """Free the communicator. A call that no peer answers is dropped after a short wait."""
        while self.sparse_sums:  # A sparse sum may have yet to queue its transfers.
            with contextlib.suppress(DistBackendError):
                self.sparse_sums.pop().wait(2)
        _core.leave([self.comm], is_clean=False)
