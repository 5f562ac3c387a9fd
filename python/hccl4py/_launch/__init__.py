"""spawn(). Its implementation is slow to import, so is imported on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .. import _backend
from .._communicator import check_timeout

Result = TypeVar("Result")


def spawn(
    fn: Callable[..., Result], nranks: int, *args: Any, timeout: float | None = None
) -> list[Result]:
    """Run `fn(comm, *args)` in `nranks` fresh processes, and return their results in rank order.

    `fn`, `args` and the results must pickle, so `fn` is defined at the top level of a module, and
    a script calls spawn under `if __name__ == "__main__"`. A lambda, an inner function or a
    notebook's function needs cloudpickle.

    Raises the exception of the rank that failed first, with that rank's traceback as its cause.
    Raises HcclError: REMOTE for a rank that died, and TIMEOUT (which is also a TimeoutError) if
    the whole call takes more than `timeout` seconds. No process outlives the call.
    """
    with _backend.loading:
        from .spawning import run_ranks

    return run_ranks(fn, nranks, args, check_timeout(timeout))
