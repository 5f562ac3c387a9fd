"""torch's Work."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ._futures import future_of, hand_out
from ._translation import Translation


class Work(dist.Work):
    """An asynchronous call."""

    def __init__(self, call: Translation) -> None:
        super().__init__()
        self._call = call
        self._future: Any = None
        # DDP's join() gives such a Work to C++, and drops it. torch then keeps only its C++ half,
        # whose own wait never returns. Nothing tells when C++ lets go, so the latest are kept.
        if call.name == "all_reduce" and call.outputs[0].numel() == 1:
            call.group.kept.append(self)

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
        return self._call.outputs

    def get_future(self) -> Any:
        """Return a future of the outputs."""
        if self._future is None:
            self._future = future_of(self._call)
        return hand_out(self._future)


class _Finished(dist.Work):
    """What a blocking call returns. torch 2.13 crashes on None."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


FINISHED = _Finished()
