"""How init and a small call grow with the number of ranks, as threads of a C++ program."""

from __future__ import annotations

import math
import statistics
import subprocess
import sys

import overheads
import peers

SIZES = (64, 256, 1024)


def measure() -> str:
    """Return the table."""
    sdk = subprocess.check_output([sys.executable, "-m", "hccl4py", "sdk"], text=True).strip()
    program = peers.ENVIRONMENTS.parent / "many_ranks"
    flags = f"-std=c++20 -O2 -pthread -I{sdk}/include -L{sdk}/lib64 -Wl,-rpath,{sdk}/lib64".split()
    source = peers.HERE / "many_ranks.cpp"
    subprocess.run(["c++", *flags, source, "-o", program, "-lhccl", "-lascendcl"], check=True)
    rows, calls = [], []
    for size in SIZES:
        launches = [subprocess.check_output([program, str(size)]).split() for _ in range(3)]
        init, call = (statistics.median(map(float, each)) for each in zip(*launches, strict=True))
        rows.append((f"{size:,}", f"{init / 1e6:.2f}", peers.name_time(call)))
        calls.append(call)
    power = math.log(calls[-1] / calls[0], SIZES[-1] / SIZES[0])
    table = overheads.table(("Ranks", "Init and the first call (s)", "All-reduce, 8 B (µs)"), rows)
    return f"{table}\nThe call's time grows as the number of ranks to the power {power:.2f}.\n"


if __name__ == "__main__":
    print(measure())
