"""torch's Work."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._dynamo import not_compiled
from ._futures import future_of
from ._translation import Translation

_NO_FUTURE = torch.futures.Future()


class _Search(threading.local):
    found: list[Work] | None = None


_search = _Search()


def find_inside(holder: Any, get_future: Callable[[Any], Any]) -> tuple[Work | None, Any]:
    """Return our Work, if torch's `holder` wraps one; or else None and the holder's future.

    A holder does not show what it wraps, but it passes `get_future` on.
    """
    found: list[Work] = []
    outer, _search.found = _search.found, found
    try:
        future = get_future(holder)
    finally:
        _search.found = outer
    return (found[0], None) if found else (None, future)


class Work(dist.Work):
    """The Work of one call. For a receive, `source[0]` is or will be the sender's rank."""

    def __init__(self, call: Translation, source: Sequence[int] | None = None) -> None:
        dist.Work.__init__(self)
        self._call = call
        self._source = source
        self._future: Any = None

    @not_compiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for the call. As in torch, a `timeout` of 0 is none. Raises DistBackendError."""
        self._call.wait(timeout.total_seconds() if timeout else None)
        return True

    def is_completed(self) -> bool:
        """Return whether the call is over, and if it succeeded, its results in place."""
        return self._call.has_ended()

    def is_success(self) -> bool:
        """Return whether the call has not failed so far."""
        return self.exception() is None

    def exception(self) -> Exception | None:
        """Return the call's error, if it has failed."""
        try:
            if self._call.has_ended():
                self._call.wait()
        except Exception as error:
            return error
        return None

    def result(self) -> list[torch.Tensor]:
        """Wait for the call, and return its outputs."""
        self._call.wait()
        return self._call.results()

    def source_rank(self) -> int:
        """Wait for a receive, and return its sender's rank in the group."""
        if self._source is None:
            raise RuntimeError(f"only a receive has a source, and this is {self._call.name}")
        self._call.wait()
        return int(self._source[0])

    _source_rank = source_rank

    @not_compiled
    def get_future(self) -> Any:
        """Return a future of the outputs."""
        if _search.found is not None:
            _search.found.append(self)
            return _NO_FUTURE
        if self._future is None:
            self._future = future_of(self._call)
        return self._future
