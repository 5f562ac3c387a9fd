"""The machine's NPUs, and which of them a rank uses."""

from __future__ import annotations

import contextlib
import operator
import os
import re
from collections.abc import Iterator
from typing import Any

from . import _core
from ._enums import HcclResult
from ._errors import HcclError


def npus() -> list[int]:
    """Return the physical ids of the NPUs that this machine or container has."""
    suffixes = [name[7:] for name in os.listdir("/dev") if name.startswith("davinci")]
    return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())


def chip_of(soc_name: str) -> str | None:
    """Return the HCCL4PY_CHIP name for a SoC: "" for the plain engine, None for another chip."""
    if soc_name == "Hccl4pyHost":
        return ""
    if "Ascend950" in soc_name:
        return "950"
    if soc_name.startswith("Ascend910_93"):
        return "a3"
    # Without a suffix, Ascend910B is a chip of the first generation.
    return "a2" if soc_name.startswith("Ascend910B") and soc_name != "Ascend910B" else None


def physical_devices() -> list[int]:
    """Return the physical ids of devices 0, 1, ..., which a container and a variable renumber."""
    present = npus()
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").split(",")
    listed = [int(item) for item in visible if item.strip().isdecimal()]
    if present and listed:
        listed = [present[index] for index in listed if index < len(present)]
    count = _core.device_count()
    return (listed or present or list(range(count)))[:count]


def thread_device(local_rank: int, source: str) -> int:
    """Return the device that this thread has chosen, or else set and return the local rank's."""
    device = _core.current_device()
    if device is None:
        _core.set_device(device := device_for(local_rank, source))
    return device


def index_of(device: Any) -> int | None:
    """Return the index in an int, a torch.device or a name; None if it leaves the choice open."""
    if device is None or hasattr(device, "__index__"):
        return None if device is None else operator.index(device)
    named = re.fullmatch(r"(cpu|npu)(?::([0-9]{1,9}))?", str(device))
    if not named:
        raise ValueError(f'device is {device!r}, but must be an index, "cpu", or an NPU as "npu:0"')
    return int(named[2]) if named[1] == "npu" and named[2] else None


@contextlib.contextmanager
def using(device: int) -> Iterator[None]:
    """Set this thread's device for the block, and then restore the earlier device, if any."""
    chosen = _core.current_device()
    _core.set_device(device)
    try:
        yield
    finally:
        if chosen is not None:
            _core.set_device(chosen)


def device_for(local_rank: int, source: str, advice: str = "start fewer ranks on it") -> int:
    """Return the device for a local rank. Only the plain host engine lets ranks share one."""
    count = _core.device_count()
    # A scheduler or a script may show each rank its own NPU alone.
    if count == 1 or not _core.needs_device_memory():
        return local_rank % count
    if local_rank >= count:
        raise HcclError(
            HcclResult.HCCL_E_PARA,
            explanation=f"{source} is {local_rank}, but this machine has {count} devices, and each "
            f"rank needs its own; {advice}",
        )
    return local_rank
