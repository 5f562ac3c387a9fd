"""`hccl4py bench`: one operator over a range of sizes, timed as hccl_test does it.

The calls are queued back to back on device memory, and the stream is synchronised once. The time is
the slowest rank's, divided by the number of calls.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from .. import _core
from .._communicator import Communicator
from . import call_cost, exercise, info, pairs, ranks
from .arguments import rank_count, size, whole

_CHECKS = {True: "ok", False: "WRONG", None: "-"}


@dataclasses.dataclass(frozen=True)
class _Row:
    bytes: int
    time_us: float
    algorithm_gb_per_s: float
    bus_gb_per_s: float
    correct: bool | None  # None if unchecked.


def _bus_factor(operator: str, count: int) -> float:
    """Return how much of the larger buffer must cross a rank's link, as nccl-tests defines it."""
    if operator == "all_reduce":
        return 2 * (count - 1) / count
    return (count - 1) / count if exercise.blocks_in(operator, 2) == 2 else 1


def _measure(comm: Communicator, stream: int, options: argparse.Namespace, total: int) -> _Row:
    unit = exercise.element_bytes(options.datatype) * exercise.blocks_in(
        options.operator, comm.size
    )
    count, iterations = max(total // unit, 1), options.iters or 20
    with exercise.Exercise(
        options.operator, comm.handle, stream, count, options.datatype, options.op, options.root
    ) as trial:
        seconds = 0.0
        for calls in (options.warmup_iters, iterations):
            comm.barrier()
            start = time.perf_counter()
            for step in trial.steps * calls:
                step()
            _core.synchronize_stream(stream, comm.handle)
            seconds = time.perf_counter() - start
        is_right = not options.check or trial.is_right()
    seconds = comm.all_reduce(seconds, op="max") / iterations
    rate = count * unit / seconds / 1e9
    correct = bool(comm.all_reduce(is_right, op="min")) if options.check else None
    return _Row(
        count * unit, seconds * 1e6, rate, rate * _bus_factor(options.operator, comm.size), correct
    )


def _sizes(options: argparse.Namespace) -> Iterator[int]:
    current = options.minbytes or min(8, options.maxbytes or 8)
    largest = options.maxbytes or max(current, 64 << 20)
    while current <= largest:
        yield current
        step = options.stepbytes or round(current * options.stepfactor) - current
        current += max(step, 1)


class _Report:
    """Rank 0 prints it: a table as it comes, or JSON at the end."""

    def __init__(self, comm: Communicator, as_json: bool, **facts: object) -> None:
        self._prints_table = comm.rank == 0 and not as_json
        self._prints_json = comm.rank == 0 and as_json
        self._heading = {"backend": info.describe_backend(), "chip": info.describe_chip(), **facts}
        self.show(["# " + "; ".join(f"{name}: {value}" for name, value in self._heading.items())])

    def show(self, lines: Iterable[str]) -> None:
        if self._prints_table:
            print(*lines, sep="\n", flush=True)

    def end(self, **results: Any) -> None:
        if self._prints_json:
            print(json.dumps({**self._heading, **results}, indent=2))


def _time_sizes(comm: Communicator, stream: int, options: argparse.Namespace, **job: int) -> int:
    report = _Report(
        comm,
        options.json,
        operator=options.operator,
        **job,
        data_type=options.datatype,
        **({"op": options.op} if options.operator in exercise.REDUCTIONS else {}),
        iterations=options.iters or 20,
    )
    report.show([f"{'bytes':>12} {'time (us)':>12} {'alg (GB/s)':>12} {'bus (GB/s)':>12}  check"])
    rows = []
    for total in _sizes(options):
        rows.append(row := _measure(comm, stream, options, total))
        figures = f"{row.time_us:12.2f} {row.algorithm_gb_per_s:12.3f} {row.bus_gb_per_s:12.3f}"
        report.show([f"{row.bytes:12} {figures}  {_CHECKS[row.correct]}"])
    report.end(results=[dataclasses.asdict(row) for row in rows])
    return 1 if any(row.correct is False for row in rows) else 0


def _be_rank(comm: Communicator, options: argparse.Namespace) -> int:
    if problem := _misfit(options, comm.size):
        print(f"hccl4py bench: {problem}\n" * (comm.rank == 0), end="", file=sys.stderr)
        return 2
    machines = ranks.machines_of(comm)
    job = {"ranks": comm.size, "machines": len(machines)}
    stream, status = _core.create_stream(), 0
    if options.pairs:
        total = options.maxbytes or options.minbytes or 16 << 20
        report = _Report(comm, options.json, **job, bytes=total)
        rates = pairs.measure(comm, total, options.iters or 3)
        report.show(pairs.table(rates, machines))
        results = [{"from": a, "to": b, "gb_per_s": rate} for (a, b), rate in sorted(rates.items())]
        report.end(results=results, slow=list(pairs.find_slow(rates, machines)))
    elif options.call_cost:
        total, calls = options.minbytes or 8, options.iters or 20
        report = _Report(comm, options.json, **job, bytes=total, data_type=options.datatype)
        rows = list(call_cost.measure(comm, stream, total, calls, options.datatype, options.op))
        report.show(call_cost.table(rows))
        report.end(results=rows)
    else:
        status = _time_sizes(comm, stream, options, **job)
    _core.destroy_stream(stream)
    return status


def _misfit(options: argparse.Namespace, count: int) -> str:
    if options.root >= count:
        return f"-r is {options.root}, but there are {count} ranks"
    needs_peer = options.pairs or options.operator in ("send", "recv")
    return "a transfer needs at least 2 ranks" if needs_peer and count == 1 else ""


def add_arguments(command: argparse.ArgumentParser) -> None:
    """They are hccl_test's, where it has them."""
    command.add_argument(
        "operator",
        nargs="?",
        choices=exercise.OPERATORS,
        metavar="operator",
        help="one of %(choices)s (all_reduce)",
    )
    command.add_argument(
        "-p",
        "--ranks",
        type=rank_count,
        help="with no launcher, the number of ranks (2; for --pairs, every NPU)",
    )
    command.add_argument("-b", "--minbytes", type=size, help="the first size (8)")
    command.add_argument("-e", "--maxbytes", type=size, help="the last size (64M)")
    command.add_argument(
        "-f", "--stepfactor", type=float, default=2, help="the factor between sizes (2)"
    )
    command.add_argument(
        "-i", "--stepbytes", type=size, help="the bytes between sizes, in place of -f"
    )
    command.add_argument("-n", "--iters", type=whole(1), help="timed calls (20; for --pairs, 3)")
    command.add_argument(
        "-w", "--warmup_iters", type=whole(0), default=10, help="untimed calls (10)"
    )
    command.add_argument(
        "-d",
        "--datatype",
        choices=exercise.TYPES,
        default="fp32",
        metavar="TYPE",
        help="one of %(choices)s (fp32)",
    )
    command.add_argument(
        "-o", "--op", choices=exercise.OPS, default="sum", help="the reduce operation (sum)"
    )
    command.add_argument("-r", "--root", type=whole(0), default=0, help="the root (0)")
    command.add_argument(
        "-c", "--check", type=whole(0, 1), default=1, help="0 leaves the results unchecked (1)"
    )
    command.add_argument("--json", action="store_true", help="print JSON in place of a table")
    other = command.add_mutually_exclusive_group()
    other.add_argument(
        "--pairs",
        action="store_true",
        help="time a transfer of the size -e (16M) between every two ranks, and name slow ones",
    )
    other.add_argument(
        "--call-cost",
        action="store_true",
        help="for each operator, at the size -b, show what Python adds to submitting it from C",
    )


def run(arguments: argparse.Namespace) -> int:
    """Print the results, and return the status to exit with."""
    if arguments.maxbytes and (arguments.minbytes or 0) > arguments.maxbytes:
        arguments.parser.error("-b is larger than -e")
    has_one_size = arguments.minbytes and arguments.minbytes == arguments.maxbytes
    if not (1 if has_one_size else 1.01) <= arguments.stepfactor < math.inf:
        arguments.parser.error("-f must be at least 1.01")
    if arguments.operator and (arguments.pairs or arguments.call_cost):
        arguments.parser.error("--pairs and --call-cost take no operator")
    arguments.operator = arguments.operator or "all_reduce"
    count = arguments.ranks or (ranks.every_npu() if arguments.pairs else None)
    del arguments.parser, arguments.action  # The rest goes to other processes.
    return ranks.run(_be_rank, count, arguments)
