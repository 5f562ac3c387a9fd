"""What happens to open communicators when the program ends."""

from __future__ import annotations

import atexit
import os
import time
from _weakrefset import WeakSet

from . import _backend, _core

# How long forgotten work may go without progress. Peers may need it.
GRACE_SECONDS = 2.0

_communicators: WeakSet[_core.Communicator] = WeakSet()
_precedes_runtime = False


def track(comm: _core.Communicator) -> None:
    """Have the communicator left at exit, after the handlers that the program registers later."""
    global _precedes_runtime
    _communicators.add(comm)
    # Whoever started CANN's runtime may finalise it in a handler, which must come after ours.
    if not _precedes_runtime and not _backend.load().is_engine:
        _precedes_runtime = True
        atexit.register(_leave_all)


def _leave_all() -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    try:
        for comm in list(_communicators):
            comm._leave(max(deadline - time.monotonic(), GRACE_SECONDS / 20))
    finally:
        _core.stop_completion_thread()


def _report() -> None:
    if destination := os.environ.get("HCCL4PY_REPORT_SOCKET"):
        from ._launch import first_cause

        first_cause.send_report(destination)


atexit.register(_report)
atexit.register(_leave_all)
