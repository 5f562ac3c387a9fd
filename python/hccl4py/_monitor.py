"""Starting the monitor of a communicator on a real HCCL; see src/binding/abi/monitor.h.

The twins meet as their communicators do: through a rank table, or through an *invitation*. That is
HCCL's root info, followed on a chip by the engine's, which is zeros if there are to be no twins.
So HCCL is given no call but the program's own.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from . import _backend, _core
from ._errors import HcclError

if TYPE_CHECKING:
    from ._communicator import Communicator

_ROOT_INFO_BYTES = len(bytes(_core.HcclRootInfo()))
_TWINS_BYTES = 256  # The rest of the engine's root info is zeros.
# Ranks that share an invitation have just met. Those of a table may still be starting.
_SECONDS_TO_MEET, _SECONDS_TO_MEET_BY_TABLE = 10, 30

# Later communicators do not spend time on another try.
_has_failed = False


def invitation_bytes() -> int:
    """Return an invitation's length."""
    return _ROOT_INFO_BYTES + (0 if _backend.load().is_engine else _TWINS_BYTES)


def invite(root_info: _core.HcclRootInfo) -> bytes:
    """Return the invitation for a new root info."""
    twins = b""
    if _backend.load().monitors and not _has_failed:
        try:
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
        comm._start_monitor(root_info, table, seconds_to_meet)
    except HcclError as error:
        error.explanation = error.explanation.replace(
            "the timeout argument", f"{seconds_to_meet:g} s"
        )
        _give_up(error, tells=comm.rank == 0)


def _give_up(error: HcclError, tells: bool) -> None:
    global _has_failed
    _has_failed = True
    if tells:
        print(
            "hccl4py: the job goes on without the monitor, so a hang will not name its cause: "
            f"{error.explanation}",
            file=sys.stderr,
        )
