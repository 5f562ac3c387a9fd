"""Starting the monitor of a communicator on a real HCCL; see src/binding/abi/monitor.h.

The twins meet as their communicators do: through a rank table, or through an *invitation*. That is
HCCL's root info, followed on a chip by the engine's, which is zeros if there are to be no twins.
So HCCL is given no call but the program's own.
"""

from __future__ import annotations

import os
import resource
import sys
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from . import _backend, _core
from ._enums import HcclResult
from ._errors import HcclError

if TYPE_CHECKING:
    from ._communicator import Communicator

_ROOT_INFO_BYTES = len(bytes(_core.HcclRootInfo()))
_TWINS_BYTES = 256  # The rest of the engine's root info is zeros.
# Ranks that share an invitation have just met. Those of a table may still be starting.
_SECONDS_TO_MEET, _SECONDS_TO_MEET_BY_TABLE = 10, 30

# Later communicators do not spend time on another try.
_has_failed = False
# How many file descriptors each communicator's twin has taken.
_descriptors: WeakKeyDictionary[Communicator, int] = WeakKeyDictionary()


def invitation_bytes() -> int:
    """Return an invitation's length."""
    return _ROOT_INFO_BYTES + (0 if _backend.load().is_engine else _TWINS_BYTES)


def invite(root_info: _core.HcclRootInfo) -> bytes:
    """Return the invitation for a new root info."""
    twins = b""
    if _backend.load().monitors and not _has_failed:
        try:
            _check_descriptors()
            twins = bytes(_core.twin_root_info())
        except HcclError as error:
            _give_up(error, tells=True)
    return (bytes(root_info) + twins + bytes(_TWINS_BYTES))[: invitation_bytes()]


def root_info_in(invitation: bytes) -> bytes:
    """Return HCCL's part."""
    return invitation[:_ROOT_INFO_BYTES]


def start(comm: Communicator, invitation: bytes = b"", table: str | None = None) -> None:
    """Give the communicator its twin, if that can be done."""
    twins = invitation[_ROOT_INFO_BYTES:]
    if not _backend.load().monitors or not (any(twins) or (table and not _has_failed)):
        return
    # Another rank may have given up at once, and be waiting in a call under the same time-out.
    seconds = _SECONDS_TO_MEET_BY_TABLE if table else _SECONDS_TO_MEET
    seconds_to_meet = min(seconds, (comm.timeout or float("inf")) / 4)
    root_info = None if table else _core.HcclRootInfo(twins.ljust(_ROOT_INFO_BYTES, b"\0"))
    try:
        if table and _core.read_rank_table(table, "", 0)[1] > 1:
            _core.set_default_address("")
        before = _open_descriptors()
        comm._start_monitor(root_info, table, seconds_to_meet)
        # The inviter's listening socket has closed meanwhile, and would hide one.
        _descriptors[comm] = max(_open_descriptors() - before, 1)
    except HcclError as error:
        error.explanation = error.explanation.replace(
            "the timeout argument", f"{seconds_to_meet:g} s"
        )
        _give_up(error, tells=comm.rank == 0)


def _open_descriptors() -> int:
    try:
        return len(os.listdir("/proc/self/fd"))
    except OSError:  # The listing takes a descriptor too.
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _check_descriptors() -> None:
    """Leave most file descriptors to the program and to HCCL."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    taken = sum(count for comm, count in list(_descriptors.items()) if comm.handle)
    if taken > limit // 8:
        raise HcclError(
            HcclResult.HCCL_E_SYSCALL,
            explanation=f"the twins of the open communicators have {taken} of this process's "
            f"{limit} file descriptors (ulimit -n)",
        )


def _give_up(error: HcclError, tells: bool) -> None:
    global _has_failed
    _has_failed = True
    if tells:
        print(
            "hccl4py: the job goes on without the monitor, so a hang will not name its cause: "
            f"{error.explanation}",
            file=sys.stderr,
        )
