"""Work for the standard library: concurrent.futures and asyncio."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from . import _core

# Longer than it takes to wake a sleeping event loop. A rank that slept is late for its next call by
# that time, so with less polling the ranks would go on putting each other to sleep.
_POLLING_SECONDS = 500e-6


class WorkFuture(Future[Any]):
    """What Work.future() returns. The communicator's queue runs its callbacks."""

    def __init__(self, work: _core.Work[Any]) -> None:
        super().__init__()
        self._work = work
        self._has_result = work._succeeds_soon()
        if self._has_result:
            self.set_result(work._peek())
        else:
            self.set_running_or_notify_cancel()
            work._watch(self._resolve)

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        """Have `fn(self)` called once the future is done, after the callbacks of earlier calls."""
        self._work._add_callback(functools.partial(self._call, fn))

    def result(self, timeout: float | None = None) -> Any:
        """Return what Work.wait would, or raise its error."""
        if self._has_result:
            return self._work._peek()
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Return the call's error, which closing the communicator then need not raise."""
        if not self.done():
            start = time.monotonic()
            if self._work._drive(timeout):
                self._succeed(self._work._peek())
            timeout = timeout and start + timeout - time.monotonic()
        if (error := super().exception(timeout)) is not None:
            self._work._acknowledge_failure()
        return error

    def _succeed(self, result: Any) -> None:
        with contextlib.suppress(InvalidStateError):  # A waiter and the completion thread both try.
            self.set_result(result)

    def _resolve(self) -> None:
        try:
            result = self._work._peek()
        except Exception as error:
            self.set_exception(error)
        else:
            self._succeed(result)

    def _call(self, fn: Callable[[Future[Any]], object]) -> None:
        super().exception()  # The call has finished, but another thread resolves the future.
        try:
            fn(self)
        except Exception:
            logging.getLogger("concurrent.futures").exception("a future's callback failed")


async def completion(work: _core.Work[Any]) -> Any:
    """Await the work without blocking the event loop. A cancelled wait leaves the work queued."""
    if not work._succeeds_soon() and not await _ends_while_polled(work):
        await _notice_of_end(work)
    return work.wait()


async def _ends_while_polled(work: _core.Work[Any]) -> bool:
    import asyncio

    deadline = time.monotonic() + _POLLING_SECONDS
    while time.monotonic() < deadline:
        os.sched_yield()  # The awaited rank may need this core.
        await asyncio.sleep(0)
        if work._is_over():
            return True
    return False


async def _notice_of_end(work: _core.Work[Any]) -> None:
    import asyncio

    loop = asyncio.get_running_loop()
    finished = asyncio.Event()

    def notify() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(finished.set)

    watch = work._watch(notify)
    try:
        await finished.wait()
    finally:
        work._unwatch(watch)
