"""torch's futures.

A future's callbacks run on the thread that completes it, and may make collectives, as PowerSGD's
do. If those raced with the program's own, the ranks would make them in different orders, and calls
of equal size would match wrongly in silence. So a group takes no collective, and gives no other
future, until its last future has completed and that one's callbacks have returned. Computing still
overlaps with the call.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import threading
from typing import Any

import torch

from ._calls import Translation
from ._group import Membership


class _ThisThread(threading.local):
    promise: Promise | None = None
    """The one whose callbacks it is running."""


_this_thread = _ThisThread()
_ticks = itertools.count()
_unresolved: set[Promise] = set()


class Promise:
    """Completes a future once: from the callback thread, or from whoever needs it first."""

    def __init__(self, call: Translation, future: Any) -> None:
        self.group = call.group
        self.tick = next(_ticks)
        self._pending: tuple[Translation, Any] | None = call, future
        self._lock = threading.RLock()
        self._error: Exception | None = None
        _unresolved.add(self)

    def complete(self) -> None:
        """Return once the call is over and the callbacks have run."""
        if (pending := self._pending) is not None:
            with contextlib.suppress(torch.distributed.DistBackendError):
                pending[0].wait()
        with self._lock:
            pending, self._pending = self._pending, None
            if pending is not None:
                self._resolve(*pending)

    def raise_if_failed(self) -> None:
        """Raise the error itself. Through a future it would become a plain RuntimeError."""
        self.complete()
        if self._error is not None:
            raise self._error

    def _resolve(self, call: Translation, future: Any) -> None:
        outer, _this_thread.promise = _this_thread.promise, self
        try:
            call.finish()
        except Exception as error:
            self._error = error
            future.set_exception(error)
        else:
            future.set_result(call.outputs)
        finally:
            _this_thread.promise = outer
            _unresolved.discard(self)


def take_turn(group: Membership, name: str) -> None:
    """Comes before each collective, and puts it in an order that is the same on every rank."""
    if (running := _this_thread.promise) is None:
        if (last := group.last_promise) is not None:
            last.complete()
            group.last_promise = None
        group.last_tick = next(_ticks)
    elif running.group is not group and group.last_tick > running.tick:
        raise group.error(
            name,
            "it is made in a callback of another group's future, and races with the program's own "
            "collectives on this group; wait for that future first",
        )


def future_of(call: Translation) -> Any:
    """Return a future of the call's outputs."""
    is_in_callback = _this_thread.promise is not None
    if call.is_collective and not is_in_callback:
        take_turn(call.group, call.name)
    future: Any = torch.futures.Future()
    # A callback's own calls must be over when it returns, and so must their callbacks.
    if (call.is_collective and is_in_callback) or call.has_ended():
        call.finish()
        future.set_result(call.outputs)
        return future
    promise = Promise(call, future)
    if call.is_collective:
        call.group.last_promise = promise
        if torch._C._current_graph_task_id() != -1:
            # Ahead of DDP's own wait at the end of this backward pass.
            torch.autograd.Variable._execution_engine.queue_callback(promise.raise_if_failed)
    # set_exception only stores a value, which C++ would take for the result.
    checked = future.then(lambda done: done.value())
    call.when_ended(promise.complete)
    return checked


def complete_all(group: Membership) -> None:
    """For a group that has been left."""
    for promise in list(_unresolved):
        if promise.group is group:
            promise.complete()


@atexit.register
def _finish_callbacks() -> None:
    """A thread that is inside torch when the interpreter ends aborts the process."""
    for group in {promise.group for promise in list(_unresolved)}:
        group.leave()
        complete_all(group)
