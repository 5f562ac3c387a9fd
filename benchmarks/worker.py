"""One rank of a comparison. Every library gets the same buffers, loop and check.

Usage: worker.py {hccl4py,mpi,Gloo} CASES_AS_JSON
"""

from __future__ import annotations

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import patterns

Timed = Callable[[], object]
REPEATS = 5
STREAM = 100
partial = functools.partial


class Ours:
    def __init__(self) -> None:
        import hccl4py

        self.comm = hccl4py.init()
        self.rank, self.size, self.barrier = self.comm.rank, self.comm.size, self.comm.barrier

    def device_array(self, like: np.ndarray) -> np.ndarray:
        return np.asarray(self.comm.empty(like.shape, like.dtype))

    def slowest(self, seconds: float) -> float:
        return self.comm.all_reduce(seconds, op="max")

    def bind(self, operation: str, x: np.ndarray, out: np.ndarray) -> Timed | None:
        if operation == "broadcast":
            return partial(self.comm.broadcast, out)
        if operation == "reduce":
            return partial(self.comm.reduce, x, out if self.rank == 0 else None, root=0)
        if operation == "send":
            return partial(self.comm.send, x, 1 - self.rank)
        if operation == "recv":
            return partial(self.comm.recv, out, 1 - self.rank)
        return partial(getattr(self.comm, operation), x, out)

    def queue_then_wait(self, x: np.ndarray, outs: list[np.ndarray]) -> None:
        for work in [self.comm.all_reduce(x, out, async_op=True) for out in outs]:
            work.wait()


class Mpi:
    def __init__(self) -> None:
        import mpi4py

        mpi4py.rc.thread_level = "single"
        from mpi4py import MPI

        self.mpi, self.comm = MPI, MPI.COMM_WORLD
        self.rank, self.size, self.barrier = self.comm.rank, self.comm.size, self.comm.Barrier

    def slowest(self, seconds: float) -> float:
        return self.comm.allreduce(seconds, op=self.mpi.MAX)

    def bind(self, operation: str, x: np.ndarray, out: np.ndarray) -> Timed | None:
        if x.dtype != np.float32:
            return None
        return {
            "all_reduce": partial(self.comm.Allreduce, self.mpi.IN_PLACE if x is out else x, out),
            "reduce": partial(self.comm.Reduce, x, out),
            "reduce_scatter": partial(self.comm.Reduce_scatter_block, x, out),
            "all_gather": partial(self.comm.Allgather, x, out),
            "all_to_all": partial(self.comm.Alltoall, x, out),
            "broadcast": partial(self.comm.Bcast, out),
            "send": partial(self.comm.Send, x, 1 - self.rank),
            "recv": partial(self.comm.Recv, out, 1 - self.rank),
        }[operation]

    def queue_then_wait(self, x: np.ndarray, outs: list[np.ndarray]) -> None:
        for request in [self.comm.Iallreduce(x, out) for out in outs]:
            request.Wait()


class Gloo:
    def __init__(self) -> None:
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        self.torch, self.dist = torch, dist
        self.rank, self.size, self.barrier = dist.get_rank(), dist.get_world_size(), dist.barrier

    def slowest(self, seconds: float) -> float:
        value = self.torch.tensor([seconds], dtype=self.torch.float64)
        self.dist.all_reduce(value, self.dist.ReduceOp.MAX)
        return value.item()

    def bind(self, operation: str, x: np.ndarray, out: np.ndarray) -> Timed | None:
        if x.dtype != np.float32:
            return None
        source, target, dist = self.torch.from_numpy(x), self.torch.from_numpy(out), self.dist
        if x is out and operation == "all_reduce":
            return partial(dist.all_reduce, target)
        return {
            # torch reduces only in place.
            "all_reduce": lambda: dist.all_reduce(target.copy_(source)),
            "reduce": lambda: dist.reduce(target.copy_(source), 0),
            "reduce_scatter": partial(dist.reduce_scatter_single, target, source),
            "all_gather": partial(dist.all_gather_single, target, source),
            "all_to_all": partial(dist.all_to_all_single, target, source),
            "broadcast": partial(dist.broadcast, target, 0),
            "send": partial(dist.send, source, 1 - self.rank),
            "recv": partial(dist.recv, target, 1 - self.rank),
        }[operation]


def data_of(rank: int, count: int, dtype: Any) -> np.ndarray:
    return np.resize(((np.arange(251) * (rank + 3)) % 17).astype(dtype), count)


def expected(operation: str, rank: int, size: int, count: int, dtype: Any) -> np.ndarray:
    """Return the output for inputs of `count` elements."""
    inputs = (data_of(source, count, dtype) for source in range(size))
    if "reduce" in operation:
        total = functools.reduce(np.add, inputs)
        return total.reshape(size, -1)[rank] if operation == "reduce_scatter" else total
    if operation == "all_gather":
        return np.concatenate(list(inputs))
    if operation == "all_to_all":
        return np.concatenate([each.reshape(size, -1)[rank] for each in inputs])
    return data_of(0 if operation == "broadcast" else 1 - rank, count, dtype)


def make_call(
    library: Any, operation: str, variant: str, x: np.ndarray, out: np.ndarray
) -> Timed | None:
    if operation == "ping_pong":
        first, second = (
            library.bind(name, x, out) for name in ("send", "recv")[:: 1 - 2 * library.rank]
        )
        if variant != "fresh":
            return first and (lambda: (first(), second()))
        source = x.copy()
        return lambda: (np.copyto(x, source), first(), second(), out.max())
    if operation == "stream":
        transfer = library.bind("send" if library.rank else "recv", x, out)
        return lambda: [transfer() for _ in range(STREAM)]
    if variant in ("asynchronous", "100 at once"):
        outs = [out, *(out.copy() for _ in range(99 * (variant != "asynchronous")))]
        return None if isinstance(library, Gloo) else partial(library.queue_then_wait, x, outs)
    call = library.bind(operation, x, out)
    if call is None or variant != "fresh":
        return call
    original = x.copy()
    return lambda: (np.copyto(x, original), call(), out.max())


def time_call(library: Any, call: Timed, calls: int) -> float:
    library.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return library.slowest(time.perf_counter() - start) / calls


def time_from_rest(library: Any, call: Timed, calls: int) -> float:
    """On a long link the ranks leave a barrier far apart, so they start by the machine's clock."""
    start = library.slowest(time.monotonic()) + 0.1
    time.sleep(max(start - time.monotonic(), 0))
    for _ in range(calls):
        call()
    return (library.slowest(time.monotonic()) - start) / calls


def time_in_loops(library: Any, call: Timed, is_crowded: bool) -> float:
    """Return the median of some loops, in microseconds per call."""
    # A loop must span many of the scheduler's time slices where processes compete for the cores.
    loop_seconds = 0.1 if is_crowded or library.size > 2 else 0.02
    calls = 2
    for _ in range(3):
        calls = max(3, min(100 * calls, int(loop_seconds / time_call(library, call, calls))))
    return 1e6 * statistics.median(time_call(library, call, calls) for _ in range(REPEATS))


def measure_pattern(library: Any, name: str, size_bytes: int) -> float | None:
    if isinstance(library, Gloo):
        return None
    job = patterns.Job(library.comm, getattr(library, "mpi", None))
    call, wanted = patterns.PATTERNS[name](job, size_bytes)
    microseconds = time_in_loops(library, call, False)
    np.testing.assert_equal(call(), wanted)
    return microseconds / (patterns.AWAITS if name.endswith("await") else 1)


def measure(library: Any, operation: str, size_bytes: int, variant: str) -> float | None:
    if operation in patterns.PATTERNS:
        return measure_pattern(library, operation, size_bytes)
    dtype: Any = np.dtype(np.float32)
    if variant in ("float16", "bfloat16"):
        if not isinstance(library, Ours):
            return None
        import ml_dtypes  # noqa: F401  (It teaches NumPy the name bfloat16.)

        dtype = np.dtype(variant)
    count = size_bytes // dtype.itemsize // (library.size if operation == "all_gather" else 1)
    x = data_of(library.rank, count, dtype)
    wanted = expected(operation, library.rank, library.size, count, dtype)
    out = x if variant == "in place" or operation == "broadcast" else np.zeros_like(wanted)
    if variant == "device" and isinstance(library, Ours):
        x, out = library.device_array(x), library.device_array(out)
        x[:] = data_of(library.rank, count, dtype)
    call = make_call(library, operation, variant, x, out)
    if call is None:
        return None

    def check() -> None:
        out[:] = 0
        x[:] = data_of(library.rank, count, dtype)
        call()
        has_result = library.rank == 0 or operation not in ("reduce", "stream")
        if has_result and not np.array_equal(out, wanted):
            sys.exit(f"wrong result in {operation} of {size_bytes} bytes")

    check()
    if variant == "in place":
        x[:] = 0  # Repeated sums would overflow.
    if variant == "from rest":
        calls = 8 if operation == "ping_pong" else 1
        # The first calls let TCP open its window.
        return statistics.median([time_from_rest(library, call, calls) for _ in range(6)][3:]) * 1e6
    microseconds = time_in_loops(library, call, variant == "busy")
    check()
    return microseconds / (2 if operation == "ping_pong" else 1)


def main() -> None:
    library = {"hccl4py": Ours, "mpi": Mpi, "Gloo": Gloo}[sys.argv[1]]()
    times = [measure(library, **case) for case in json.loads(sys.argv[2])]
    if library.rank == 0:
        print("TIMES", json.dumps(times), flush=True)
    library.barrier()


if __name__ == "__main__":
    main()
