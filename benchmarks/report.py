"""`make bench`: measure everything, and rewrite the tables and the plot in docs/performance.md.

With the argument `local` it leaves out the network. With others, such as `busy` or
`2 all_reduce plain`, it only prints the cases with that size of job, operation and variant, beside
their targets.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import platform
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt

import decoding
import diagnosis
import growth
import monitor
import network
import overheads
import peers
import rehearsal
import torch_backend
import weight_sync
from cases import CASES, HEADLINE, Case, name_size

DOCS = peers.HERE.parent / "docs"
STRONGEST = [peers.OURS, "Open MPI", "Intel MPI"]
Runs = dict[tuple[Case, str], list[float]]


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(process.kill)
        yield


def measure(chosen: list[Case], contenders: list[str], rounds: int) -> Runs:
    """Launch the contenders in turns, so that a drifting machine favours none."""
    runs: Runs = defaultdict(list)
    for (ranks, is_busy), group in itertools.groupby(
        chosen, lambda case: (case.ranks, case.variant == "busy")
    ):
        cases = list(group)
        # With so many ranks, the others take minutes.
        names = [name for name in contenders if ranks < 64 or name in STRONGEST]
        for turn, name in itertools.product(range(rounds if ranks == 2 else 3), names):
            print(f"{ranks} ranks, round {turn + 1}: {name}", file=sys.stderr)
            with busy_processes(peers.CORES * is_busy):
                times = peers.launch(name, ranks, [case.for_worker() for case in cases])
            for case, time in zip(cases, times, strict=True):
                if time is not None:
                    runs[case, name].append(time)
    return runs


def median(runs: Runs, case: Case, contender: str) -> float | None:
    return statistics.median(times) if (times := runs.get((case, contender))) else None


def ratio(runs: Runs, case: Case) -> float | None:
    theirs = [time for name in peers.MPIS if (time := median(runs, case, name))]
    return min(theirs) / median(runs, case, peers.OURS) if theirs else None


def comparison(runs: Runs, cases: list[Case], with_targets: bool = False) -> str:
    rows = []
    for case in cases:
        found = ratio(runs, case)
        verdict = "" if found is None else f"{found:.2f}{' **slower**' * (found < 0.995)}"
        if with_targets and case.target:
            verdict += f" (target {case.target}{', missed' * (found < case.target)})"
        times = (peers.name_time(median(runs, case, name)) for name in peers.CONTENDERS)
        rows.append((str(case.ranks), case.label, name_size(case.size_bytes), *times, verdict))
    return overheads.table(("Ranks", "Operation", "Size", *peers.CONTENDERS, "Ratio"), rows)


def plot(runs: Runs) -> None:
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    names = [peers.OURS, *peers.MPIS]
    for index, (name, colour) in enumerate(
        zip(names, ("#c7254e", "#8fb3d9", "#b8c4a4", "#6b7a8f"), strict=True)
    ):
        heights = [median(runs, case, name) / median(runs, case, peers.OURS) for case in HEADLINE]
        bars = axes.bar(
            [i + (index - 1.5) * 0.21 for i in range(len(HEADLINE))],
            heights,
            0.2,
            label=name,
            color=colour,
        )
        axes.bar_label(bars, [f"{height:.1f}" for height in heights], fontsize=8)
    axes.set_xticks(
        range(len(HEADLINE)),
        [
            f"{name_size(case.size_bytes)}\n{peers.name_time(median(runs, case, peers.OURS))} µs"
            for case in HEADLINE
        ],
    )
    axes.set(
        ylabel="time, relative to hccl4py",
        title="2-rank all-reduce of fresh data from Python, on CPUs (lower is better)",
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS / "all_reduce.png", dpi=110)


def machine() -> str:
    facts = dict(
        re.findall(
            r"^(Model name|L2|L3)[^:]*:\s+(.*)$",
            subprocess.check_output(["lscpu"], text=True),
            re.MULTILINE,
        )
    )
    versions = ", ".join(f"{name} {version}" for name, version in peers.versions().items())
    return (
        f"{facts.get('Model name')}, {peers.CORES} cores; L2 {facts.get('L2')}, "
        f"L3 {facts.get('L3')}; Python {platform.python_version()}.\n{versions}.\n"
    )


def write(page: Path, name: str, text: str) -> None:
    """Replace what lies between the two marks of this name."""
    before, _, after = page.read_text().split(f"<!-- {name} -->")
    page.write_text(f"{before}<!-- {name} -->\n{text}<!-- {name} -->{after}")
    print(text)


def main() -> None:
    for mpi in peers.MPIS.values():
        mpi.install()
    page = DOCS / "performance.md"
    if wanted := set(sys.argv[1:]) - {"local"}:
        cases = [c for c in CASES if wanted <= {c.variant or "plain", c.operation, str(c.ranks)}]
        print(comparison(measure(cases, STRONGEST, 3), cases, with_targets=True))
        return
    runs = measure(CASES, peers.CONTENDERS, 5)
    print(comparison(runs, CASES, with_targets=True), file=sys.stderr)
    plot(runs)
    write(page, "machine", machine())
    write(page, "comparison", comparison(runs, CASES))
    write(page, "growth", growth.measure())
    write(page, "torch", torch_backend.compare())
    write(page, "decoding", decoding.compare())
    write(page, "weights", weight_sync.compare())
    write(page, "rehearsal", rehearsal.compare())
    write(page, "calls", overheads.flat_api())
    write(page, "overheads", overheads.others())
    write(page, "diagnosis", diagnosis.costs())
    write(page, "monitor", monitor.compare())
    if os.geteuid() == 0 and "local" not in sys.argv:
        write(page, "limited links", network.on_limited_links())
        write(page, "open links", network.on_open_links())
    else:
        print("The network's tables are unchanged. Measuring them needs root, to make namespaces.")


if __name__ == "__main__":
    main()
