"""connect(): a communicator of processes that no common launcher has started."""

from __future__ import annotations

import operator
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import _core, _devices, _monitor
from .._communicator import Communicator
from .._enums import HcclResult
from .._errors import HcclError
from . import addresses
from .deadline import Deadline
from .introduction import Meeting, meet
from .machines import Outcome
from .rendezvous import Rendezvous, Store


@dataclass
class Member:
    """connect()'s arguments, except for `where`. Raises TypeError or ValueError."""

    rank: int
    size: int
    name: str | None
    device: int | None
    timeout: float | None
    config: _core.HcclCommConfig | None

    def __post_init__(self) -> None:
        self.rank, self.size = operator.index(self.rank), operator.index(self.size)
        if not 0 <= self.rank < self.size < 2**31:
            raise ValueError(f"rank is {self.rank} and size {self.size}, but 0 <= rank < size")
        if self.name is not None:
            fields = {} if self.config is None else self.config.__getstate__()[0]
            self.config = _core.config_init(**{**fields, "hcclCommName": self.name})

    def join(self, where: Any) -> Communicator:
        """Meet at an address, or in one of torch's stores."""
        dist = sys.modules.get("torch.distributed")
        if dist is not None and isinstance(where, dist.Store):
            return self._join_in_torch_store(where, dist)
        if not isinstance(where, str):
            raise TypeError(
                f'where must be "host:port" or a torch store, not {type(where).__name__}'
            )
        parts = re.fullmatch(r"(?:tcp://)?(\[.*\]|[^:]*):([0-9]{1,5})/?", where.strip())
        if not (parts and (host := addresses.usable_host(parts[1])) and 0 < int(parts[2]) < 65536):
            raise ValueError(
                f'where is {where!r}, but must be "host:port", with a port from 1 to 65535, and '
                "an IPv6 address in brackets"
            )
        who = f"connect/{self.name or ''}", self.rank, self.size, "in connect()"
        meeting = Meeting(
            host, int(parts[2]), *who, "name=", "the port in where=", keeps_to_loopback=True
        )
        return self._open(lambda: meet(meeting, Deadline(self.timeout)))

    def join_in(
        self, store: Store, host: str, is_trusted: bool, clear: Callable[[], object] | None = None
    ) -> Communicator:
        """Meet in a store that `host` serves. In the end, rank 0 leaves nothing there."""
        place = host, self.rank, range(self.size), Deadline(self.timeout)
        rendezvous = Rendezvous(store, *place, is_trusted=is_trusted)
        comm = self._open(rendezvous.follow if self.rank else rendezvous.lead)
        if self.rank == 0:
            (clear or rendezvous.forget)()
        return comm

    def _join_in_torch_store(self, store: Any, dist: Any) -> Communicator:
        from . import torch_stores

        try:
            own = dist.PrefixStore(f"hccl4py/connect/{self.name or ''}", store)
            host, is_private = torch_stores.host_of(store), torch_stores.is_private(store)
            return self.join_in(torch_stores.with_all_calls(own), host, is_private)
        except dist.DistError as error:
            raise HcclError(
                HcclResult.HCCL_E_TCP_CONNECT, "", f"the store failed: {error}", self.rank
            ) from error

    def _open(self, meet_others: Callable[[], Outcome]) -> Communicator:
        device = _core.current_device() if self.device is None else self.device
        try:
            if self.rank == 0:
                with _devices.using(device or 0):  # A root info needs a device.
                    invitation, local_rank = meet_others()
            else:
                invitation, local_rank = meet_others()
            if device is None:
                device = _devices.device_for(
                    local_rank, "this rank's place on its machine", "pass device="
                )
            options: dict[str, Any] = {"timeout": self.timeout, "config": self.config}
            root_info = _monitor.root_info_in(invitation)
            comm = Communicator(self.size, root_info, self.rank, device=device, **options)
            _monitor.start(comm, invitation)
            return comm
        except HcclError as error:
            error.rank, error.communicator = self.rank, self.name
            raise
