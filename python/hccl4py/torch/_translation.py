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
    """That whose callback the queue is running."""
    token: object = None
    """Stands for that one callback."""
    depth = 0
    """How many more run inside it."""


this_thread = _ThreadState()


class Translation:
    """An operator fills it in. If it is not asynchronous, every step runs at once."""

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
        """That of the last step, which includes the earlier ones."""
        self.sequel: _core.Work[Any] | None = None
        """Steps that depend on that one's results. Its epilogue queues them."""
        self.failure: Exception | None = None
        """A refusal that came after the caller had its Work."""
        self.tick = 0
        """When the last step was made, among those of all groups."""

    def take(self, tensor: Tensor) -> Tensor:
        """Return an alias that autograd does not watch, as torch's own back ends use them."""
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
        """Have it end only once this has too."""
        self.work = work if self.work is None else work._joined(self.work)
        self.tick = next(_ticks)

    def results(self) -> list[Tensor]:
        """Return the value of its future. Gloo has all_gather_single's in a part for each rank."""
        if self.name == "all_gather_single":
            return list(self.outputs[0].chunk(self.group.size))
        return self.outputs

    def has_ended(self) -> bool:
        """Return whether `wait` would return or raise at once."""
        # A receive may stand for as long as the job, so asking after one is no waiting.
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
                raise  # A signal handler's.
            raise self.refusal(f"it timed out after {seconds:g} s, and is still queued") from error
        if self.failure is not None:
            raise self.failure
