"""Work for the standard library: concurrent.futures and asyncio."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from . import _core


class WorkFuture(Future[Any]):
    """What Work.future() returns. The communicator's queue runs its callbacks."""

    def __init__(self, work: _core.Work[Any]) -> None:
        super().__init__()
        self._work = work
        self._has_result = False
        if work._ends_soon():
            self._resolve()
        else:
            self.set_running_or_notify_cancel()
            work._watch(self._resolve)

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        """Have `fn(self)` called once it is done, after the callbacks of the calls before it."""
        self._work._add_callback(functools.partial(self._call, fn))

    def result(self, timeout: float | None = None) -> Any:
        """Return what Work.wait would, or raise its error."""
        if self._has_result:
            return self._work._peek()
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Return the call's error, which closing the communicator then need not raise."""
        if not self.done() and self._work._drive(timeout):
            self._resolve()
        if (error := super().exception(0)) is not None:
            self._work._acknowledge_failure()
        return error

    def _resolve(self) -> None:
        """Whoever waits may do this, and so may the completion thread."""
        try:
            try:
                result = self._work._peek()
            except Exception as error:
                self.set_exception(error)
            else:
                self.set_result(result)
                self._has_result = True
        except InvalidStateError:
            pass

    def _call(self, fn: Callable[[Future[Any]], object]) -> None:
        self._resolve()
        try:
            fn(self)
        except Exception:
            logging.getLogger("concurrent.futures").exception("a future's callback failed")


async def completion(work: _core.Work[Any]) -> Any:
    """Wait for the work without blocking the event loop. Cancelling this leaves the work queued."""
    if not work._ends_soon():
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
    return work.wait()
