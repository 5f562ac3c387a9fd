"""`hccl4py bench --pairs`: the speed from each rank to each other one, and what stands out.

The pairs take turns, so that none slows another.
"""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

from .._communicator import Communicator
from .._words import name_ranks, printable
from .ranks import Machine

Pair = tuple[int, int]
# A link stands out if it has less than this share of the usual speed of its kind.
_SLOW = 0.5


def measure(comm: Communicator, size: int, transfers: int) -> dict[Pair, float]:
    """Return each pair's GB/s, in its fastest transfer."""
    data, signal = comm.empty(size, "uint8"), comm.empty(1, "uint8")
    rates = {}
    for sender, receiver in itertools.permutations(range(comm.size), 2):
        comm.barrier()
        times = []
        for _ in range(1 + transfers):  # The first makes the link.
            if comm.rank == sender:
                comm.recv(signal, receiver)
                comm.send(data, receiver)
            elif comm.rank == receiver:
                start = time.perf_counter()
                comm.send(signal, sender)
                comm.recv(data, sender)
                times.append(time.perf_counter() - start)
        if times:
            rates[sender, receiver] = size / min(times[1:]) / 1e9
    return {pair: rate for each in comm.all_gather_object(rates) for pair, rate in each.items()}


def find_slow(rates: dict[Pair, float], machines: list[Machine]) -> Iterator[dict[str, Any]]:
    """Yield the machines, then the ranks, then the single pairs that stand out.

    Links between machines are compared with one another, and so are those within machines.
    """
    place = {rank: index for index, machine in enumerate(machines) for rank in machine.ranks}
    suspects = [(f"machine {i} ({name})", ranks) for i, (name, ranks) in enumerate(machines)]
    suspects += [("", [rank]) for rank in place]
    for is_between in (True, False):
        left = {p: r for p, r in rates.items() if (place[p[0]] != place[p[1]]) == is_between}
        for name, ranks in suspects:
            others = [r for pair, r in left.items() if not set(pair) & set(ranks)]
            sides = {
                verb: [pair for pair in left if pair[end] in ranks]
                for end, verb in enumerate(("sends", "receives"))
            }
            usual = statistics.median(others) if others else 0
            slow = {
                verb: pairs
                for verb, pairs in sides.items()
                if pairs and max(left[pair] for pair in pairs) < _SLOW * usual
            }
            if slow:
                rate = statistics.median(map(left.pop, {*itertools.chain(*slow.values())}))
                who = f"{name}, with {name_ranks(ranks)}," if name else name_ranks(ranks)
                yield _finding(f"{who} {' and '.join(slow)}", ranks, rate, usual)
        for pair, rate in left.items():
            if rate < _SLOW * (usual := statistics.median(left.values())):
                yield _finding("rank {} sends to rank {}".format(*pair), list(pair), rate, usual)


def _finding(subject: str, ranks: list[int], rate: float, usual: float) -> dict[str, Any]:
    text = f"{subject} at {rate:.3g} GB/s, where such links have {usual:.3g}"
    return {"ranks": ranks, "text": printable(text)}


def table(rates: dict[Pair, float], machines: list[Machine]) -> Iterator[str]:
    """Yield the lines of the report."""
    everyone = range(sum(len(machine.ranks) for machine in machines))
    yield "GB/s from the rank of the row to that of the column"
    yield " " * 5 + "".join(f"{rank:>9}" for rank in everyone)
    for sender in everyone:
        cells = (f"{rates[sender, to]:9.3f}" if to != sender else f"{'-':>9}" for to in everyone)
        yield f"{sender:>5}{''.join(cells)}"
    for index, (name, ranks) in enumerate(machines):
        yield f"Machine {index} ({printable(name)}) has {name_ranks(ranks)}."
    slow = [f"Slow: {finding['text']}." for finding in find_slow(rates, machines)]
    yield from slow or ["No rank or machine stands out."]
    if len(machines) == 2 and len(everyone) < 4:
        yield "With two machines there is no other link to compare theirs with."
