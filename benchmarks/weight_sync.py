"""broadcast_named of a model's state dict on 2 ranks, beside one flat broadcast and Gloo's loop."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import overheads

ROUNDS = 9
FLAT, LOOP = "One flat `broadcast` of the same bytes", "Gloo's `broadcast` of each tensor, in place"


def shapes() -> dict[str, tuple[int, ...]]:
    """Those of a Llama with 33 layers: 299 tensors, and 498 MB in bfloat16."""
    layer = {"q": (768, 768), "k": (256, 768), "v": (256, 768), "o": (768, 768)}
    layer |= {
        "gate": (2176, 768),
        "up": (2176, 768),
        "down": (768, 2176),
        "n1": (768,),
        "n2": (768,),
    }
    named = {f"{index}.{name}": shape for index in range(33) for name, shape in layer.items()}
    return {"embedding": (42000, 768), **named, "norm": (768,)}


def status_mib(field: str) -> float:
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def rank() -> None:
    import torch
    import torch.distributed as dist

    import hccl4py

    dist.init_process_group("gloo")
    comm = hccl4py.init()
    model = {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes().items()}
    flat = torch.ones(sum(each.numel() for each in model.values()), dtype=torch.bfloat16)
    items = None if comm.rank else model

    def load(pairs: list[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in pairs:
            model[name].copy_(tensor)

    cases: dict[str, Callable[[], object]] = {
        FLAT: lambda: comm.broadcast(flat),
        "`broadcast` of the dict, in place": lambda: comm.broadcast(model),
        "`broadcast_named`, with `on_bucket`": lambda: comm.broadcast_named(items, on_bucket=len),
        "The same, from a generator": lambda: comm.broadcast_named(
            items and iter(items.items()), on_bucket=len
        ),
        "The same, with each bucket copied into a model": lambda: comm.broadcast_named(
            items, on_bucket=load
        ),
        "`broadcast_named`, into a new dict": lambda: comm.broadcast_named(items),
        LOOP: lambda: [dist.broadcast(each, 0) for each in model.values()],
    }
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, case in cases.items():
            for each in (flat, *model.values()):
                each.add_(1)  # As a step of training would.
            comm.barrier()
            start = time.perf_counter()
            result = case()
            comm.barrier()
            times[name].append(time.perf_counter() - start)
            del result

    extra = []
    for copies in (1, 10):
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")  # Resets the peak.
        before = status_mib("VmHWM")
        many = ((f"{copy}.{name}", x) for copy in range(copies) for name, x in model.items())
        comm.broadcast_named(items and many, on_bucket=len, bucket_bytes=64 << 20)
        extra.append(comm.all_reduce(status_mib("VmHWM") - before, op="max"))
    if comm.rank == 0:
        print(json.dumps([{name: statistics.median(each) for name, each in times.items()}, extra]))
    dist.destroy_process_group()


def compare() -> str:
    """Return the table."""
    command = [sys.executable, "-m", "hccl4py", "run", "-n", "2", __file__, "rank"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    runs = [
        json.loads(subprocess.check_output([*prefix, *command], env=environment, timeout=900))
        for prefix in ([], ["chrt", "-b", "0"])  # The second scheduler often suits Gloo better.
    ]
    times, extra = runs[0]
    times[LOOP] = min(run[0][LOOP] for run in runs)
    rows = [
        (
            name,
            f"{seconds * 1e3:.0f}",
            f"{times[FLAT] / seconds:.2f}",
            f"{times[LOOP] / seconds:.1f}",
        )
        for name, seconds in times.items()
    ]
    table = overheads.table(("Case", "ms", "Speed, as a share of the flat", "Times Gloo's"), rows)
    return (
        f"{table}\nWith `on_bucket` and buckets of 64 MiB, a rank's peak memory grows by at most "
        f"{extra[0]:.0f} MiB, and by {extra[1]:.0f} MiB for a model ten times as large.\n"
    )


if __name__ == "__main__":
    rank() if sys.argv[1:] else print(compare())
