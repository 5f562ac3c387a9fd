"""Queued work: its order, what it keeps alive, and how it ends."""

import asyncio
import contextlib
import ctypes
import gc
import math
import selectors
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hccl4py
from codes import PARA, PTR, REMOTE, TIMEOUT, UNAVAIL
from harness import (
    assert_error,
    comm_threads,
    eventually,
    failure_of,
    in_threads,
    on_both_engines,
    output_of,
    two_ranks,
)
from hccl4py import acl


@on_both_engines
def test_queued_arrays_stay_alive_and_unresized_and_are_then_released():
    with two_ranks() as (first, second):
        x, buffer = np.arange(100_000, dtype=np.float32), bytearray(b"abc")
        watched = weakref.ref(x)
        first.send(x, 1, async_op=True)
        first.recv(buffer, 1, async_op=True)
        del x
        gc.collect()
        assert watched() is not None
        with pytest.raises(BufferError):
            buffer.extend(b"more")
        assert second.recv(np.zeros(100_000, np.float32), 0)[-1] == 99_999
        second.send(b"xyz", 0)
        eventually(lambda: watched() is None and buffer == b"xyz")
        eventually(lambda: sys.getrefcount(buffer) == 2)
        buffer.extend(b"more")


@on_both_engines
def test_dependent_calls_return_at_once_and_run_in_order():
    with two_ranks() as comms:
        arrays = [np.arange(6, dtype=np.float32) for _ in comms]
        for comm, x in zip(comms, arrays, strict=True):
            works = [comm.all_reduce(part, async_op=True) for part in (x, x[2:], x[:4], x)]
            assert comm is comms[1] or not works[0].is_completed()
        for comm in comms:
            comm.close()
        assert [x.tolist() for x in arrays] == [[0, 8, 32, 48, 32, 40]] * 2

    def averages(comm):
        x = np.full(3, 4.0 * comm.rank, np.float32)
        comm.all_reduce(x, op="avg", async_op=True)
        return comm.all_gather(x).tolist()

    assert comm_threads(2, averages) == [[2] * 6] * 2


@on_both_engines
def test_calls_on_different_streams_stay_in_order():
    def body(comm):
        streams = [acl.create_stream() for _ in range(2)]
        x, out = comm.empty(300_000, "float32"), comm.empty(300_000, "float32")
        x.copy_from(np.full(300_000, comm.rank + 1, np.float32))
        comm.all_reduce(x, stream=streams[0])
        comm.batch_send_recv(
            [(x, comm.rank)], [(out, comm.rank)], stream=ctypes.c_void_p(streams[1])
        )
        comm.all_reduce(out)
        for stream in streams:
            acl.destroy_stream(stream)
        return set(comm.all_reduce(out).to_numpy())

    assert comm_threads(2, body) == [{12}] * 2


@on_both_engines
def test_await_leaves_the_event_loop_running():
    async def main(first, second):
        waiting = asyncio.ensure_future(first.all_reduce(np.ones(2, np.float32), async_op=True))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(first.barrier(async_op=True), 0.1)
        assert not waiting.done()
        answers = await asyncio.gather(
            waiting,
            second.all_reduce(np.ones(2, np.float32), async_op=True),
            second.barrier(async_op=True),
        )
        assert [answers[0].tolist(), answers[2]] == [[2, 2], None]
        works = [
            comm.all_reduce(np.ones(comm.rank + 1, np.float32), async_op=True)
            for comm in (first, second)
        ]
        return [error.result for error in await asyncio.gather(*works, return_exceptions=True)]

    with two_ranks() as comms:
        assert asyncio.run(main(*comms)) == [PARA, PARA]


def test_a_long_await_lets_the_event_loop_sleep():
    class CountingSelector(selectors.DefaultSelector):
        turns = 0

        def select(self, timeout=None):
            self.turns += 1
            return super().select(timeout)

    async def main(first, second):
        asyncio.get_running_loop().call_later(0.3, lambda: second.barrier(async_op=True))
        await first.barrier(async_op=True)

    selector = CountingSelector()
    with two_ranks() as comms, contextlib.closing(asyncio.SelectorEventLoop(selector)) as loop:
        loop.run_until_complete(main(*comms))
    assert selector.turns < 1000


@on_both_engines
def test_any_thread_may_call():
    def body(comm):
        def calls(index):
            for _ in range(100):
                x = np.ones(3, np.float32)
                result = comm.all_reduce(x, async_op=index == 0)
                assert (result.wait() if index == 0 else x).tolist() == [2, 2, 2]

        return in_threads(3, calls)

    assert comm_threads(2, body) == [[None] * 3] * 2


@on_both_engines
def test_close_waits_and_abort_does_not():
    with two_ranks() as (first, second):
        x = np.ones(2, np.float32)
        first.all_reduce(x, async_op=True)
        late = threading.Timer(0.2, second.all_reduce, (np.ones(2, np.float32),))
        late.start()
        first.close()
        first.close()
        late.join()
        assert x.tolist() == [2, 2]
        assert not first.handle
        assert_error(failure_of(first.barrier), PTR, "closed")
    with two_ranks() as (first, second):
        work = first.barrier(async_op=True)
        with pytest.raises(KeyError), first:
            raise KeyError
        assert_error(failure_of(work.wait), UNAVAIL, "aborted")
        assert_error(failure_of(second.recv, bytearray(1), 0), REMOTE, "rank 0")
    with two_ranks() as (first, second):
        aborter = threading.Timer(0.2, first.abort)
        aborter.start()
        assert_error(failure_of(first.recv, bytearray(1), 1), UNAVAIL, "aborted")
        aborter.join()
        assert not first.handle


def test_close_reports_a_failure_that_nobody_saw():
    with two_ranks() as comms:
        for comm in comms:
            comm.all_reduce(np.ones(comm.rank + 1), async_op=True)
        for comm in comms:
            assert_error(failure_of(comm.close), PARA, "disagree")
            comm.close()


FORGETFUL = """
import threading, numpy, hccl4py
root = hccl4py.get_root_info()
comms = []
join = lambda rank: comms.append(hccl4py.Communicator(2, root, rank))
threads = [threading.Thread(target=join, args=[rank]) for rank in range(2)]
[t.start() for t in threads], [t.join() for t in threads]
kept = comms[0].empty(4, "float32"), comms[0].all_reduce(numpy.ones(9), async_op=True)
def blocked():
    try:
        comms[1].recv(bytearray(1), comms[0].rank)
    except hccl4py.HcclError:
        pass
threading.Thread(target=blocked, daemon=True).start()
print("end")
"""


def test_forgetting_close_neither_hangs_nor_crashes():
    assert output_of(sys.executable, "-c", FORGETFUL) == "end\n"


@pytest.mark.parametrize(
    ("timeout", "kind"),
    [(0, ValueError), (-1, ValueError), (math.nan, ValueError), ("1", TypeError)],
)
def test_bad_timeouts(timeout, kind):
    with pytest.raises(kind, match="timeout"):
        hccl4py.init(timeout=timeout)


def test_the_timeout_bounds_each_wait_and_not_their_sum():
    def body(comm):
        if comm.rank == 1:
            return [(time.sleep(0.4), comm.barrier()) for _ in range(4)][-1][1]
        return [comm.barrier(async_op=True) for _ in range(4)][-1].wait()

    assert comm_threads(2, body, timeout=1.5) == [None, None]


def test_a_failure_that_nobody_saw_or_closed_goes_to_stderr(capfd):
    root_info = hccl4py.get_root_info()
    comms = in_threads(2, lambda rank: hccl4py.Communicator(2, root_info, rank))
    [comm.all_reduce(np.ones(comm.rank + 1), async_op=True) for comm in comms]
    watched = [weakref.ref(comms.pop()) for _ in range(2)]
    eventually(lambda: not any(each() for each in watched))
    eventually(lambda: "a call that failed: the ranks disagree" in capfd.readouterr().err)


def test_leaving_a_with_block_raises_the_timeout_of_its_queued_work():
    with two_ranks(timeout=0.3) as (first, _):
        first.all_reduce(np.ones(2), async_op=True)
        assert_error(failure_of(first.__exit__, None, None, None), TIMEOUT, "timeout=0.3 s")


def test_the_owner_of_a_queued_view_cannot_be_resized_even_by_force():
    with two_ranks() as (first, second):
        x = np.ones(1000)
        work = first.send(x[10:][:5], 1, async_op=True)
        with pytest.raises(ValueError, match="cannot resize"):
            x.resize(1_000_000, refcheck=False)
        second.recv(np.zeros(5), 0)
        work.wait()
        x.resize(2000, refcheck=False)


def test_a_blocking_call_does_not_wait_for_another_threads_later_one():
    with two_ranks() as (first, second), ThreadPoolExecutor(1) as pool:
        sending = pool.submit(first.send, b"a", 1)
        time.sleep(0.2)
        later = first.recv(bytearray(1), 1, async_op=True)
        time.sleep(0.2)
        assert second.recv(bytearray(1), 0) == b"a"
        sending.result()
        second.send(b"b", 0)
        assert later.wait() == b"b"


def test_a_long_timeout_argument_outlasts_the_librarys_own(monkeypatch):
    monkeypatch.setenv("HCCL_EXEC_TIMEOUT", "1")

    def body(comm):
        time.sleep(1.5 * comm.rank)
        return comm.all_reduce(1)

    assert comm_threads(2, body, timeout=7200) == [2, 2]
