"""Work for the standard library: concurrent.futures and asyncio."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from . import _core


class _CallbackQueue:
    """Runs the callbacks of one lane's futures, on a thread that lasts while there are any.

    They run in the order of their calls, so that the collectives which they make match across the
    ranks. One that waits holds up no other lane, and no future's result.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._callbacks: deque[Callable[[], object]] = deque()
        self._thread: threading.Thread | None = None

    def is_busy_elsewhere(self) -> bool:
        thread = self._thread
        return thread is not None and thread.ident != threading.get_ident()

    def add(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="hccl4py-callbacks", daemon=False)
                thread.start()
                self._thread = thread
            self._callbacks.append(callback)

    def _run(self) -> None:
        while callback := self._take():
            try:
                callback()
            except BaseException:
                logging.getLogger("concurrent.futures").exception("a future's callback failed")

    def _take(self) -> Callable[[], object] | None:
        with self._lock:
            if self._callbacks:
                return self._callbacks.popleft()
            self._thread = None
            return None


class WorkFuture(Future[Any]):
    """What Work.future() returns."""

    def __init__(self, work: _core.Work[Any], comm: _core.Communicator) -> None:
        super().__init__()
        queues = vars(comm).setdefault("_callback_queues", {})
        self._queue: _CallbackQueue = queues.setdefault(work._lane, _CallbackQueue())
        self.set_running_or_notify_cancel()
        work._watch(functools.partial(self._resolve, work))

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        """Have `fn(self)` called once it is done, after the callbacks of the calls before it."""
        if self.done() and not self._queue.is_busy_elsewhere():
            super().add_done_callback(fn)
        else:
            queue = self._queue
            super().add_done_callback(lambda done: queue.add(functools.partial(fn, done)))

    def _resolve(self, work: _core.Work[Any]) -> None:
        try:
            result = work.wait()
        except Exception as error:
            self.set_exception(error)
        else:
            self.set_result(result)


async def completion(work: _core.Work[Any]) -> Any:
    """Wait for the work without blocking the event loop. Cancelling this leaves the work queued."""
    import asyncio

    if not work.is_completed():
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
