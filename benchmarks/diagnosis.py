"""What tracing and shrinking cost, and the picture in docs/debugging.md."""

import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import hccl4py
from overheads import table

LAUNCHES = 7
COLOURS = {"waiting for peers": "#e6a23c", "moving data": "#2f6fb3"}


def latency(comm: hccl4py.Communicator) -> float:
    """Return the nanoseconds of a blocking 8-byte all-reduce."""
    x, start = np.zeros(2, np.float32), time.perf_counter()
    for _ in range(100_000):
        comm.all_reduce(x)
    return (time.perf_counter() - start) * 1e4


def recovery(comm: hccl4py.Communicator) -> float:
    """Return the milliseconds from rank 0's death to the first call on a new communicator."""
    comm.barrier()
    if comm.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.perf_counter()
    try:
        comm.barrier()
    except hccl4py.HcclError:
        comm = comm.shrink()
    with comm:
        return comm.all_reduce(time.perf_counter() - start, op="max") * 1e3


def mesh(world: hccl4py.Communicator) -> float:
    """Run the manual's program."""
    row, column = (
        world.split(world.rank // 2, name="row"),
        world.split(world.rank % 2, name="column"),
    )
    x = np.zeros(1 << 20, np.float32)
    for _ in range(20):
        time.sleep(0.03 if world.rank == 3 else 0.002)
        column.all_reduce(x)
        row.all_reduce(x)
    return 0


def launch(case: str, size: int, *options: str, **variables: str) -> float:
    """Return what the last rank measured."""
    command = [sys.executable, "-m", "hccl4py", "run", "-n", str(size), *options, __file__, case]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, check=True)
    return float(done.stdout)


def draw(timeline: Path, picture: Path) -> None:
    """Draw a tenth of a second from the middle."""
    from matplotlib import pyplot
    from matplotlib.patches import Patch

    slices = [each for each in json.loads(timeline.read_text())["traceEvents"] if each["ph"] == "X"]
    start = slices[-1]["ts"] / 2000
    figure, axes = pyplot.subplots(figsize=(9, 2.6), layout="constrained")
    for each in slices:
        begin, length, rank = each["ts"] / 1000 - start, each["dur"] / 1000, each["pid"] - 1
        if colour := COLOURS.get(each["name"]):
            axes.barh(rank, length, 0.6, begin, color=colour)
        elif length > 15 and 0 < begin < 100 - length:
            label = f"{each['name']} on {each['args']['communicator']}"
            axes.text(begin + length / 2, rank, label, ha="center", va="center", size=8)
    late = [each for each in slices if each["pid"] == 4 and each["cat"] == "call"]
    for before, after in itertools.pairwise(late):
        begin, end = (before["ts"] + before["dur"]) / 1000 - start, after["ts"] / 1000 - start
        if end - begin > 15:
            axes.barh(3, end - begin, 0.6, begin, fill=False, edgecolor="#c7254e", linestyle="--")
        if end - begin > 15 and 0 < begin < end < 100:
            axes.text(
                (begin + end) / 2,
                3,
                "late: in no call",
                ha="center",
                va="center",
                size=8,
                color="#c7254e",
            )
    axes.set(xlim=(0, 100), ylim=(3.5, -0.5), xlabel="milliseconds")
    axes.set_yticks(range(4), [f"rank {rank}" for rank in range(4)])
    keys = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=keys, loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(picture, dpi=100)


def costs() -> str:
    """Return a table of the medians of several launches, taken in turns, and redraw the picture."""
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            "An 8-byte all-reduce of 2 ranks (ns)": lambda: launch("latency", 2),
            "The same with a trace (ns)": lambda: launch("latency", 2, HCCL4PY_TRACE=folder),
            "Recovery of 4 ranks (ms)": lambda: launch("recovery", 4, "--max-failures=1"),
            "Recovery of 16 ranks (ms)": lambda: launch("recovery", 16, "--max-failures=1"),
        }
        rounds = [[case() for case in cases.values()] for _ in range(LAUNCHES)]
        launch("mesh", 4, "--trace", f"{folder}/timeline.json")
        draw(Path(folder, "timeline.json"), Path(__file__).parents[1] / "docs/timeline.png")
    rows = [
        (name, f"{statistics.median(figures):,.0f}", f"{max(figures):,.0f}")
        for name, figures in zip(cases, zip(*rounds, strict=True), strict=True)
    ]
    return table(("Case", "Median", "Slowest"), rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        everyone = hccl4py.init()
        figure = {"latency": latency, "recovery": recovery, "mesh": mesh}[sys.argv[1]](everyone)
        if everyone.rank == everyone.size - 1:
            print(figure)
    else:
        print(costs())
