"""`make bench`: measure everything, and rewrite the tables and the plot in docs/performance.md."""

from __future__ import annotations

import math
import os
import platform
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

import network
import overheads
import peers
import torch_backend
from cases import CASES, HEADLINE, Case, name_size

DOCS = peers.HERE.parent / "docs"
Runs = dict[tuple[Case, str], list[float]]


def measure() -> Runs:
    """Launch the contenders in turns, so that a drifting machine favours none."""
    runs: Runs = defaultdict(list)
    for ranks in sorted({case.ranks for case in CASES}):
        cases = [case for case in CASES if case.ranks == ranks]
        for turn in range(5 if ranks <= peers.CORES else 3):
            for contender in peers.CONTENDERS:
                print(f"{ranks} ranks, round {turn + 1}: {contender}", file=sys.stderr)
                for case, time in zip(
                    cases,
                    peers.launch(contender, ranks, [case.for_worker() for case in cases]),
                    strict=True,
                ):
                    if time is not None:
                        runs[case, contender].append(time)
    return runs


def best(runs: Runs, case: Case, contender: str) -> float | None:
    return min(times) if (times := runs.get((case, contender))) else None


def ratio(runs: Runs, case: Case) -> float:
    return min(best(runs, case, name) for name in peers.MPIS) / best(runs, case, peers.OURS)


def comparison(runs: Runs) -> str:
    rows, halves = [], []
    for case in CASES:
        size = name_size(case.size_bytes)
        if case.variant.endswith("float16"):
            single = next(each for each in HEADLINE if each.size_bytes == case.size_bytes)
            ours = best(runs, case, peers.OURS)
            halves.append(
                (
                    case.variant,
                    size,
                    peers.name_time(ours),
                    f"{ours / best(runs, single, peers.OURS):.2f}",
                )
            )
            continue
        found = ratio(runs, case)
        note = [
            text
            for text, holds in (
                ("**slower**", found < 1),
                ("**short**", found < (case.target or 0)),
            )
            if holds
        ]
        times = (peers.name_time(best(runs, case, name)) for name in peers.CONTENDERS)
        label = ", ".join(filter(None, (case.operation, case.variant)))
        rows.append(
            (
                str(case.ranks),
                label,
                size,
                *times,
                " ".join([f"{found:.2f}", *note]),
                str(case.target or ""),
            )
        )
    mean = math.prod(ratio(runs, case) for case in HEADLINE) ** (1 / len(HEADLINE))
    return "\n".join(
        [
            overheads.table(
                ("Ranks", "Operation", "Size", *peers.CONTENDERS, "Ratio", "Target"), rows
            ),
            f"The geometric mean of the first six ratios is {mean:.2f}; the target is 1.6.\n",
            overheads.table(
                ("2-rank all-reduce in", "Size", "hccl4py", "Over float32 (target: at most 1.3)"),
                halves,
            ),
        ]
    )


def plot(runs: Runs) -> None:
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    names = [peers.OURS, *peers.MPIS]
    for index, (name, colour) in enumerate(
        zip(names, ("#c7254e", "#8fb3d9", "#b8c4a4", "#6b7a8f"), strict=True)
    ):
        heights = [best(runs, case, name) / best(runs, case, peers.OURS) for case in HEADLINE]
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
            f"{name_size(case.size_bytes)}\n{peers.name_time(best(runs, case, peers.OURS))} µs"
            for case in HEADLINE
        ],
    )
    axes.set(
        ylabel="time, relative to hccl4py",
        title="2-rank float32 all-reduce from Python, on CPUs (lower is better)",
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
    runs = measure()
    plot(runs)
    write(page, "machine", machine())
    write(page, "comparison", comparison(runs))
    write(page, "torch", torch_backend.compare())
    write(page, "calls", overheads.flat_api())
    write(page, "overheads", overheads.others())
    if os.geteuid() == 0:
        write(page, "network", network.compare())
    else:
        print("The network benchmark needs root, to make namespaces; its table is unchanged.")


if __name__ == "__main__":
    main()
