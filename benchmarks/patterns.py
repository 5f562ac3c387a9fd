"""Calls as programs make them, for worker.py: futures, objects, numbers, halos and more.

Each pattern takes a Job and a size in bytes. It returns what to time, and what that must return.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Timed = tuple[Callable[[], Any], Any]
PATTERNS: dict[str, Callable[[Job, int], Timed]] = {}
AWAITS = 100
"""So many make one timed call, since starting the event loop costs more than any of them."""


class Job(NamedTuple):
    """`mpi` is mpi4py's module, or None if `comm` is ours."""

    comm: Any
    mpi: Any

    def floats(self, size_bytes: int, rank: int | None = None) -> np.ndarray:
        return np.full(size_bytes // 4, (self.comm.rank if rank is None else rank) + 1, np.float32)

    def total(self, size_bytes: int) -> np.ndarray:
        return sum(self.floats(size_bytes, rank) for rank in range(self.comm.size))


def pattern(name: str) -> Callable[[Any], Any]:
    return lambda function: PATTERNS.setdefault(name, function)


@pattern("split and close")
def split(job: Job, _: int) -> Timed:
    def call() -> int:
        part = job.comm.Split(0) if job.mpi else job.comm.split(0)
        size = part.size
        part.Free() if job.mpi else part.close()
        return size

    return call, job.comm.size


@pattern("all_reduce, future")
def future(job: Job, size: int) -> Timed:
    comm, x, out = job.comm, job.floats(size), job.floats(size)
    if job.mpi:
        return lambda: comm.Iallreduce(x, out).Wait() and out, job.total(size)
    return lambda: comm.all_reduce(x, out, async_op=True).future().result(), job.total(size)


@pattern("all_reduce, await")
def awaited(job: Job, size: int) -> Timed:
    comm, x, out, loop = job.comm, job.floats(size), job.floats(size), asyncio.new_event_loop()

    async def ours() -> np.ndarray:
        for _ in range(AWAITS):
            await comm.all_reduce(x, out, async_op=True)
        return out

    async def theirs() -> np.ndarray:
        for _ in range(AWAITS):
            request = comm.Iallreduce(x, out)
            while not request.Test():
                await asyncio.sleep(0)
        return out

    return lambda: loop.run_until_complete((theirs if job.mpi else ours)()), job.total(size)


@pattern("halo")
def halo(job: Job, size: int) -> Timed:
    """Two receives and two sends, each a call of its own, on fresh data."""
    comm, fresh = job.comm, job.floats(size)
    peers = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    ins, outs = [(fresh.copy(), p) for p in peers], [(fresh.copy(), p) for p in peers[::-1]]

    def call() -> np.ndarray:
        for x, _ in outs:
            x[:] = fresh
        if job.mpi:
            requests = [comm.Irecv(x, peer) for x, peer in ins]
            job.mpi.Request.Waitall(requests + [comm.Isend(x, peer) for x, peer in outs])
        else:
            works = [comm.recv(x, peer, async_op=True) for x, peer in ins]
            for work in works + [comm.send(x, peer, async_op=True) for x, peer in outs]:
                work.wait()
        return ins[0][0]

    return call, job.floats(size, peers[0])


def _record(rank: int) -> dict[str, Any]:
    return {"rank": rank, "step": 1200, "loss": 0.25, "name": "encoder"}


@pattern("all_gather_object")
def gather_records(job: Job, _: int) -> Timed:
    gather = job.comm.allgather if job.mpi else job.comm.all_gather_object
    own = _record(job.comm.rank)
    return lambda: gather(own), [*map(_record, range(job.comm.size))]


@pattern("an object and its reply")
def reply(job: Job, _: int) -> Timed:
    comm, own, peer = job.comm, _record(job.comm.rank), 1 - job.comm.rank
    send = comm.send if job.mpi else comm.send_object
    recv = (lambda peer: comm.recv(source=peer)) if job.mpi else comm.recv_object
    if comm.rank:
        return lambda: (recv(peer), send(own, peer))[0], _record(peer)
    return lambda: (send(own, peer), recv(peer))[1], _record(peer)


def _broadcast_arrays(job: Job, size: int, count: int) -> Timed:
    arrays = [job.floats(size // count, 0) for _ in range(count)]
    if job.mpi:
        from mpi4py.util import pkl5

        broadcast = pkl5.Intracomm(job.comm).bcast
    else:
        broadcast = job.comm.broadcast_object
    return lambda: broadcast(arrays if job.comm.rank == 0 else None), arrays


PATTERNS["broadcast_object, one array"] = lambda job, size: _broadcast_arrays(job, size, 1)
PATTERNS["broadcast_object, ten arrays"] = lambda job, size: _broadcast_arrays(job, size, 10)


@pattern("all_reduce, a number")
def number(job: Job, _: int) -> Timed:
    reduce = job.comm.allreduce if job.mpi else job.comm.all_reduce
    return lambda: reduce(0.5), 0.5 * job.comm.size


@pattern("broadcast, a number")
def broadcast_number(job: Job, _: int) -> Timed:
    broadcast, own = job.comm.bcast if job.mpi else job.comm.broadcast, job.comm.rank + 7
    return lambda: broadcast(own), 7


@pattern("all_gather_v, no counts")
def unknown_lengths(job: Job, size: int) -> Timed:
    comm = job.comm
    blocks = [job.floats(size // comm.size + 4 * rank, rank) for rank in range(comm.size)]
    x, counts = blocks[comm.rank], np.empty(comm.size, np.intc)

    def theirs() -> np.ndarray:
        comm.Allgather(np.array([len(x)], np.intc), counts)
        lengths = counts.tolist()
        comm.Allgatherv(x, [out := np.empty(sum(lengths), x.dtype), lengths])
        return out

    return theirs if job.mpi else lambda: comm.all_gather_v(x), np.concatenate(blocks)


@pattern("all_reduce, transposed")
def transposed(job: Job, size: int) -> Timed:
    comm, x = job.comm, np.zeros((768, size // 4 // 768), np.float32).T
    x[0] = comm.rank
    wanted = np.zeros_like(x)
    wanted[0] = comm.size - 1

    def theirs() -> np.ndarray:
        comm.Allreduce(job.mpi.IN_PLACE, packed := np.ascontiguousarray(x), job.mpi.MAX)
        x[:] = packed
        return x

    return theirs if job.mpi else lambda: comm.all_reduce(x, op="max"), wanted
