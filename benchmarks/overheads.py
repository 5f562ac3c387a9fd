"""What is not the moving of data: the cost of a call, of starting, of waiting, and memory.

Usage: overheads.py   (prints Markdown)
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import hccl4py
from cases import MIB, name_size
from hccl4py import Communicator, acl, spawn, types

FP32, SUM = types.HCCL_DATA_TYPE_FP32, types.HCCL_REDUCE_SUM
P, U64, U32 = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32
Rows = list[tuple[str, ...]]

# The C name and each argument's kind: Pointer, coUnt, Type, Op, Rank, List, Matrix or Items.
OPERATORS = {
    "all_reduce": ("HcclAllReduce", "PPUTO"),
    "reduce": ("HcclReduce", "PPUTOR"),
    "broadcast": ("HcclBroadcast", "PUTR"),
    "all_gather": ("HcclAllGather", "PPUT"),
    "all_gather_v": ("HcclAllGatherV", "PUPLLT"),
    "scatter": ("HcclScatter", "PPUTR"),
    "reduce_scatter": ("HcclReduceScatter", "PPUTO"),
    "reduce_scatter_v": ("HcclReduceScatterV", "PLLPUTO"),
    "all_to_all": ("HcclAlltoAll", "PUTPUT"),
    "all_to_all_v": ("HcclAlltoAllV", "PLLTPLLT"),
    "all_to_all_vc": ("HcclAlltoAllVC", "PMTPT"),
    "send": ("HcclSend", "PUTR"),
    "recv": ("HcclRecv", "PUTR"),
    "batch_send_recv": ("HcclBatchSendRecv", "I"),
}


class Item(ctypes.Structure):
    _fields_ = (("kind", U32), ("buf", P), ("count", U64), ("type", U32), ("peer", U32))


def nanoseconds(*statements: str, **names: object) -> list[float]:
    """Time the statements in turns, and return each one's best."""
    timers = [timeit.Timer(statement, globals=names) for statement in statements]
    rounds = [[timer.timeit(10_000) * 1e5 for timer in timers] for _ in range(60)]
    return [min(times) for times in zip(*rounds, strict=True)]


def call_costs() -> Rows:
    """Runs with the back end set to a library whose operators return at once."""
    library = ctypes.CDLL(f"{os.environ['ASCEND_HOME_PATH']}/lib64/libhccl.so")
    item = (0, 1 << 40, 1024, FP32, 1)
    values = {
        "P": 1 << 40,
        "U": 1024,
        "T": FP32,
        "O": SUM,
        "R": 1,
        "L": [1024] * 8,
        "M": [1024] * 64,
    }
    rows = []
    for name, (symbol, kinds) in OPERATORS.items():
        function = getattr(library, symbol)
        function.argtypes = [
            *({"U": U64, "T": U32, "O": U32, "R": U32}.get(kind, P) for kind in kinds),
            *[U32] * (kinds == "I"),
            P,
            P,
        ]
        # The wrapper that a ctypes client writes: convert the lists, call, and check the code.
        parameters = ", ".join(f"a{i}" for i in range(len(kinds)))
        converted = {"L": "List(*a{})", "M": "Matrix(*a{})", "I": "Items(*a{}), 2"}
        arguments = ", ".join(converted.get(kind, "a{}").format(i) for i, kind in enumerate(kinds))
        names: dict[str, Any] = {
            "function": function,
            "List": U64 * 8,
            "Matrix": U64 * 64,
            "Items": Item * 2,
        }
        exec(
            f"def wrapper(comm, {parameters}, stream):\n"
            f" if function({arguments}, comm, stream): raise OSError",
            names,
        )
        names |= {f"a{i}": values.get(kind) for i, kind in enumerate(kinds)}
        names |= {
            "ours": getattr(hccl4py, name),
            "items": [hccl4py.HcclSendRecvItem(*item)] * 2,
            "structs": [Item(*item)] * 2,
        }
        ours, theirs = nanoseconds(
            f"ours(1, {'items' if kinds == 'I' else parameters}, 1)",
            f"wrapper(1, {'structs' if kinds == 'I' else parameters}, 1)",
            **names,
        )
        rows.append((f"`{name}`", f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.1f}"))
    return rows


def flat_api() -> str:
    source = "".join(f"int {symbol}(void) {{ return 0; }}\n" for symbol, _ in OPERATORS.values())
    source += "int HcclGetRankSize(void* comm, unsigned* size) { *size = 8; return 0; }\n"
    with tempfile.TemporaryDirectory() as root:
        os.mkdir(f"{root}/lib64")
        for name in ("hccl", "ascendcl"):
            subprocess.run(
                ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", f"{root}/lib64/lib{name}.so"],
                input=source,
                text=True,
                check=True,
            )
        environment = {**os.environ, "ASCEND_HOME_PATH": root, "HCCL4PY_BACKEND": "cann"}
        return subprocess.check_output(
            [sys.executable, __file__, "calls"], env=environment, text=True
        )


def added_by_communicator() -> list[float]:
    import torch

    with hccl4py.init() as comm:
        x, out, stream = np.ones(2, np.float32), np.ones(2, np.float32), acl.create_stream()
        flat, *others = nanoseconds(
            "flat(handle, a, b, 2, FP32, SUM, stream); synchronize(stream)",
            "comm.all_reduce(x, out)",
            "comm.all_reduce(t, u)",
            flat=hccl4py.all_reduce,
            synchronize=acl.synchronize_stream,
            handle=comm.handle,
            a=x.ctypes.data,
            b=out.ctypes.data,
            FP32=FP32,
            SUM=SUM,
            stream=stream,
            comm=comm,
            x=x,
            out=out,
            t=torch.ones(2),
            u=torch.ones(2),
        )
    return [other - flat for other in others]


def import_milliseconds() -> float:
    code = "import time; start = time.perf_counter(); import hccl4py; "
    code += "print(time.perf_counter() - start)"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)) * 1e3


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def creation_milliseconds(comm: Communicator) -> float:
    times = []
    for _ in range(9):
        root_info = comm.broadcast_object(hccl4py.get_root_info() if comm.rank == 0 else None)
        comm.barrier()
        start = time.perf_counter()
        with Communicator(comm.size, root_info, comm.rank):
            times.append(comm.all_reduce(time.perf_counter() - start, op="max"))
    return min(times) * 1e3


def proportional_mib() -> float:
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    fields = {line.split(":")[0]: line.split()[1] for line in lines[1:]}
    return (int(fields["Pss_Anon"]) + int(fields["Pss_Shmem"])) / 1024


def extra_mib(world: Communicator, size_bytes: int) -> float:
    x, out = np.ones(size_bytes // 4, np.float32), np.ones(size_bytes // 4, np.float32)
    world.barrier()
    before = proportional_mib()
    with world.split(0) as comm:
        for _ in range(3):
            comm.all_reduce(x, out)
            comm.all_to_all(x, out)
            comm.batch_send_recv(
                [(x, (comm.rank + 1) % comm.size)], [(out, (comm.rank - 1) % comm.size)]
            )
        comm.barrier()
        return comm.all_reduce(proportional_mib() - before, op="max")


def growth(comm: Communicator, sizes: list[int]) -> list[float]:
    """Return processor microseconds per rank and MiB."""
    costs = []
    for size in sizes:
        x, out = np.ones(size // 4, np.float32), np.ones(size // 4, np.float32)
        comm.all_reduce(x, out)
        start = time.process_time()
        for _ in range(3):
            comm.all_reduce(x, out)
        costs.append(
            comm.all_reduce(time.process_time() - start, op="avg") / 3 / (size / MIB) * 1e6
        )
    return costs


def overlap() -> list[float]:
    """Return seconds: queuing, alone, computing, both. One rank, so that a core is free."""
    with hccl4py.init() as comm:
        x, out, stream = (
            np.ones(32 * MIB, np.float32),
            np.ones(32 * MIB, np.float32),
            acl.create_stream(),
        )

        arguments = (comm.handle, x.ctypes.data, out.ctypes.data, x.size, FP32, SUM, stream)

        def queue() -> None:
            hccl4py.all_reduce(*arguments)

        def wait() -> None:
            acl.synchronize_stream(stream)

        def compute() -> None:
            sum(range(1_500_000))

        rounds = [
            (
                seconds_of(queue),
                seconds_of(wait),
                seconds_of(compute),
                seconds_of(lambda: (queue(), compute(), wait())),
            )
            for _ in range(9)
        ]
    return [min(times) for times in zip(*rounds, strict=True)]


def queuing_microseconds(world: Communicator, outstanding: int) -> float:
    """Return the processor time to queue one more call behind so many, each on its own array."""
    times = []
    with world.split(0) as comm:
        for _ in range(9):
            arrays = [np.ones(4, np.float32) for _ in range(outstanding + 100)]
            if comm.rank == 1:
                world.barrier()
            for x in arrays[:outstanding]:
                comm.all_reduce(x, async_op=True)
            start = time.thread_time()
            for x in arrays[outstanding:]:
                comm.all_reduce(x, async_op=True)
            times.append((time.thread_time() - start) / 100)
            if comm.rank == 0:
                world.barrier()
            comm.barrier()
    return sorted(times)[len(times) // 2] * 1e6


def time_ratio(
    comm: Communicator, first: Callable[[], object], second: Callable[[], object]
) -> float:
    """Time two collective calls in turns, and return the ratio of their medians."""
    times: list[list[float]] = [[], []]
    for _ in range(101):
        for call, own in zip((first, second), times, strict=True):
            comm.barrier()
            own.append(seconds_of(call))
    return statistics.median(times[0]) / statistics.median(times[1])


def average_over_sum(comm: Communicator, dtype: str, size_bytes: int) -> float:
    x = (
        np.random.default_rng(comm.rank)
        .random(size_bytes // np.dtype(dtype).itemsize)
        .astype(dtype)
    )
    out = np.empty_like(x)
    return time_ratio(
        comm, lambda: comm.all_reduce(x, out, op="avg"), lambda: comm.all_reduce(x, out, op="sum")
    )


def list_over_flattening(comm: Communicator) -> float:
    arrays = [np.zeros(256, np.float32) for _ in range(300)]
    flat = np.empty((300, 256), np.float32)

    def by_hand() -> None:
        comm.all_reduce(np.concatenate(arrays, out=flat.ravel()))
        for array, row in zip(arrays, flat, strict=True):
            array[...] = row

    return time_ratio(comm, lambda: comm.all_reduce(arrays), by_hand)


def reactions(world: Communicator) -> list[float]:
    """Return a waiter's share of a core, and its seconds to see Ctrl-C and a death."""
    comm = world.split(0)
    if world.rank == 1:
        world.barrier()
        world.barrier()
        if os.fork() == 0:
            doomed = hccl4py.init()
            doomed.barrier()
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        os.wait()
        return []
    world.barrier()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(3.01, os.kill, (os.getpid(), signal.SIGINT)).start()
    start, busy = time.perf_counter(), time.process_time()
    with contextlib.suppress(KeyboardInterrupt):
        comm.barrier()
    found = [(time.process_time() - busy) / 3, time.perf_counter() - start - 3.01]
    world.barrier()
    with hccl4py.init() as doomed, contextlib.suppress(hccl4py.HcclError):
        doomed.barrier()
        start = time.perf_counter()
        doomed.barrier()
    return [*found, time.perf_counter() - start - 0.3]


def table(heading: tuple[str, ...], rows: Rows) -> str:
    """Return a Markdown table."""
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ("---",) * len(heading), *rows))


def others() -> str:
    """Return the table for users, and print it with our targets."""
    numpy_ns, torch_ns = added_by_communicator()
    queuing, alone, computing, both = overlap()
    waiting, interrupt, death = spawn(reactions, 2)[0]
    sizes = [64 * MIB, 256 * MIB, 1024 * MIB]
    by_size = " / ".join(f"{cost:.0f}" for cost in spawn(growth, 2, sizes)[0])
    by_ranks = " / ".join(f"{spawn(growth, ranks, [64 * MIB])[0][0]:.0f}" for ranks in (4, 8, 16))
    rows: Rows = [
        (
            "`comm.all_reduce(x, out)` minus the flat call and its synchronise, NumPy",
            f"{numpy_ns:+.0f} ns",
            "under 200 ns",
        ),
        ("The same, torch", f"{torch_ns:+.0f} ns", "under 400 ns"),
        *(
            (
                f"`avg` over `sum`, 2 ranks, {dtype}, 8 B / 64 KiB / 16 MiB",
                " / ".join(
                    f"{spawn(average_over_sum, 2, dtype, size)[0]:.2f}"
                    for size in (8, MIB // 16, 16 * MIB)
                ),
                "under 1.2",
            )
            for dtype in ("float32", "float16")
        ),
        (
            "A list of 300 arrays of 1 KiB over flattening them by hand, 2 ranks",
            f"{spawn(list_over_flattening, 2)[0]:.2f}",
            "at most 1",
        ),
        ("`import hccl4py`", f"{import_milliseconds():.1f} ms", "under 20 ms"),
        (
            "Creating an 8-rank communicator",
            f"{spawn(creation_milliseconds, 8)[0]:.1f} ms",
            "under 20 ms",
        ),
        ("Queuing a 128 MiB all-reduce", f"{queuing * 1e6:.0f} us", "under 100 us"),
        (
            "Queuing a small call behind 100 / 32,000 outstanding ones",
            " / ".join(f"{spawn(queuing_microseconds, 2, n)[0]:.1f}" for n in (100, 32_000))
            + " us",
            "flat",
        ),
        (
            "The 128 MiB call alone / some computing alone / both at once (1 rank)",
            " / ".join(f"{t * 1e3:.1f}" for t in (alone, computing, both)) + " ms",
            "they overlap",
        ),
        (f"All-reduce per MiB at {' / '.join(map(name_size, sizes))}", f"{by_size} us", "flat"),
        ("A rank's processor time per MiB at 4 / 8 / 16 ranks", f"{by_ranks} us", "flat"),
        *(
            (
                f"A rank's extra memory (PSS), {ranks} ranks, {name_size(size)}",
                f"{spawn(extra_mib, ranks, size)[0]:.1f} MiB",
                "under 32 MiB",
            )
            for ranks, size in ((2, MIB), (2, 512 * MIB), (64, 16 * MIB))
        ),
        ("A waiter's share of a core", f"{waiting:.2%}", "under 2%"),
        ("From Ctrl-C to `KeyboardInterrupt`", f"{interrupt:.2f} s", "under 0.2 s"),
        ("From a peer's death to REMOTE", f"{death:.2f} s", "under 1 s"),
    ]
    print(table(("What", "Measured", "Target"), rows), file=sys.stderr)
    return table(("What", "Measured"), [row[:2] for row in rows])


if __name__ == "__main__":
    if sys.argv[1:] == ["calls"]:
        print(table(("Operator", "hccl4py (ns)", "ctypes (ns)", "Ratio"), call_costs()), end="")
    else:
        print(flat_api(), others(), sep="\n")
