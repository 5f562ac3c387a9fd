"""The torch.distributed back end beside Gloo, on 2 ranks."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
from collections import defaultdict

import overheads
import peers

# Gloo's threads preempt one another less under the batch scheduler, which often makes it faster.
LAUNCHES = [("hccl4py", []), ("gloo", []), ("gloo", ["chrt", "-b", "0"])]
ROUNDS = 7


def measure() -> tuple[dict[str, float], dict[str, float]]:
    """Return our median times, and Gloo's with whichever scheduler suits each case."""
    runs: list[dict[str, list[float]]] = [defaultdict(list) for _ in LAUNCHES]
    for _ in range(ROUNDS):
        for (backend, prefix), times in zip(LAUNCHES, runs, strict=True):
            command = [*prefix, sys.executable, "-m", "hccl4py", "run", "-n", "2"]
            output = subprocess.check_output(
                [*command, peers.HERE / "torch_worker.py", backend],
                env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
                text=True,
                timeout=900,
            )
            for case, time in peers.read_times(output).items():
                times[case].append(time)
    ours, *gloos = ({case: statistics.median(each) for case, each in run.items()} for run in runs)
    return ours, {case: min(gloo[case] for gloo in gloos) for case in ours}


def compare() -> str:
    """Return the table."""
    ours, gloo = measure()
    labels = {size: f"`dist.all_reduce`, {size} (µs)" for size in ("8 B", "1 MiB", "16 MiB")}
    labels |= {
        "future": "The same through a future, 8 B (µs)",
        "callback": "With a callback (µs)",
        "future, 100 KiB": "Through a future, 100 KiB (µs)",
        "futures": "Each of 100 futures at once (µs)",
        "round trip": "A round trip with tags and any source, 8 B (µs)",
        "BOR": "`BOR`, 24 MiB (µs)",
        "channels_last": "A sum in `channels_last`, 24 MiB (µs)",
        "queued": "The same with `async_op=True`, which copies it (µs)",
        "all_gather": "`all_gather` into a list, 24 MiB (µs)",
        "scatter": "`scatter` of a list, 24 MiB (µs)",
    }
    labels |= {name: f"A {name} step, beyond its computing (µs)" for name in ("DDP", "FSDP2")}
    rows = [
        (label, *map(peers.name_time, (ours[case], gloo[case])), f"{gloo[case] / ours[case]:.1f}")
        for case, label in labels.items()
    ]
    rates = (f"{1e6 / times['token']:.0f}" for times in (ours, gloo))
    rows.append(
        ("Tensor-parallel decoding (tokens/s)", *rates, f"{gloo['token'] / ours['token']:.1f}")
    )
    table = overheads.table(("Case", "hccl4py", "Gloo", "Times as fast"), rows)
    return f"{table}\nThe computing in a step takes {peers.name_time(ours['computing'])} µs.\n"


if __name__ == "__main__":
    print(compare())
