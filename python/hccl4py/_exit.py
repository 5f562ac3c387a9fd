"""What happens to open communicators when the program ends."""

from __future__ import annotations

import atexit
import os
import sys
from weakref import WeakSet

from . import _backend, _core

_communicators: WeakSet[_core.Communicator] = WeakSet()
_precedes_runtime = False


def track(comm: _core.Communicator) -> None:
    """Leave the communicator at exit, after any exit handlers that the program registers later."""
    global _precedes_runtime
    _communicators.add(comm)
    # Whoever started CANN's runtime may finalise it at exit. Handlers run in reverse order, so
    # registering _leave_all again makes it run before the runtime is finalised.
    if not _precedes_runtime and not _backend.load().is_engine:
        _precedes_runtime = True
        atexit.register(_leave_all)


def _leave_all() -> None:
    # At the interactive prompt, an uncaught exception does not end the program.
    is_clean = hasattr(sys, "ps1") or not hasattr(sys, "last_value")
    try:
        _core.leave(list(_communicators), is_clean=is_clean, is_exit=True)
    finally:
        _core.stop_threads()


def _report() -> None:
    if destination := os.environ.get("HCCL4PY_REPORT_SOCKET"):
        from ._launch import first_cause

        first_cause.send_report(destination)


atexit.register(_report)
atexit.register(_leave_all)
