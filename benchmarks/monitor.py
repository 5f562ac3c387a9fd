"""What the monitor adds to a call, on a stand-in for CANN whose operators take no time.

Usage: monitor.py   (prints Markdown; two machines need root, to make namespaces)
"""

from __future__ import annotations

import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import hccl4py
from overheads import table

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import blind_chip
import harness
from hosts import Hosts, spread_results

CALLS, LAUNCHES = 200, 5


def wait_for_peer(rank: int) -> None:
    """Wait by a file, since the stand-in's operators let a rank finish long before its peer."""
    folder = Path(os.environ["BLIND_CHIP_FOLDER"])
    (folder / f"finished-{rank}").touch()
    peers = folder / f"finished-{1 - rank}"
    harness.eventually(peers.exists)
    peers.unlink()


def costs() -> tuple[float, float]:
    """Return the microseconds to submit a flat all-reduce, and for a blocking method."""
    with hccl4py.init() as comm:
        x, stream = comm.empty(2, "float32"), hccl4py.acl.create_stream()
        kinds = hccl4py.types.HCCL_DATA_TYPE_FP32, hccl4py.types.HCCL_REDUCE_SUM
        flat = comm.handle, x.address, x.address, 2, *kinds, stream
        submitting, blocking = [], []
        for _ in range(100):
            start = time.perf_counter()
            for _ in range(CALLS):
                hccl4py.all_reduce(*flat)
            submitting.append(time.perf_counter() - start)
            time.sleep(0.02)  # A chip would spend time on those calls, in which the twins catch up.
            comm.all_reduce(x)
            start = time.perf_counter()
            for _ in range(CALLS):
                comm.all_reduce(x)
            blocking.append(time.perf_counter() - start)
        wait_for_peer(comm.rank)
        return tuple(statistics.median(each) / CALLS * 1e6 for each in (submitting, blocking))


def compare() -> str:
    """Return a table of the medians of several launches, taken in turns."""
    import monitor  # The ranks find the function by its module's name.

    harness.FOLDERS.append(str(Path(__file__).parent))
    rows = []
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        variables = blind_chip.build(Path(folder)) | {
            "BLIND_CHIP_FOLDER": folder,
            "BLIND_CHIP_INSTANT": "1",
            "HCCL4PY_SECRET": os.urandom(16).hex(),
        }
        places = {"one machine": lambda **more: harness.results(2, monitor.costs, **more)}
        if os.geteuid() == 0:
            hosts = stack.enter_context(Hosts(2))
            places["two machines"] = lambda **more: spread_results(
                hosts, (0, 1), monitor.costs, **more
            )
        for place, launch in places.items():
            runs = [
                [launch(**variables, HCCL4PY_MONITOR=setting)[0] for setting in "01"]
                for _ in range(LAUNCHES)
            ]
            for index, case in enumerate(("Submitting a call", "A blocking call")):
                off, on = (statistics.median(run[i][index] for run in runs) for i in (0, 1))
                rows.append((f"{case}, {place}", f"{off:.2f}", f"{on:.2f}", f"{on - off:.2f}"))
    return table(("Case (µs)", "Without", "With", "Added"), rows)


if __name__ == "__main__":
    print(compare())
