"""What waits for what: sends and receives hold up nothing, unless they share memory."""

import concurrent.futures
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hccl4py
from codes import PARA, TIMEOUT, UNAVAIL
from harness import assert_error, comm_threads, failure_of, fresh, on_both_engines, two_ranks
from hccl4py import acl

SIZES = pytest.mark.parametrize("count", [3, 300_000])


@SIZES
@pytest.mark.parametrize("first", ["send", "recv"])
def test_an_exchange_in_either_order_with_a_collective_between(first, count):
    def body(comm):
        mine, theirs, peer = np.full(count, comm.rank), np.full(count, -1), 1 - comm.rank
        calls = [(comm.send, mine), (comm.recv, theirs)][:: 1 if first == "send" else -1]
        work = calls[0][0](calls[0][1], peer, async_op=True)
        total = comm.all_reduce(1)
        calls[1][0](calls[1][1], peer)
        work.wait()
        return total, set(theirs)

    assert comm_threads(2, body) == [(2, {1}), (2, {0})]


@SIZES
def test_a_one_forward_one_backward_pipeline(count):
    stages, batches = 4, 7

    def body(comm):
        stage, sends, activations, gradients = comm.rank, [], [], []

        def forward(batch):
            x = comm.recv(np.empty(count), stage - 1) if stage else np.full(count, float(batch))
            activations.append(2 * x + stage)
            if stage < stages - 1:
                sends.append(comm.send(activations[-1], stage + 1, async_op=True))

        def backward(batch):
            is_last = stage == stages - 1
            gradient = activations[batch] if is_last else comm.recv(np.empty(count), stage + 1)
            gradients.append(gradient + 1)
            if stage:
                sends.append(comm.send(gradients[-1], stage - 1, async_op=True))

        warm_up = stages - 1 - stage
        for step in range(batches + warm_up):
            if step < batches:
                forward(step)
            if step >= warm_up:
                backward(step - warm_up)
        for work in sends:
            work.wait()
        return [set(gradient) for gradient in gradients]

    assert comm_threads(stages, body)[0] == [{16 * batch + 11 + 4} for batch in range(batches)]


def test_ready_results_do_not_wait_behind_a_slow_worker():
    def body(comm):
        if comm.rank == 1:
            comm.recv(bytearray(1), 0)
        if comm.rank != 0:
            return comm.send(np.array([comm.rank]), 0)
        futures = [comm.recv(np.zeros(1, int), w, async_op=True).future() for w in (1, 2, 3)]
        order = []
        for future in concurrent.futures.as_completed(futures):
            order.append(int(future.result()[0]))
            if len(order) == 2:
                comm.send(b"!", 1)
        return order

    order = comm_threads(4, body)[0]
    assert (sorted(order[:2]), order[2]) == ([2, 3], 1)


def test_calls_that_share_memory_wait_for_one_another_and_for_nothing_else():
    with two_ranks() as (first, second):
        x = np.zeros(8)
        writes = first.recv(x[:4], 1, async_op=True)
        reads_apart = first.send(x[4:], 1, async_op=True)
        reads_it = first.send(x[2:6], 1, async_op=True)
        overwrites = first.broadcast(x[5:], root=1, async_op=True)
        assert second.recv(np.ones(4), 0).tolist() == [0] * 4
        reads_apart.wait()
        broadcast = second.broadcast(np.full(3, 9.0), root=1, async_op=True)
        received = second.recv(np.ones(4), 0, async_op=True)
        with pytest.raises(TimeoutError):
            overwrites.wait(0.2)
        assert not any(work.is_completed() for work in (writes, reads_it, received))
        second.send(np.arange(4.0), 0)
        assert received.wait().tolist() == [2, 3, 0, 0]
        broadcast.wait(), overwrites.wait()
        assert x.tolist() == [0, 1, 2, 3, 0, 9, 9, 9]


def test_two_readers_of_one_array_do_not_wait_for_each_other():
    with two_ranks() as (first, second):
        x = np.ones(2)
        sending = first.send(x, 1, async_op=True)
        works = [comm.all_gather(x, async_op=True) for comm in (first, second)]
        assert works[0].wait().tolist() == [1] * 4
        assert not sending.is_completed()


def test_an_item_of_a_batch_holds_up_only_its_own_direction():
    with two_ranks() as (first, second):
        batch = first.batch_send_recv([(b"a", 1)], [(bytearray(1), 1)], async_op=True)
        later = first.batch_send_recv([(b"b", 1)], [(bytearray(1), 1)], async_op=True)
        assert [second.recv(bytearray(1), 0) for _ in range(2)] == [b"a", b"b"]
        assert not batch.is_completed()
        second.send(b"c", 0), second.send(b"d", 0)
        assert (batch.wait(), later.wait()) == ([b"c"], [b"d"])


def test_a_thread_blocked_in_a_receive_holds_up_only_those_who_need_its_memory():
    with two_ranks() as (first, second), ThreadPoolExecutor(1) as pool:
        x = np.zeros(2)
        receiving = pool.submit(first.recv, x, 1)
        time.sleep(0.3)
        barriers = [comm.barrier(async_op=True) for comm in (first, second)]
        barriers[0].wait()
        echo = first.send(x, 1, async_op=True)
        second.send(np.full(2, 7.0), 0)
        assert second.recv(np.zeros(2), 0).tolist() == receiving.result().tolist() == [7, 7]
        echo.wait()


def exchange_by_single_calls():
    def body(comm):
        comm.recv(np.zeros(2, np.float32), 1 - comm.rank, async_op=True)
        return failure_of(comm.send, np.zeros(2, np.float32), 1 - comm.rank)

    return comm_threads(2, body, timeout=2)


def test_a_chip_runs_calls_one_after_another_and_the_deadlock_says_so():
    for error in fresh(exchange_by_single_calls, HCCL4PY_CHIP="a2"):
        assert_error(error, TIMEOUT, "Deadlock", "one after another", "batch_send_recv")


def test_a_receive_that_is_merely_posted_is_no_deadlock():
    with two_ranks(timeout=0.5) as (first, second):
        second.recv(bytearray(1), 0, async_op=True)
        error = failure_of(first.recv, bytearray(1), 1)
        assert error.peers == (1,)
        assert "Deadlock" not in error.explanation


@on_both_engines
def test_a_chain_of_dependent_calls_finishes_with_nobody_waiting():
    with two_ranks() as (first, second):
        x = np.ones(4, np.float32)
        for _ in range(20):
            first.all_reduce(x, op="avg", async_op=True)
        assert [second.all_reduce(np.full(4, 3, np.float32), op="avg")[0] for _ in range(20)] == [
            3 - 2.0**-step for step in range(20)
        ]


def on_device(comm, count):
    x = comm.empty(count, "float32")
    x.copy_from(np.ones(count, np.float32))
    return x


def test_a_failure_or_an_abort_stays_with_its_communicator_on_a_shared_stream():
    for aborts in (False, True):
        with two_ranks() as (a, a_peer), two_ranks() as (b, b_peer):
            acl.set_device(a.device)
            stream = acl.create_stream()
            doomed = a.all_reduce(on_device(a, 2), stream=stream)
            healthy = b.all_reduce(on_device(b, 2), stream=stream)
            if aborts:
                a.abort()
            else:
                assert failure_of(a_peer.all_reduce, on_device(a_peer, 3)).result == PARA
            b_peer.all_reduce(on_device(b_peer, 2))
            assert healthy.wait().to_numpy().tolist() == [2, 2]
            error = failure_of(doomed.wait)
            assert (error.result, error.communicator) == (UNAVAIL if aborts else PARA, a.name)
            works = [comm.barrier(async_op=True) for comm in (b, b_peer)]
            assert [work.wait() for work in works] == [None, None]
            if not aborts:
                assert failure_of(acl.synchronize_stream, stream, a.handle).result == PARA
            acl.destroy_stream(stream)


def test_an_abort_does_not_wait_for_another_communicators_call_ahead_of_it():
    with two_ranks() as (a, _), two_ranks() as (b, b_peer):
        stream, x = acl.create_stream(), np.zeros(2)
        ahead = b.barrier(stream=stream)
        doomed = a.recv(x, 1, stream=stream)
        a.abort()
        assert_error(failure_of(doomed.wait), UNAVAIL, "aborted")
        b_peer.barrier()
        ahead.wait()
        acl.destroy_stream(stream)


def test_a_call_on_the_callers_stream_follows_a_receive_into_its_input():
    with two_ranks() as (first, second):
        stream, x, out = acl.create_stream(), np.zeros(2), np.zeros(2)
        first.recv(x, 1, async_op=True)
        first.all_reduce(x, out, stream=stream)
        second.send(np.full(2, 5.0), 0)
        second.all_reduce(np.ones(2))
        acl.destroy_stream(stream)
        assert out.tolist() == [6, 6]
        assert isinstance(first.batch_send_recv(async_op=True), hccl4py.Work)
