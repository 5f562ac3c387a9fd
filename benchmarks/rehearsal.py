"""What rehearsal costs beside the plain CPU: operators, a training step and a collective."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import overheads
import peers

ROUNDS = 15


def medians(*sides: Callable[[], object], calls: int) -> list[float]:
    """Return each side's microseconds for a call. They take turns, so they meet the same noise."""
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(ROUNDS):
        for side, own in zip(sides, times, strict=True):
            start = time.perf_counter()
            for _ in range(calls):
                side()
            own.append((time.perf_counter() - start) / calls * 1e6)
    return [*map(statistics.median, times)]


def operators() -> dict[str, list[float]]:
    import torch
    from torch import nn

    def add(count: int, device: str) -> Callable[[], object]:
        a, b = torch.randn(2, count).to(device)
        return lambda: a + b

    def add_in_place(device: str) -> Callable[[], object]:
        a, b = torch.randn(2, 16).to(device)
        return lambda: a.add_(b)

    def step(device: str) -> Callable[[], object]:
        """4.1 million parameters, and 512 tokens."""
        block = nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True)
        layers = nn.TransformerEncoder(block, 4, enable_nested_tensor=False)
        model = nn.ModuleList([nn.Embedding(1800, 256), layers, nn.Linear(256, 1800)]).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        causal = nn.Transformer.generate_square_subsequent_mask(128).to(device)

        def run() -> None:
            tokens = torch.randint(1800, (4, 129)).to(device)
            logits = model[2](model[1](model[0](tokens[:, :-1]), causal, is_causal=True))
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()

        return run

    devices = "cpu", "npu"
    return {
        "`a + b`, 16 elements": medians(*(add(16, each) for each in devices), calls=2000),
        "`a.add_(b)`, 16 elements": medians(*map(add_in_place, devices), calls=2000),
        "`a + b`, 4 MiB": medians(*(add(1 << 20, each) for each in devices), calls=20),
        "A transformer's training step, 4.1 M parameters": medians(*map(step, devices), calls=1),
    }


def collectives() -> dict[str, list[float]]:
    import numpy as np

    import hccl4py

    def timed(comm: hccl4py.Communicator, x: object) -> list[float]:
        return medians(lambda: comm.all_reduce(x, op="max"), comm.barrier, calls=1)[:1]

    with hccl4py.init() as comm:
        return {
            f"`all_reduce` of {kind}, {mib} MiB": timed(comm, make(mib << 18, "float32"))
            for kind, make in (("a NumPy array", np.ones), ("device memory", comm.empty))
            for mib in (16, 128)
        }


def launch(case: str, ranks: int, *options: str) -> dict[str, list[float]]:
    path = [os.path.join(sys.prefix, "torch_npu")] * (case == "operators")
    command = [sys.executable, "-m", "hccl4py", "run", "-n", str(ranks), *options, __file__, case]
    environment = {**os.environ, "PYTHONPATH": ":".join(path), "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, env=environment, timeout=900))


def compare() -> str:
    """Return the table."""
    times = launch("operators", 1, "--chip", "a2")
    plain, rehearsed = launch("collectives", 2), launch("collectives", 2, "--chip", "a2")
    times |= {case: plain[case] + rehearsed[case] for case in plain}
    rows = [
        (case, peers.name_time(cpu), peers.name_time(npu), f"{npu / cpu:.2f}")
        for case, (cpu, npu) in times.items()
    ]
    return overheads.table(("Case (µs)", "Plain", "Rehearsal", "Ratio"), rows)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print(compare())
    else:
        found = {"operators": operators, "collectives": collectives}[sys.argv[1]]()
        if os.environ["RANK"] == "0":
            print(json.dumps(found))
