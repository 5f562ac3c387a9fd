"""`hccl4py bench --call-cost`: what submitting an operator from Python adds to doing so from C.

A submission's time inside the library is C's cost. All the rest is the binding's and Python's.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from typing import Any

from .. import _core
from .._communicator import Communicator
from .._enums import HcclResult
from .._errors import HcclError
from . import exercise

_ROUNDS = 30


def measure(
    comm: Communicator, stream: int, size: int, calls: int, data_type: str, op: str
) -> Iterator[dict[str, Any]]:
    """Yield a row for each operator, from the rank to which Python adds the most."""
    _core.time_library()
    count = max(size // exercise.element_bytes(data_type), 1)
    for operator in exercise.OPERATORS:
        if comm.size == 1 and operator in ("send", "recv"):
            continue
        with exercise.Exercise(operator, comm.handle, stream, count, data_type, op) as trial:
            try:
                rounds = [_time(comm, stream, trial.steps * calls) for _ in range(1 + _ROUNDS)][1:]
            except HcclError as error:
                # The release lacks the operator, or the chip this type for it, on all ranks alike.
                if error.result != HcclResult.HCCL_E_NOT_SUPPORT:
                    raise
                continue
        added = [total - inside for total, inside in rounds]
        first, middle, third = statistics.quantiles(added)
        row = {
            "operator": operator,
            "from_c_us": statistics.median(inside for _, inside in rounds),
            "added_us": middle,
            "spread": (third - first) / middle,
        }
        yield max(comm.all_gather_object(row), key=lambda each: each["added_us"])


def _time(comm: Communicator, stream: int, steps: list[Any]) -> tuple[float, float]:
    """Return the microseconds for a submission, in all and inside the library."""
    comm.barrier()
    inside, start = _core.seconds_in_library(), time.perf_counter()
    for step in steps:
        step()
    total, inside = time.perf_counter() - start, _core.seconds_in_library() - inside
    _core.synchronize_stream(stream, comm.handle)
    return total / len(steps) * 1e6, inside / len(steps) * 1e6


def table(rows: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the lines of the report."""
    yield f"{'operator':18}{'from C (us)':>12}{'Python adds (us)':>18}{'spread':>8}"
    for row in rows:
        yield "{operator:18}{from_c_us:12.3f}{added_us:18.3f}{spread:8.1%}".format(**row)
    yield f"Medians of {_ROUNDS} rounds. The spread is the added time's interquartile range."
