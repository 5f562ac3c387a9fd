"""Random operators. An NPU's generator is a seed and an offset, and they seed a CPU generator.

The numbers are not a chip's, but they repeat with the generator's state, as checkpointing needs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


class _Draw(threading.local):
    state = (0, 0)
    """The seed and the offset of the operator that this thread is running."""


_draw = _Draw()
_lock = threading.Lock()


def next_state(device: torch.device, generator: Any = None) -> tuple[int, int]:
    """Return the seed and the offset for one operator, and move the generator on."""
    if generator is None:
        index = torch.npu.current_device() if device.index is None else device.index
        generator = torch.npu.default_generators[index]
    if generator.device.type != "npu":
        raise RuntimeError(f"Expected an 'npu' generator, but got one of {generator.device}")
    with _lock:
        offset = generator.get_offset()
        generator.set_offset(offset + 4)
    return generator.initial_seed(), offset


def generator_at(seed: int, offset: int) -> torch.Generator:
    """Return a CPU generator for an NPU generator's seed and offset."""
    return torch.Generator().manual_seed(hash((seed % 2**64, offset)) % 2**63)


def cpu_generator() -> torch.Generator:
    """Return a CPU generator for the operator that this thread is running."""
    return generator_at(*_draw.state)


def with_npu_generator(run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a kernel so that each run takes the NPU generator's next state, for cpu_generator."""

    def run_with_state(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given = tree_leaves((arguments, keywords))
        generator = next((each for each in given if isinstance(each, torch.Generator)), None)
        devices = (each.device if isinstance(each, torch.Tensor) else each for each in given)
        device = next(d for d in devices if isinstance(d, torch.device) and d.type == "npu")
        _draw.state = next_state(device, generator)
        return run(arguments, keywords)

    return run_with_state


def with_cpu_generator(function: Callable[..., Any], place: int) -> Callable[..., Any]:
    """Wrap a CPU function so that it gets cpu_generator() as `generator`, its parameter `place`."""

    def compute(*arguments: Any, **keywords: Any) -> Any:
        if place < len(arguments):
            arguments = (*arguments[:place], cpu_generator(), *arguments[place + 1 :])
        else:
            keywords["generator"] = cpu_generator()
        return function(*arguments, **keywords)

    return compute
