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

_this_thread = threading.local()


class _CallbackQueue:
    """Runs the callbacks of one lane's futures, on a thread that lasts while there are any.

    They run one at a time in the order of their calls, so that the collectives which they make
    match across the ranks. One that waits holds up no other lane, and no future's result.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._callbacks: deque[Callable[[], object]] = deque()
        self._is_running = False

    def add(self, callback: Callable[[], object], may_run_here: bool = False) -> None:
        with self._changed:
            if self._is_running or not may_run_here:
                self._callbacks.append(callback)
                self._start()
                return
            self._is_running = True
        try:
            _call(callback, Exception)
        finally:
            with self._changed:
                self._is_running = False
                self._start()

    def join(self, seconds: float | None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_running, seconds)

    def _start(self) -> None:
        if self._callbacks and not self._is_running:
            threading.Thread(target=self._run, name="hccl4py-callbacks", daemon=True).start()
            self._is_running = True
        self._changed.notify_all()

    def _run(self) -> None:
        while callback := self._take():
            _call(callback, BaseException)

    def _take(self) -> Callable[[], object] | None:
        with self._changed:
            if self._callbacks:
                return self._callbacks.popleft()
            self._is_running = False
            self._changed.notify_all()
            return None


def _call(callback: Callable[[], object], logged: type[BaseException]) -> None:
    was_in_callback, _this_thread.is_in_callback = _is_in_callback(), True
    try:
        callback()
    except logged:
        logging.getLogger("concurrent.futures").exception("a future's callback failed")
    finally:
        _this_thread.is_in_callback = was_in_callback


def _is_in_callback() -> bool:
    return getattr(_this_thread, "is_in_callback", False)


def _queues_of(comm: _core.Communicator) -> dict[int, _CallbackQueue]:
    queues: dict[int, _CallbackQueue] = vars(comm).setdefault("_callback_queues", {})
    return queues


def join_callbacks(comm: _core.Communicator, seconds: float | None) -> None:
    """Wait for the callbacks that are due, unless this is one of them."""
    if not _is_in_callback():
        for queue in list(_queues_of(comm).values()):
            queue.join(seconds)


class WorkFuture(Future[Any]):
    """What Work.future() returns."""

    def __init__(self, work: _core.Work[Any], comm: _core.Communicator) -> None:
        super().__init__()
        self._queue = _queues_of(comm).setdefault(work._lane, _CallbackQueue())
        self._failed: _core.Communicator | None = None
        self.set_running_or_notify_cancel()
        work._watch(functools.partial(self._resolve, work, comm))

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        """Have `fn(self)` called once it is done, after the callbacks of the calls before it."""
        queue, caller = self._queue, threading.get_ident()
        super().add_done_callback(
            lambda done: queue.add(functools.partial(fn, done), threading.get_ident() == caller)
        )

    def result(self, timeout: float | None = None) -> Any:
        """Return what Work.wait would, or raise its error."""
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Return the call's error, which closing the communicator then need not raise."""
        error = super().exception(timeout)
        if self._failed is not None:
            self._failed._acknowledge_failure()
        return error

    def _resolve(self, work: _core.Work[Any], comm: _core.Communicator) -> None:
        try:
            result = work._peek()
        except Exception as error:
            self._failed = comm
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
