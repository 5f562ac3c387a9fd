"""torch's Work, and its future.

A future's callbacks run on the thread that completes it, and may make collectives, as PowerSGD's
do. If those raced with the program's own, the ranks would make them in different orders, and calls
of equal size would match wrongly in silence. So a thread makes no collective, and takes no other
future, until its last future has completed and that one's callbacks have returned. Computing still
overlaps with the call.
"""

from __future__ import annotations

import contextlib
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ._calls import Call


class _ThisThread(threading.local):
    pending: _Promise | None = None
    is_in_callback = False


this_thread = _ThisThread()


class _Promise:
    """Completes a future once: from the callback thread, or from whoever needs it first."""

    def __init__(self, call: Call, future: Any) -> None:
        self._call: Call | None = call
        self._lock = threading.RLock()
        self._error: Exception | None = None
        self._future = future

    def complete(self) -> None:
        """Return once the call is over and the callbacks have run."""
        if (call := self._call) is not None:
            with contextlib.suppress(dist.DistBackendError):
                call.finish()
        with self._lock:
            call, self._call = self._call, None
            if call is None:
                return
            future, self._future = self._future, None
            was_in_callback, this_thread.is_in_callback = this_thread.is_in_callback, True
            try:
                call.finish()
            except dist.DistBackendError as error:
                self._error = error
                future.set_exception(error)
            else:
                future.set_result(call.outputs)
            finally:
                this_thread.is_in_callback = was_in_callback

    def raise_if_failed(self) -> None:
        """Raise the error itself. Through a future it would become a plain RuntimeError."""
        self.complete()
        if self._error is not None:
            raise self._error


def await_callbacks() -> None:
    """Wait for this thread's last future, and for its callbacks."""
    if (promise := this_thread.pending) is not None:
        this_thread.pending = None
        promise.complete()


class Work(dist.Work):
    """An asynchronous call."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call = call
        self._future: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for the call. As in torch, a `timeout` of 0 is none. Raises DistBackendError."""
        self._call.finish(timeout.total_seconds() if timeout else None)
        return True

    def is_completed(self) -> bool:
        """Return whether the call is over, and if it succeeded, its results in place."""
        has_ended = self._call.has_ended()
        if has_ended:
            self.exception()
        return has_ended

    def is_success(self) -> bool:
        """Return whether the call has not failed so far."""
        return self.exception() is None

    def exception(self) -> Exception | None:
        """Return the call's error, if it has failed."""
        try:
            if self._call.has_ended():
                self._call.finish()
        except dist.DistBackendError as error:
            failure: Exception = error
            return failure
        return None

    def result(self) -> list[torch.Tensor]:
        """Wait for the call, and return its outputs."""
        self._call.finish()
        return self._call.outputs

    def get_future(self) -> Any:
        """Return a future of the outputs."""
        if self._future is None:
            self._future = self._make_future()
        return self._future

    def _make_future(self) -> Any:
        call = self._call
        if call.is_collective:
            await_callbacks()
        future: Any = torch.futures.Future()
        # A callback's own calls must be over when it returns, and so must their callbacks.
        if (this_thread.is_in_callback and call.is_collective) or call.has_ended():
            future.set_result(self.result())
            return future
        promise = _Promise(call, future)
        if call.is_collective:
            this_thread.pending = promise
            if torch._C._current_graph_task_id() != -1:
                # Ahead of DDP's own wait at the end of this backward pass.
                torch.autograd.Variable._execution_engine.queue_callback(promise.raise_if_failed)
        # set_exception only stores a value, which C++ would take for the result.
        checked = future.then(lambda done: done.value())
        call.when_ended(promise.complete)
        return checked


class _Finished(dist.Work):
    """What a blocking call returns. torch 2.13 crashes on None."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


FINISHED = _Finished()
