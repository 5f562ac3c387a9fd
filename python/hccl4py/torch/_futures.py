"""torch's futures.

A future's callbacks may make collectives, as PowerSGD's do, and those collectives must match across
the ranks. So the communicator's queue has to run each callback. torch would run a callback in the
thread that completes the future, or in the program's thread if the future is complete already, and
does not tell the back end. A subclass of torch's Future would not do, since it cannot hold an error
that C++ sees. So torch's functions that add a callback are wrapped. The wrappers leave the
behaviour of other back ends' futures unchanged.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ._translation import Translation, this_thread

Callback = Callable[[Any], Any]

# For each future, the latest call that it follows. The future's callbacks count as that call's.
# The list holds one call or none, and is shared with the futures that `then` derives.
_calls: WeakKeyDictionary[Any, list[Translation]] = WeakKeyDictionary()
# For each future that was made before its call had ended, the inner future that completes it.
_promises: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_MOST_NESTED = 32  # A callback that adds itself again must not recurse without end.


def future_of(call: Translation) -> Any:
    """Return a future of the call's outputs."""
    future = promise = torch.futures.Future()
    if call.work is not None:
        call.work._succeeds_soon()
    if call.has_ended() or call.work is None:
        call.wait()
        promise.set_result(call.results())
    else:
        # set_exception only stores a value, which C++ would take for the result.
        future = promise.then(lambda done: done.value())
        call.work._watch(functools.partial(_resolve, call, promise))
        _promises[future] = promise
        if torch._C._current_graph_task_id() != -1:
            # Wait before DDP does, since DDP's wait would turn the error into a plain RuntimeError.
            torch.autograd.Variable._execution_engine.queue_callback(call.wait)
    _calls[future] = [call]
    return future


def follow_callbacks() -> None:
    """Have the queue run the callbacks of our futures."""
    torch._C.Future.then = _adding_in_turn(torch._C.Future.then)
    torch._C.Future.add_done_callback = _adding_in_turn(torch._C.Future.add_done_callback)
    collect_all, set_result = torch._C._collect_all, torch._C.Future.set_result
    torch._C._collect_all = lambda futures: _derived(collect_all(futures), futures)

    def set_followed_result(future: Any, result: Any) -> None:
        if this_thread.call is not None:  # A hook's own future, which a callback completes.
            _calls.setdefault(future, [])[:] = [this_thread.call]
        set_result(future, result)

    torch._C.Future.set_result = set_followed_result
    wait = torch._C.Future.wait

    @functools.wraps(wait)
    def drive_and_wait(future: Any) -> Any:
        if (promise := _promises.pop(future, None)) is not None:
            (call,) = _calls[future]
            if call.work and call.work._drive(None) and not (call.sequel or call.failure):
                _succeed(call, promise)
        return wait(future)

    torch._C.Future.wait = drive_and_wait


def _resolve(call: Translation, promise: Any) -> None:
    if call.sequel is not None and not call.sequel.is_completed():
        call.sequel._watch(functools.partial(_resolve, call, promise))
        return
    try:
        Translation.wait(call)  # Transfers.wait could block the completion thread.
    except Exception as error:
        promise.set_exception(error)
    else:
        _succeed(call, promise)


def _succeed(call: Translation, promise: Any) -> None:
    try:
        if not promise.done():
            promise.set_result(call.results())
    except RuntimeError:
        if not promise.done():  # A waiter and the completion thread both try.
            raise


def _derived(future: Any, sources: list[Any]) -> Any:
    if future is not None:
        calls = [call for each in sources for call in _calls.get(each, ())]
        _calls[future] = sorted(calls, key=lambda call: call.tick)[-1:]
    return future


def _adding_in_turn(add: Callable[[Any, Callback], Any]) -> Callable[[Any, Callback], Any]:
    @functools.wraps(add)
    def add_in_turn(future: Any, callback: Callback) -> Any:
        calls = _calls.setdefault(future, [])
        call = calls[0] if calls else None
        if call is None or call.work is None:
            chained = add(future, callback)
        elif _is_own_collective(call) and this_thread.depth < _MOST_NESTED:
            # The running callback may wait for the new callback, so the new one runs at once.
            turn = torch.futures.Future()
            chained = add(turn, lambda _: _run(callback, future, depth=this_thread.depth + 1))
            turn.set_result(None)
        else:
            turn = torch.futures.Future()
            chained = add(
                turn, lambda _: _run(callback, future, call=call, token=object(), depth=0)
            )
            call.work._add_callback(functools.partial(turn.set_result, None), future.done())
        if chained is not None:
            _calls[chained] = calls
        return chained

    return add_in_turn


def _is_own_collective(call: Translation) -> bool:
    is_own = call.maker is not None and call.maker is this_thread.token
    return is_own and call.name not in ("send", "recv", "batch_isend_irecv")


def _run(callback: Callback, future: Any, **state: object) -> Any:
    with contextlib.suppress(Exception):  # The error is for the callback to find.
        future.wait()
    outer = {name: getattr(this_thread, name) for name in state}
    vars(this_thread).update(state)
    try:
        return callback(future)
    finally:
        vars(this_thread).update(outer)
