"""One call of torch's: the Communicator calls that it makes, and the work left after them."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._errors import HcclError
from ._group import Membership


class Translation:
    """An operator fills it in. If it is not asynchronous, every step runs at once."""

    __slots__ = (
        "_epilogue",
        "_works",
        "comm",
        "failure",
        "group",
        "is_async",
        "is_collective",
        "name",
        "outputs",
    )

    def __init__(self, group: Membership, name: str, is_async: bool) -> None:
        self.group = group
        self.comm = group.comm
        self.name = name
        self.is_async = is_async
        self.is_collective = True
        self.outputs: list[Tensor] = []
        self.failure: Exception | None = None
        """One that is not the Communicator's, and that `finish` will raise."""
        self._works: list[_core.Work[Any]] = []
        self._epilogue: list[Callable[[], object]] = []

    def take(self, tensor: Tensor) -> Tensor:
        """Return an alias that autograd does not watch, as torch's own back ends use them."""
        if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()  # The result of a functional collective.
        if not tensor.is_cpu:
            raise self.refusal(f"it serves CPU tensors, but this one is on {tensor.device}")
        if tensor.layout is not torch.strided:
            raise self.refusal("HCCL has no sparse tensors; pass a dense one")
        if self.group.unfinished:
            self._finish_writers_of(tensor.untyped_storage())
        return tensor.data

    def _finish_writers_of(self, storage: object) -> None:
        for earlier in list(self.group.unfinished):
            if any(each.untyped_storage() is storage for each in earlier.outputs):
                earlier.finish()

    def read(self, tensor: Tensor) -> Tensor:
        """Return it once no queued call writes it, for torch to copy or convert."""
        self.comm._await_writers(tensor)
        return tensor

    def refusal(self, reason: str) -> Exception:
        """Return the error for what HCCL cannot do."""
        return self.group.error(self.name, reason)

    def run(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """Translation a method of the Communicator."""
        if self.is_async:
            self._works.append(method(*arguments, async_op=True, **options))
        else:
            method(*arguments, **options)

    def then(self, step: Callable[[], object]) -> None:
        """Run `step` once what has been started is over. It may write the outputs."""
        if self.is_async:
            self._epilogue.append(step)
        else:
            step()

    def hand_over(self) -> None:
        """The operator has returned, so from now on any thread may finish it."""
        if self._epilogue:
            self.group.unfinished.append(self)

    def has_ended(self) -> bool:
        """Return whether `finish` would not wait."""
        return all(work.is_completed() for work in self._works)

    def when_ended(self, callback: Callable[[], object]) -> None:
        """Have another thread call `callback` once `finish` would not wait."""
        remaining = [work for work in self._works if not work.is_completed()]
        if remaining:
            remaining[-1].future().add_done_callback(lambda _: self.when_ended(callback))
        else:
            callback()

    def wait(self, seconds: float | None = None) -> None:
        """Wait for the Communicator's calls. Raises DistBackendError."""
        deadline = None if seconds is None else time.monotonic() + seconds
        try:
            for work in self._works:
                work.wait(None if deadline is None else max(deadline - time.monotonic(), 0))
        except HcclError as error:
            raise self.group.explain(error, self.name) from error
        except TimeoutError as error:
            if deadline is None or time.monotonic() < deadline:
                raise  # A signal handler's.
            raise self.refusal(f"it timed out after {seconds:g} s, and is still queued") from error

    def finish(self, seconds: float | None = None) -> None:
        """Wait, and put the results in place, or raise the call's error."""
        self.wait(seconds)
        finish_epilogues(self.group)
        if self.failure is not None:
            raise self.failure

    def _run_epilogue(self) -> None:
        try:
            for work in self._works:
                work._peek()
            # It may write any tensor, and one that was made in it can be written in no other mode.
            with torch.inference_mode():
                for step in self._epilogue:
                    step()
        except Exception as error:
            self.failure = error
        self._epilogue.clear()


def finish_epilogues(group: Membership) -> None:
    """Run those of the collectives that are over, so that a barrier completes all before it."""
    if not group.unfinished:
        return
    with group.epilogue_lock:
        while group.unfinished and group.unfinished[0].has_ended():
            group.unfinished[0]._run_epilogue()
            group.unfinished.popleft()
