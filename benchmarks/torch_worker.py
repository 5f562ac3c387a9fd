"""One rank of the torch.distributed benchmark. Usage: torch_worker.py BACKEND"""

from __future__ import annotations

import json
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import hccl4py.torch  # noqa: F401

SIZES = {"8 B": 8, "1 MiB": 1 << 20, "16 MiB": 16 << 20}


def microseconds(prepare: Callable[[], object], timed: Callable[[], object], calls: int) -> float:
    """Return the slowest rank's mean, after a tenth as many calls to warm up."""
    dist.barrier()
    times = []
    for _ in range(calls + calls // 10 + 1):
        prepare()
        start = time.perf_counter()
        timed()
        times.append(time.perf_counter() - start)
    mean = torch.tensor(statistics.mean(times[-calls:]) * 1e6)
    dist.all_reduce(mean, dist.ReduceOp.MAX)
    return mean.item()


def all_reduce(size_bytes: int, call: Callable[[torch.Tensor], object] = dist.all_reduce) -> float:
    x = torch.empty(size_bytes // 4)
    calls = min(2000, (1 << 29) // size_bytes)
    taken = microseconds(lambda: x.fill_(dist.get_rank() + 1), lambda: call(x), calls)
    assert x.eq(sum(range(dist.get_world_size() + 1))).all()
    return taken


def future_of(x: torch.Tensor) -> torch.futures.Future:
    return dist.all_reduce(x, async_op=True).get_future()


def large_calls(size_bytes: int = 24 << 20) -> dict[str, float]:
    """Return the times of calls whose tensors are not plain floats in one piece."""
    size, count = dist.get_world_size(), size_bytes // 4
    bits = torch.empty(count, dtype=torch.int32)
    image = torch.empty(count // (64 * 56 * 56), 64, 56, 56, memory_format=torch.channels_last)
    ins, outs = ([torch.empty(count // size) for _ in range(size)] for _ in range(2))
    calls: dict[str, tuple[list[torch.Tensor], Callable[[], object]]] = {
        "BOR": ([bits], lambda: dist.all_reduce(bits, dist.ReduceOp.BOR)),
        "channels_last": ([image], lambda: dist.all_reduce(image)),
        "queued": ([image], lambda: dist.all_reduce(image, async_op=True).wait()),
        "all_gather": (ins[:1], lambda: dist.all_gather(outs, ins[0])),
        "scatter": (ins, lambda: dist.scatter(outs[0], None if dist.get_rank() else ins)),
    }
    return {
        name: microseconds(lambda inputs=inputs: [x.fill_(1) for x in inputs], call, 10)
        for name, (inputs, call) in calls.items()
    }


def many_futures() -> float:
    """Return the time for each of 100 that are outstanding at once."""
    xs = torch.empty(100, 2)
    return microseconds(xs.normal_, lambda: torch.futures.wait_all([*map(future_of, xs)]), 10) / 100


def round_trip() -> float:
    """With a tag, and back to a receive from any source."""
    x = torch.empty(2)

    def exchange() -> None:
        if dist.get_rank() == 0:
            dist.send(x, 1, tag=1)
            dist.recv(x, tag=2)
        else:
            dist.recv(x, 0, tag=1)
            dist.send(x, 0, tag=2)

    return microseconds(x.normal_, exchange, 1000)


def network() -> nn.Module:
    """3.2 million parameters."""
    return nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.ReLU()) for _ in range(12)))


def sharded(model: nn.Module) -> nn.Module:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.children():
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def step(model: nn.Module) -> float:
    """Forward and backward. The optimiser is left out, since FSDP2 shards its work."""
    x = torch.empty(64, 512)

    def prepare() -> None:
        x.normal_()
        model.zero_grad()

    return microseconds(prepare, lambda: model(x).square().mean().backward(), 40)


@torch.inference_mode()
def token(layers: int = 12, width: int = 512, head: int = 64, context: int = 128) -> float:
    """One token of a transformer whose heads and hidden units are divided among the ranks."""
    own = width // dist.get_world_size()
    shapes = [(width, 3 * own), (own, width), (width, 4 * own), (4 * own, width)]
    weights = [[torch.randn(shape) / width for shape in shapes] for _ in range(layers)]
    caches = torch.randn(layers, 2, own // head, context, head)
    embedding = torch.empty(1, width)

    def decode() -> None:
        x = embedding
        for (to_heads, from_heads, up, down), cache in zip(weights, caches, strict=True):
            query, *new = (nn.functional.rms_norm(x, [width]) @ to_heads).view(3, -1, 1, head)
            cache[:, :, -1:] = torch.stack(new)
            attended = nn.functional.scaled_dot_product_attention(query, *cache)
            dist.all_reduce(y := attended.view(1, own) @ from_heads)
            x = x + y
            dist.all_reduce(y := nn.functional.gelu(nn.functional.rms_norm(x, [width]) @ up) @ down)
            x = x + y

    return microseconds(embedding.normal_, decode, 100)


def main() -> None:
    dist.init_process_group(sys.argv[1])
    times = {name: all_reduce(size) for name, size in SIZES.items()}
    times["future"] = all_reduce(8, lambda x: future_of(x).wait())
    times["callback"] = all_reduce(8, lambda x: future_of(x).then(torch.Future.value).wait())
    times["future, 100 KiB"] = all_reduce(100 << 10, lambda x: future_of(x).wait())
    times |= large_calls()
    times["futures"] = many_futures()
    times["round trip"] = round_trip()
    times["computing"] = step(network())
    times["DDP"] = step(nn.parallel.DistributedDataParallel(network())) - times["computing"]
    times["FSDP2"] = step(sharded(network())) - times["computing"]
    times["token"] = token()
    if dist.get_rank() == 0:
        print("TIMES", json.dumps(times), flush=True)
    dist.barrier()
    os._exit(0)  # Gloo sometimes aborts while the interpreter ends.


if __name__ == "__main__":
    main()
