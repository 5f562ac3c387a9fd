"""The ways to wait for a Work, and the one meaning of timeout=."""

import asyncio
import concurrent.futures
import contextlib
import math
import threading
import time

import numpy as np
import pytest

import hccl4py
from codes import PARA, TIMEOUT
from harness import (
    PATIENCE,
    assert_error,
    comm_threads,
    eventually,
    failure_of,
    floats,
    in_threads,
    on_both_engines,
    two_ranks,
)
from hccl4py import acl


@on_both_engines
def test_wait_with_a_timeout_leaves_the_call_queued():
    with two_ranks() as (first, second):
        work = first.all_reduce(floats(2), async_op=True)
        for seconds in (0, 0.06):
            with pytest.raises(TimeoutError, match="still queued"):
                work.wait(seconds)
        second.all_reduce(floats(2))
        assert work.wait(timeout=math.inf).tolist() == work.wait(0).tolist() == [2, 2]
        for timeout, kind in [(-1, ValueError), (math.nan, ValueError), ("1", TypeError)]:
            with pytest.raises(kind, match="timeout"):
                work.wait(timeout)


@on_both_engines
def test_a_future_gives_the_result_or_the_error():
    with two_ranks() as (first, second):
        work = first.all_reduce(floats(2), async_op=True)
        future = work.future()
        assert isinstance(future, concurrent.futures.Future)
        assert (work.future(), future.cancel(), future.done()) == (future, False, False)
        other = second.all_reduce(floats(2), async_op=True)
        assert work.wait() is future.result(0)
        other.wait()
        assert other.future().result(0).tolist() == [2, 2]

        futures = [
            c.all_reduce(floats(c.rank + 1), async_op=True).future() for c in (first, second)
        ]
        assert [future.exception(PATIENCE).result for future in futures] == [PARA, PARA]


@on_both_engines
def test_a_callback_may_make_calls_and_wait_for_them_in_any_way():
    def body(comm):
        done = concurrent.futures.Future()

        def callback(future):
            x = comm.all_reduce(future.result())
            comm.all_reduce(x, async_op=True).wait()
            comm.all_reduce(x, async_op=True).future().result()
            concurrent.futures.wait([comm.all_reduce(x, async_op=True).future()])
            done.set_result(x.tolist())

        time.sleep(0.1 * comm.rank)
        comm.all_reduce(floats(1), async_op=True).future().add_done_callback(callback)
        return done.result(PATIENCE)

    assert comm_threads(2, body) == [[32], [32]]


def test_callbacks_run_in_the_order_of_their_calls_whoever_waits(caplog):
    with two_ranks() as (first, second):
        order = []

        def callback(index):
            time.sleep(0.002 * (index % 3))
            order.append(index)
            assert index != 5, "a callback's own fault"

        works = [first.barrier(async_op=True) for _ in range(30)]
        for index, work in enumerate(works):
            work.future().add_done_callback(lambda _, index=index: callback(index))
            second.barrier(async_op=True)
            if index % 4 == 0:
                work.wait()
        eventually(lambda: len(order) == 30)
        assert order == list(range(30))
        assert "a callback's own fault" in caplog.text


def test_a_callback_added_by_a_callback_takes_its_turn_even_on_a_future_that_is_done():
    with two_ranks() as (first, second):
        order, futures = [], [first.barrier(async_op=True).future() for _ in range(3)]

        def chain(_):
            futures[2].result()
            futures[2].add_done_callback(lambda _: order.append(2))

        futures[0].add_done_callback(chain)
        futures[1].add_done_callback(lambda _: order.append(1))
        for _ in futures:
            second.barrier()
        first.close()
        assert order == [1, 2]
        futures[0].add_done_callback(lambda _: order.append(threading.get_ident()))
        assert order[2] == threading.get_ident()


def test_close_raises_a_failure_whose_future_nobody_read():
    with two_ranks() as comms:
        futures = [c.all_reduce(floats(c.rank + 1), async_op=True).future() for c in comms]
        concurrent.futures.wait(futures)
        assert failure_of(comms[0].close).result == futures[1].exception().result == PARA
        comms[1].close()


def test_a_blocked_callback_holds_up_no_other_lane():
    with two_ranks() as (first, second):
        released = threading.Event()
        first.barrier(async_op=True).future().add_done_callback(lambda _: released.wait(PATIENCE))
        receiving = first.recv(bytearray(1), 1, async_op=True).future()
        receiving.add_done_callback(lambda _: released.set())
        second.barrier()
        second.send(b"x", 0)
        assert released.wait(PATIENCE)


def by_polling(work):
    eventually(work.is_completed)
    work.wait()


def by_short_waits(work):
    for _ in range(10_000):
        with contextlib.suppress(TimeoutError):
            return work.wait(0.01)


def by_await(work):
    async def main():
        return await work

    asyncio.run(main())


WAYS = {
    "wait": lambda work: work.wait(),
    "polling": by_polling,
    "short waits": by_short_waits,
    "future": lambda work: work.future().result(PATIENCE),
    "await": by_await,
}


@pytest.mark.parametrize("way", WAYS)
def test_the_timeout_ends_every_way_of_waiting(way):
    with two_ranks(timeout=0.3) as (first, _):
        error = failure_of(WAYS[way], first.recv(bytearray(1), 1, async_op=True))
        assert_error(error, TIMEOUT, "timeout=0.3 s", "recv(count=1", "Missing: rank 1")
        assert (error.communicator, error.peers) == (first.name, (1,))


def test_a_constructors_timeout_governs_its_calls():
    def meet(rank):
        with contextlib.suppress(hccl4py.HcclError):
            return stack.enter_context(hccl4py.Communicator(2, root_info, rank, timeout=limit))

    # It limits the init too, so a slow machine gets a longer one.
    acl.set_device(0)
    for limit in (1, 4, 16):
        with contextlib.ExitStack() as stack:
            root_info = hccl4py.get_root_info()
            if all(comms := in_threads(2, meet)):
                assert_error(failure_of(comms[0].barrier), TIMEOUT, f"timeout={limit} s")
                return
    pytest.fail("the ranks never met")


def test_a_call_that_nobody_waits_for_outlives_the_timeout():
    async def give_up(work):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(work, 0.01)

    with two_ranks(timeout=1) as (first, second):
        works = [first.recv(bytearray(1), 1, async_op=True) for _ in range(2)]
        assert not works[0].is_completed()
        asyncio.run(give_up(works[1]))
        time.sleep(1.5)
        assert not works[0].is_completed()
        second.send(b"a", 0), second.send(b"b", 0)
        assert [work.wait() for work in works] == [b"a", b"b"]


def test_the_timeout_names_the_call_that_is_waited_for():
    def body(comm):
        if comm.rank == 0:
            comm.recv(bytearray(1), 1, async_op=True)
            error = failure_of(comm.recv, bytearray(2), 2)
            done.set()
            return error
        return done.wait(PATIENCE)

    done = threading.Event()
    error = comm_threads(3, body, timeout=1.5)[0]
    assert error.peers == (2,)
    assert "in transfer #1, recv(count=2" in error.explanation


def test_the_progress_of_earlier_calls_counts_and_that_of_later_ones_does_not():
    with two_ranks(timeout=1) as (first, second):
        for _ in range(8):
            first.send(b"x", 1, async_op=True)
        answer = first.recv(bytearray(1), 1, async_op=True).future()
        for _ in range(8):
            time.sleep(0.2)
            second.recv(bytearray(1), 0)
        second.send(b"y", 0)
        assert answer.result() == b"y"

        lost = first.recv(bytearray(1), 1, async_op=True).future()

        def keep_busy():
            for _ in range(3000):
                first.send(b"x", 1, async_op=True)
                second.recv(bytearray(1), 0)
                time.sleep(0.01)

        assert failure_of(keep_busy).result == lost.exception(PATIENCE).result == TIMEOUT


def test_a_failure_is_data():
    def body(comm):
        with comm.split(0, key=-comm.rank, name="reversed") as part:
            error = failure_of(part.all_reduce, np.ones(2 if part.rank == 2 else 1))
        return error.communicator, 2 in error.peers, len(error.peers)

    assert comm_threads(3, body) == [("reversed", True, 2)] * 3
    with two_ranks() as (first, second):
        second.close()
        error = failure_of(first.barrier)
        assert (error.communicator, error.peers) == (first.name, (1,))
        assert failure_of(second.barrier).peers == ()
