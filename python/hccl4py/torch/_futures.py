"""torch's futures.

A future's callbacks may make collectives, as PowerSGD's do, and those must match across the ranks.
So the communicator's queue has to run each callback. torch would run it in the thread that
completes the future, or in the program's own if the future is complete already, and tells a back
end of neither. Nor can a subclass of its Future hold an error that C++ sees. So the functions that
add a callback are wrapped. For any future that is not ours, they do what they did.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ._translation import Translation

Callback = Callable[[Any], Any]

# For each of our futures, and those made from them, the call whose callbacks its own are.
_calls: WeakKeyDictionary[Any, Translation] = WeakKeyDictionary()
_this_thread = threading.local()


def future_of(call: Translation) -> Any:
    """Return a future of the call's outputs."""
    future = promise = torch.futures.Future()
    if call.has_ended() or call.work is None:
        call.wait()
        promise.set_result(call.outputs)
    else:
        # set_exception only stores a value, which C++ would take for the result.
        future = promise.then(lambda done: done.value())
        call.work._watch(functools.partial(_resolve, call, promise))
        if torch._C._current_graph_task_id() != -1:
            # Ahead of DDP's own wait, through which the error would become a plain RuntimeError.
            torch.autograd.Variable._execution_engine.queue_callback(call.wait)
    _calls[future] = call
    return future


def hand_out(future: Any) -> Any:
    """Return the future, to a caller that may be C++; see follow_futures_through_cpp."""
    if hasattr(_this_thread, "handed_out"):
        _this_thread.handed_out.append(future)
    return future


def follow_callbacks() -> None:
    """Have the queue run the callbacks of our futures."""
    torch._C.Future.then = _adding_in_turn(torch._C.Future.then)
    torch._C.Future.add_done_callback = _adding_in_turn(torch._C.Future.add_done_callback)
    collect_all = torch._C._collect_all
    torch._C._collect_all = lambda futures: _derived(collect_all(futures), futures)


@functools.cache
def follow_futures_through_cpp() -> None:
    """Where torch wraps our Work in its own, the program gets a new object for our future."""
    get_future = torch.distributed.Work.get_future

    def get_followed_future(work: Any) -> Any:
        ours = _this_thread.handed_out = []
        try:
            return _derived(get_future(work), ours)
        finally:
            vars(_this_thread).pop("handed_out", None)

    torch.distributed.Work.get_future = get_followed_future


def _resolve(call: Translation, promise: Any) -> None:
    try:
        call.wait()
    except Exception as error:
        promise.set_exception(error)
    else:
        promise.set_result(call.outputs)


def _derived(future: Any, sources: list[Any]) -> Any:
    if future is not None and (calls := [_calls[each] for each in sources if each in _calls]):
        _calls[future] = max(calls, key=lambda call: call.tick)
    return future


def _adding_in_turn(add: Callable[[Any, Callback], Any]) -> Callable[[Any, Callback], Any]:
    @functools.wraps(add)
    def add_in_turn(future: Any, callback: Callback) -> Any:
        if (call := _calls.get(future)) is None or call.work is None:
            return add(future, callback)

        def run(_: Any) -> Any:
            with contextlib.suppress(Exception):  # It is for the callback to find.
                future.wait()
            return callback(future)

        turn = torch.futures.Future()
        chained = _derived(add(turn, run), [future])
        call.work._add_callback(functools.partial(turn.set_result, None))
        return chained

    return add_in_turn
