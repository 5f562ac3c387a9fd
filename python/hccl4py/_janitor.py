"""A thread for each communicator with unfinished work.

It delivers results and lets go of arrays even if nobody waits, and does the waiting for `await`.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from . import _core

_POLL_SECONDS = 0.02
_LINGER_SECONDS = 0.2


class _Janitor(threading.Thread):
    def __init__(self, comm: _core.Communicator) -> None:
        super().__init__(name="hccl4py-janitor", daemon=True)
        self._comm = comm
        self._wake = threading.Event()
        self._awaited: dict[_core.Work[Any], list[Callable[[], None]]] = {}

    def watch(self, work: _core.Work[Any], notify: Callable[[], None]) -> None:
        self._awaited.setdefault(work, []).append(notify)
        self._wake.set()

    def run(self) -> None:
        busy_at = time.monotonic()
        while True:
            self._wake.clear()
            if self._comm._reap():
                busy_at = time.monotonic()
            with _lock:
                for work in [work for work in self._awaited if work._is_finished]:
                    for notify in self._awaited.pop(work):
                        notify()
                is_idle = not self._awaited and time.monotonic() - busy_at > _LINGER_SECONDS
                if is_idle and self._comm._dismiss_janitor():
                    del _janitors[self._comm]
                    return
            if not self._comm._wait_for_oldest(self._awaited):
                self._wake.wait(_POLL_SECONDS)


_lock = threading.RLock()
_janitors: dict[_core.Communicator, _Janitor] = {}


def start(comm: _core.Communicator) -> _Janitor:
    """Return the communicator's janitor, starting one if it has none."""
    with _lock:
        if comm not in _janitors:
            janitor = _Janitor(comm)
            janitor.start()
            _janitors[comm] = janitor
        return _janitors[comm]


async def completion(comm: _core.Communicator, work: _core.Work[Any]) -> Any:
    """Wait for the work without blocking the event loop. Cancelling this leaves the work queued."""
    import asyncio

    if not work.is_completed():
        loop = asyncio.get_running_loop()
        finished = asyncio.Event()

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(finished.set)

        with _lock:
            start(comm).watch(work, notify)
        # If it ended before the watch began, the janitor may be waiting for later work.
        if not work._is_finished:
            await finished.wait()
    return work.wait()


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_parent)
