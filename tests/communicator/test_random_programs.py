"""Seeded random programs give what running their calls one at a time in NumPy gives.

A program is one list of calls for the whole job. Each rank makes its part of each, in that order
and in a way of its own. Calls use overlapping slices of the rank's memory, or arrays of their own.
Some calls have a callback, which makes a collective of its own, and the ranks pause at random.
"""

import contextlib
import functools
import gc
import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import hccl4py
from codes import REMOTE, UNAVAIL
from harness import comm_threads, eventually, fresh, in_threads, reset_devices
from hccl4py import acl

COLLECTIVES = ("all_reduce", "broadcast", "all_gather", "reduce_scatter")
TRANSFERS = ("send", "send", "ring")
WAYS = ("blocking", "dropped", "later", "thread", "future", "polled", "stream")


class Instruction(NamedTuple):
    kind: str
    count: int
    source: int
    target: int
    inputs: list  # For each rank: an offset in its memory.
    outputs: list  # The same, or None for an array of its own.
    callback_count: int | None = None  # Of the all-reduce that its callback makes.


def extents(call, size):
    return (
        call.count * (size if call.kind == "reduce_scatter" else 1),
        call.count * (size if call.kind == "all_gather" else 1),
    )


def make_program(chance, size, length, kinds):
    program = []
    while len(program) < 60:
        source, target = chance.sample(range(size), 2)
        count = chance.randint(0, length // (4 * size))
        call = Instruction(chance.choice(kinds), count, source, target, [], [])
        if call.kind in COLLECTIVES and chance.random() < 0.3:
            # Often as long as the program's next call, so that only their origins differ.
            call = call._replace(callback_count=chance.choice([count, 8]))
        elif program and program[-1].callback_count and chance.random() < 0.5:
            call = call._replace(count=min(program[-1].callback_count, length // (4 * size)))
        reads, writes = extents(call, size)
        for _ in range(size):
            start, out = chance.randint(0, length - reads), chance.randint(0, length - writes)
            if start < out + writes and out < start + reads:
                out = start if call.kind == "all_reduce" else None
            call.inputs.append(start)
            call.outputs.append(None if chance.random() < 0.3 else out)
        program.append(call)
    return program


def initial_memory(rank, length):
    return np.arange(length, dtype=np.int64) * 7 + rank


def model(program, size, length):
    """Return each rank's final memory, and what each call gave each rank that it wrote to."""
    memory, written = [initial_memory(rank, length) for rank in range(size)], []
    for call in program:
        reads, _ = extents(call, size)
        xs = [memory[rank][call.inputs[rank] :][:reads].copy() for rank in range(size)]
        results = {
            "all_reduce": lambda rank, xs=xs: sum(xs),
            "broadcast": lambda rank, xs=xs, c=call: None if rank == c.source else xs[c.source],
            "all_gather": lambda rank, xs=xs: np.concatenate(xs),
            "reduce_scatter": lambda rank, xs=xs, c=call: sum(xs)[rank * c.count :][: c.count],
            "send": lambda rank, xs=xs, c=call: xs[c.source] if rank == c.target else None,
            "ring": lambda rank, xs=xs: xs[rank - 1],
        }[call.kind]
        written.append([results(rank) for rank in range(size)])
        for rank, result in enumerate(written[-1]):
            if result is not None and call.outputs[rank] is not None:
                memory[rank][call.outputs[rank] :][: result.size] = result
    return memory, written


def method_for(comm, call, x, out):
    """Return this rank's part of the call, or None."""
    rank, size = comm.rank, comm.size
    if call.kind == "broadcast":
        return functools.partial(
            comm.broadcast, x if rank == call.source else out, root=call.source
        )
    if call.kind == "ring":
        sends, recvs = [(x, (rank + 1) % size)], [(out, (rank - 1) % size)]
        return functools.partial(comm.batch_send_recv, sends, recvs)
    if call.kind != "send":
        return functools.partial(getattr(comm, call.kind), x, out)
    if rank == call.source:
        return functools.partial(comm.send, x, call.target)
    return functools.partial(comm.recv, out, call.source) if rank == call.target else None


class Player:
    """One thread of one rank, running one program."""

    def __init__(self, comm, seed, length, kinds):
        self.comm, self.chance = comm, random.Random(f"{seed} {comm.rank}")
        self.program = make_program(random.Random(seed), comm.size, length, kinds)
        self.final, self.written = model(self.program, comm.size, length)
        self.memory, self.watched = initial_memory(comm.rank, length), []
        self.callback_sums, self.pause = {}, self.chance.choice([0, 0, 0.0005, 0.002])

    def play(self, ways, abort_at):
        rank, waits = self.comm.rank, []
        # Only if it is used: once a failure has stopped a chip, even destroying a stream raises.
        stream = acl.create_stream() if "stream" in ways else None
        with ThreadPoolExecutor(2) as pool:
            try:
                for index in range(len(self.program)):
                    if abort_at == (rank, index):
                        self.comm.abort()
                    waits += self.start(index, ways, stream, pool)
                    time.sleep(self.pause * self.chance.random())
                    if self.chance.random() < 0.1:
                        gc.collect(0)
                    if waits and self.chance.random() < 0.2:
                        waits.pop(self.chance.randrange(len(waits)))()
                while waits:
                    waits.pop()()
            except hccl4py.HcclError:
                self.comm.abort()
                raise
            finally:
                waits.clear()
        if stream is not None:
            acl.destroy_stream(stream)

    def reduce_in_callback(self, index, _):
        time.sleep(self.pause)
        x = np.full(self.program[index].callback_count, 1000 * index + self.comm.rank)
        with contextlib.suppress(hccl4py.HcclError):
            self.callback_sums[index] = self.comm.all_reduce(x).tolist()

    def expected_callback_sums(self):
        size = self.comm.size
        return {
            index: [1000 * index * size + sum(range(size))] * call.callback_count
            for index, call in enumerate(self.program)
            if call.callback_count is not None
        }

    def start(self, index, ways, stream, pool):
        """Make the call, and return what there is to do later."""
        rank, way = self.comm.rank, self.chance.choice(ways)
        call, expected = self.program[index], self.written[index][rank]
        reads, writes = extents(call, self.comm.size)
        x, place = self.memory[call.inputs[rank] :][:reads], call.outputs[rank]
        out = np.zeros(writes, np.int64) if place is None else self.memory[place:][:writes]
        if (method := method_for(self.comm, call, x, out)) is None:
            return []
        self.watched += [weakref.ref(x), weakref.ref(out)]

        def check(*_):
            if place is None and expected is not None:
                np.testing.assert_array_equal(out, expected)

        if way == "blocking" and call.callback_count is None:
            check(method())
            return []
        work = method(stream=stream) if way == "stream" else method(async_op=True)
        if call.callback_count is not None:
            work.future().add_done_callback(functools.partial(self.reduce_in_callback, index))
        if way == "thread":
            return [pool.submit(lambda: check(work.wait())).result]
        if way == "future":
            future = work.future()
            return [lambda: check(future.result())]
        if way == "polled":
            return [lambda: (eventually(work.is_completed), check(work.wait()))]
        return [] if way == "dropped" else [lambda: check(work.wait())]


def run_programs(seeds):
    is_plain = acl.soc_name() == "Hccl4pyHost"
    ways = WAYS if is_plain else WAYS[:-1]
    for seed in seeds:
        chance = random.Random(seed)
        size, length = chance.randint(2, 4), chance.choice([64, 2000, 200_000])
        abort_at = (chance.randrange(size), chance.randrange(60)) if seed % 3 == 0 else None
        # A chip's single order would not let two threads make independent calls.
        has_two_threads = is_plain and seed % 2 == 0
        kinds = [COLLECTIVES, TRANSFERS] if has_two_threads else [COLLECTIVES + TRANSFERS]
        body = functools.partial(run_rank, seed, length, kinds, ways, abort_at)
        for players in comm_threads(size, body):
            watched = [each for player in players for each in player.watched]
            eventually(lambda watched=watched: are_freed(watched))
        if abort_at and not is_plain:
            reset_devices(size)
    return len(seeds)


def are_freed(watched):
    return not any(each() is not None for each in watched) or gc.collect() < 0


def run_rank(seed, length, kinds, ways, abort_at, comm):
    players = [Player(comm, seed * 2 + i, length, each) for i, each in enumerate(kinds)]

    def play(index):
        acl.set_device(comm.device)
        players[index].play(ways, abort_at)

    code = None
    try:
        in_threads(len(players), play)
        comm.close()
    except hccl4py.HcclError as error:
        code = error.result
    if abort_at is None:
        assert code is None, seed
    if code is None and (abort_at is None or abort_at[0] != comm.rank):
        for player in players:
            np.testing.assert_array_equal(player.memory, player.final[comm.rank], str(seed))
            assert abort_at or player.callback_sums == player.expected_callback_sums(), seed
    else:
        assert code in (None, REMOTE, UNAVAIL, hccl4py.HcclResult.HCCL_E_PTR), seed
        before = [player.memory.copy() for player in players]
        time.sleep(0.01)
        for player, memory in zip(players, before, strict=True):
            np.testing.assert_array_equal(player.memory, memory, str(seed))
    for player in players:
        assert dict(player.callback_sums).items() <= player.expected_callback_sums().items(), seed
    return players


@pytest.mark.parametrize(("chip", "count"), [("", 60), ("a3", 20)])
def test_random_programs_equal_the_sequential_model(chip, count):
    assert fresh(run_programs, range(count), HCCL4PY_CHIP=chip) == count


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["", "a3"])
def test_many_more_random_programs(chip):
    for start in range(1000, 1600, 100):
        assert fresh(run_programs, range(start, start + 100), HCCL4PY_CHIP=chip) == 100
