"""`hccl4py bench`: one operator over a range of sizes, timed as hccl_test does it.

The calls are queued back to back on device memory, and the stream is synchronised once. The time is
the slowest rank's, divided by the number of calls.
"""

from __future__ import annotations

import dataclasses
import json
import sys
import time

from .. import _core
from .._communicator import Communicator
from .._launch import spawn
from . import exercise, info


@dataclasses.dataclass(frozen=True)
class Options:
    """The command's flags."""

    operator: str
    ranks: int
    sizes: list[int]
    iterations: int
    warmups: int
    data_type: str
    op: str
    root: int
    as_json: bool


@dataclasses.dataclass(frozen=True)
class _Row:
    bytes: int
    time_us: float
    algorithm_gb_per_s: float
    bus_gb_per_s: float
    correct: bool


def _bus_factor(operator: str, ranks: int) -> float:
    """Return how much of the larger buffer must cross a rank's link, as nccl-tests defines it."""
    if operator == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if exercise.blocks_in(operator, 2) == 2 else 1


def _measure(comm: Communicator, stream: int, options: Options, size: int) -> _Row:
    unit = exercise.element_bytes(options.data_type) * exercise.blocks_in(
        options.operator, comm.size
    )
    count = max(size // unit, 1)
    with exercise.Exercise(
        options.operator, comm.handle, stream, count, options.data_type, options.op, options.root
    ) as trial:
        seconds = 0.0
        for calls in (options.warmups, options.iterations):
            comm.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                trial.launch()
            _core.synchronize_stream(stream, comm.handle)
            seconds = time.perf_counter() - start
        is_right = trial.is_right()
    seconds = comm.all_reduce(seconds, op="max") / options.iterations
    rate = count * unit / seconds / 1e9
    correct = bool(comm.all_reduce(is_right, op="min"))
    return _Row(
        count * unit, seconds * 1e6, rate, rate * _bus_factor(options.operator, comm.size), correct
    )


def _be_rank(comm: Communicator, options: Options) -> list[_Row]:
    stream = _core.create_stream()
    shows_progress = comm.rank == 0 and sys.stderr.isatty()
    rows = []
    for done, size in enumerate(options.sizes):
        if shows_progress:
            print(
                f"size {done + 1} of {len(options.sizes)}: {size} bytes",
                end="\r",
                file=sys.stderr,
                flush=True,
            )
        row = _measure(comm, stream, options, size)
        if shows_progress:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
        if comm.rank == 0 and not options.as_json:
            print(
                f"{row.bytes:12} {row.time_us:12.2f} {row.algorithm_gb_per_s:12.3f} "
                f"{row.bus_gb_per_s:12.3f}  {'ok' if row.correct else 'WRONG'}",
                flush=True,
            )
        rows.append(row)
    _core.destroy_stream(stream)
    return rows


def run(options: Options) -> int:
    """Print the results, and return the status to exit with."""
    heading = {
        "backend": info.describe_backend(),
        "chip": info.describe_chip(),
        "operator": options.operator,
        "ranks": options.ranks,
        "data_type": options.data_type,
        **({"op": options.op} if options.operator in exercise.REDUCTIONS else {}),
        "iterations": options.iterations,
    }
    if not options.as_json:
        print("# " + "; ".join(f"{name}: {value}" for name, value in heading.items()))
        print(
            f"{'bytes':>12} {'time (us)':>12} {'alg (GB/s)':>12} {'bus (GB/s)':>12}  check",
            flush=True,
        )
    rows = spawn(_be_rank, options.ranks, options)[0]
    if options.as_json:
        print(
            json.dumps({**heading, "results": [dataclasses.asdict(row) for row in rows]}, indent=2)
        )
    return 0 if all(row.correct for row in rows) else 1
