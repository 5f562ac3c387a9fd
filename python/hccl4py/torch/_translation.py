"""One call of torch's, as the Communicator calls that it makes. The queue orders them."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._errors import HcclError
from ._membership import Membership

_ticks = itertools.count()


class _ThreadState(threading.local):
    call: Translation | None = None
    """The call whose callback the queue is running in this thread."""
    token: object = None
    """Identifies the running callback."""
    depth = 0
    """How many callbacks are nested inside the one that the queue is running."""


this_thread = _ThreadState()


class Translation:
    """One torch call, whose steps are Communicator calls. Unless `is_async`, each step blocks."""

    __slots__ = (
        "comm",
        "failure",
        "group",
        "is_async",
        "maker",
        "name",
        "outputs",
        "sequel",
        "tick",
        "work",
    )

    def __init__(self, group: Membership, name: str, is_async: bool) -> None:
        self.group = group
        self.comm = group.comm
        self.name = name
        self.is_async = is_async
        self.maker = this_thread.token
        self.outputs: list[Tensor] = []
        self.work: _core.Work[Any] | None = None
        """The Work of the last step, joined with the Works of the earlier steps."""
        self.sequel: _core.Work[Any] | None = None
        """The Work of the steps that need the results of `work`, whose epilogue queues them."""
        self.failure: Exception | None = None
        """A refusal that came after the caller had its Work."""
        self.tick = 0
        """The last step's place in the order of the steps of all groups."""

    def take(self, tensor: Tensor) -> Tensor:
        """Return an alias that autograd does not watch, as in torch's own back ends."""
        if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()  # The result of a functional collective.
        if not tensor.is_cpu:
            raise self.refusal(f"it serves CPU tensors, but this one is on {tensor.device}")
        if tensor.layout is not torch.strided:
            raise self.refusal("this call takes no sparse tensor; pass a dense one")
        return tensor.data

    def refusal(self, reason: str) -> Exception:
        """Return the error for what HCCL cannot do."""
        return self.group.error(self.name, reason)

    def run(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """Call a method of the Communicator."""
        if self.is_async:
            self.add_step(method(*arguments, async_op=True, **options))
        else:
            method(*arguments, **options)

    def add_step(self, work: _core.Work[Any]) -> None:
        """Make the call's end wait for `work` too."""
        self.work = work if self.work is None else work._joined(self.work)
        self.tick = next(_ticks)

    def results(self) -> list[Tensor]:
        """Return the future's value. As on Gloo, all_gather_single gives a chunk for each rank."""
        if self.name == "all_gather_single":
            return list(self.outputs[0].chunk(self.group.size))
        return self.outputs

    def has_ended(self) -> bool:
        """Return whether `wait` would return or raise at once."""
        # A receive may stay posted for the whole job, so polls do not count towards its time-out.
        ask = _core.Work._is_over if self.name == "recv" else _core.Work.is_completed
        if self.work is not None and not ask(self.work):
            return False
        return self.sequel is None or self.sequel.is_completed()

    def wait(self, seconds: float | None = None) -> None:
        """Wait for the results. Raises DistBackendError."""
        deadline = None if seconds is None else time.monotonic() + seconds
        try:
            if self.work is not None:
                self.work.wait(seconds if seconds is None else max(seconds, 0))
            if self.sequel is not None:
                self.sequel.wait(deadline and max(deadline - time.monotonic(), 0))
        except HcclError as error:
            raise self.group.explain(error, self.name) from error
        except TimeoutError as error:
            if deadline is None or time.monotonic() < deadline:
                raise  # A signal handler raised this TimeoutError.
            raise self.refusal(f"it timed out after {seconds:g} s, and is still queued") from error
        if self.failure is not None:
            raise self.failure
