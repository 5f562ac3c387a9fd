"""The calls that a future's callbacks make, and waiting for callbacks."""

import concurrent.futures
import threading
import time

import numpy as np
import pytest

from codes import NOT_SUPPORT, PARA, TIMEOUT
from harness import (
    PATIENCE,
    assert_error,
    comm_threads,
    failure_of,
    floats,
    on,
    on_both_engines,
    two_ranks,
)


def then(work, function):
    """Return a future of what the function returns or raises, as the work's callback."""
    outcome = concurrent.futures.Future()

    def callback(_):
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    work.future().add_done_callback(callback)
    return outcome


@on_both_engines
def test_a_callbacks_collective_never_pairs_with_the_programs():
    def body(comm, count):
        xs, ys = [floats(count) * i for i in (1, 2, 3)], [floats(count) * i for i in (10, 20, 30)]
        for x, y in zip(xs, ys, strict=True):
            time.sleep(0.05 * comm.rank)
            then(comm.all_reduce(x, async_op=True), lambda y=y: comm.all_reduce(y))
        comm.close()
        return [set(each) for each in xs + ys]

    for count in (1, 1 << 20):
        sums = comm_threads(3, lambda comm, count=count: body(comm, count))
        assert sums == [[{3}, {6}, {9}, {30}, {60}, {90}]] * 3


@on_both_engines
def test_a_callback_may_reduce_on_another_communicator_as_on_a_mesh():
    def body(world):
        row, column = world.split(world.rank // 2), world.split(world.rank % 2)
        x, y = floats(2000) * world.rank, floats(2000)
        time.sleep(0.03 * world.rank)
        mesh = then(row.all_reduce(x, async_op=True), lambda: column.all_reduce(x))
        again = column.all_reduce(y, async_op=True)
        return set(mesh.result(PATIENCE)), set(again.wait())

    assert comm_threads(4, body) == [({6}, {2})] * 4


@on_both_engines
def test_what_a_callback_adds_runs_before_the_next_calls_callback():
    def body(comm):
        xs = [floats(2000) * i for i in (1, 10, 100)]

        def outer():
            time.sleep(0.05 * comm.rank)
            then(comm.all_reduce(xs[0], async_op=True), lambda: comm.all_reduce(xs[1]))

        then(comm.barrier(async_op=True), outer)
        then(comm.barrier(async_op=True), lambda: comm.all_reduce(xs[2]))
        comm.close()
        return [set(x) for x in xs]

    assert comm_threads(2, body) == [[{2}, {20}, {200}]] * 2


@on("a3")
def test_a_chip_runs_the_callbacks_of_two_communicators_in_one_order():
    def body(a, is_early):
        b, xs = a.split(0), [floats(4) * i for i in (1, 10, 100)]

        def outer():
            work = b.barrier(async_op=True)
            time.sleep(0.1 * a.rank)
            then(work, lambda: b.all_reduce(xs[0]))
            b.all_reduce(xs[1])

        early = b.barrier(async_op=True) if is_early else None
        time.sleep(0.1 * a.rank)
        then(a.barrier(async_op=True), outer)
        then(early or b.barrier(async_op=True), lambda: b.all_reduce(xs[2])).result(PATIENCE)
        return [set(x) for x in xs]

    for is_early in (False, True):
        sums = comm_threads(2, lambda a, is_early=is_early: body(a, is_early))
        assert sums == [[{2}, {20}, {200}]] * 2


@on("a3")
def test_leaving_a_chip_waits_for_a_callback_whose_turn_has_not_come():
    def body(a):
        b = a.split(0)
        time.sleep(0.1 * a.rank)
        works = b.barrier(async_op=True), a.barrier(async_op=True)
        then(works[0], lambda: time.sleep(0.5))
        total = then(works[1], lambda: a.all_reduce(1))
        works[1].wait()
        a.__exit__(SystemExit, SystemExit(0), None)
        return total.result(PATIENCE)

    assert comm_threads(2, body) == [2, 2]


@pytest.mark.parametrize("count", [0, 2])
def test_every_collective_carries_its_callbacks_origin(count):
    x, out, half = floats(2 * count), floats(2 * count), floats(count)
    both = [count] * 2
    simple = "all_reduce reduce broadcast all_gather gather reduce_scatter all_to_all"
    for name, arguments in {
        **{name: [x] for name in simple.split()},
        "barrier": [],
        "scatter": [x, half],
        "all_gather_v": [half, out, both],
        "reduce_scatter_v": [x, half, both],
        "all_to_all_v": [x, out, both, both],
        "all_to_all_vc": [x, out, [both] * 2],
    }.items():

        def body(comm, name=name, arguments=arguments):
            works = [comm.barrier(async_op=True) for _ in range(2)]
            return then(works[comm.rank], lambda: getattr(comm, name)(*arguments)).exception(
                PATIENCE
            )

        for error in comm_threads(2, body):
            assert_error(error, PARA, "collective #1 of the callbacks in different callbacks")


def test_a_collective_in_a_callback_on_one_rank_only_is_named():
    def body(comm):
        work = comm.barrier(async_op=True)
        if comm.rank == 0:
            return then(work, comm.barrier).exception(PATIENCE)
        return failure_of(comm.barrier)

    for error in comm_threads(2, body, timeout=2):
        assert_error(error, TIMEOUT, "of the callbacks", "matches only those that the others make")


def test_no_call_waits_for_a_callback():
    with two_ranks() as (first, second):
        released = threading.Event()
        blocked = then(first.barrier(async_op=True), lambda: released.wait(PATIENCE))
        second.barrier()
        work = first.all_reduce(np.ones(1), async_op=True)
        assert second.all_reduce(np.ones(1)) == work.wait() == 2
        assert not blocked.done()
        released.set()


@on("a3")
def test_a_chip_refuses_a_transfers_callback_a_collective_on_another_communicator():
    def body(comm):
        other, transfer = comm.split(0), comm.recv if comm.rank else comm.send
        work = transfer(floats(1), 1 - comm.rank, async_op=True)
        return then(work, other.barrier).exception(PATIENCE)

    for error in comm_threads(2, body):
        assert_error(error, NOT_SUPPORT, "would race")


@pytest.mark.parametrize("ending", ["close", "exit"])
def test_a_wait_for_a_callback_has_the_warning_and_the_timeout(ending, monkeypatch, capfd):
    monkeypatch.setenv("HCCL4PY_STALL_WARNING", "1")
    with two_ranks(timeout=1.5) as (first, second):
        released = threading.Event()
        then(first.barrier(async_op=True), lambda: released.wait(PATIENCE))
        second.barrier()
        if ending == "close":
            assert_error(failure_of(first.close), TIMEOUT, "timeout=1.5 s", "callback")
        else:
            first.__exit__(SystemExit, SystemExit(0), None)
        released.set()
    words = capfd.readouterr().err
    assert "rank 0 has waited 1 s for a future's callback" in words
    assert ("timed out (timeout=1.5 s)" in words) == (ending == "exit")
