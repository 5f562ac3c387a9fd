"""The all-reduce of decoding, beside DeepSpeed's shared-memory kernel, on 2 ranks."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import hccl4py
import peers
from cases import KIB, MIB, name_size
from overheads import table

DEEPSPEED = peers.ENVIRONMENTS / "deepspeed"
CASES = [("bfloat16", size) for size in (4 * KIB, 14 * KIB, 64 * KIB, MIB, 16 * MIB)] + [
    ("float32", size) for size in (4 * KIB, 256 * KIB, 16 * MIB)
]
LAUNCHES = 5


def deepspeed_kernel() -> Any:
    """Build only that extension, as DeepSpeed does at its first use."""
    from torch.utils import cpp_extension

    if not DEEPSPEED.exists():
        install = ["install", "-q", "--no-deps", "--target", DEEPSPEED, "deepspeed==0.20.4"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    sources = DEEPSPEED / "deepspeed/ops/csrc/cpu"
    return cpp_extension.load(
        "deepspeed_shm_comm",
        [str(sources / "comm" / name) for name in ("shm_interface.cpp", "shm.cpp")],
        extra_cflags=["-O3", "-fopenmp", "-march=native"],
        extra_include_paths=[str(sources / "includes")],
        build_directory=str(DEEPSPEED),
    )


def rank_times(comm: hccl4py.Communicator) -> list[list[float]]:
    """Return each contender's microseconds for each case. The tensor is rewritten for each call."""
    import torch
    import torch.distributed as dist

    import hccl4py.torch  # noqa: F401

    os.environ["LOCAL_SIZE"] = "2"
    dist.init_process_group("hccl4py")
    deepspeed_kernel().initialize(comm.size, comm.rank)
    contenders = dist.all_reduce, comm.all_reduce, torch.ops.deepspeed.inference_all_reduce_.default

    def mean(call: Any, x: torch.Tensor) -> float:
        calls, total = min(2000, 256 * MIB // x.nbytes), 0.0
        comm.barrier()
        for _ in range(calls):
            x.fill_(comm.rank + 1)
            start = time.perf_counter()
            call(x)
            total += time.perf_counter() - start
        assert x.eq(3).all()
        return comm.all_reduce(1e6 * total / calls, op="max")

    times = []
    for name, size in CASES:
        x = torch.empty(size, dtype=torch.uint8).view(getattr(torch, name))
        rounds = [[mean(call, x) for call in contenders] for _ in range(5)]
        times.append([*map(statistics.median, zip(*rounds, strict=True))])
    # DeepSpeed leaves its shared memory behind.
    ending = f"_{os.environ['MASTER_PORT']}_{comm.rank}"
    for path in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*{ending}"):
        path.unlink()
    return times


def compare() -> str:
    """Return the table."""
    deepspeed_kernel()
    launches = [hccl4py.spawn(rank_times, 2)[0] for _ in range(LAUNCHES)]
    rows = []
    for (name, size), *runs in zip(CASES, *launches, strict=True):
        *ours, theirs = times = [*map(statistics.median, zip(*runs, strict=True))]
        ratios = (f"{theirs / own:.2f}{' **slower**' * (theirs < own)}" for own in ours)
        rows.append((name, name_size(size), *map(peers.name_time, times), *ratios))
    names = "`dist.all_reduce`", "`comm.all_reduce`", "DeepSpeed"
    return table(("Type", "Size", *names, "Ratio, `dist`", "Ratio, `comm`"), rows)


if __name__ == "__main__":
    print(compare())
