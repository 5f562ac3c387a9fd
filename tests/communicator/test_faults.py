"""Never hang, never lie: real signals on real processes.

No test asserts a time. Each sets the limits so high that an answer can only come from detection.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import hccl4py
from codes import PARA, REMOTE, TIMEOUT
from harness import (
    NEVER,
    PATIENCE,
    Child,
    assert_error,
    comm_threads,
    eventually,
    failure_of,
    flat_threads,
    floats,
    in_threads,
    is_asleep,
    job,
    listen,
    results,
    tell,
    thread_states,
)
from hccl4py import acl, types

FP32 = types.HCCL_DATA_TYPE_FP32


def loop_until_one_leaves(how, count):
    comm, other = hccl4py.init(), hccl4py.init()
    survivors = other.split(None if comm.rank == 1 else 0)
    x = np.asarray(comm.empty(count, np.float32)) if how == "kill, zero-copy" else floats(count)

    def loop():
        for call in range(10_000_000):
            x[:] = 1
            if comm.rank == 1 and call == 20:
                if how == "destroy":
                    comm.close()
                    return listen()
                if how == "exception":
                    sys.exit("uncaught")
                if how == "exit":
                    os._exit(0)
                threading.Timer(0.003, os.kill, (os.getpid(), signal.SIGKILL)).start()
            assert (comm.all_reduce(x) == 3).all()

    error = failure_of(loop)
    assert failure_of(comm.barrier).explanation == error.explanation
    comm.close()
    with survivors.split(0) as again:
        return error, again.all_reduce(1)


@pytest.mark.parametrize(
    ("how", "count"),
    [
        ("kill", 2),
        ("kill", 1 << 22),
        ("kill, zero-copy", 1 << 20),
        ("exit", 2),
        ("exception", 2),
        ("destroy", 2),
    ],
)
def test_a_peer_that_leaves_is_named_and_the_survivors_go_on(how, count):
    with job(3, loop_until_one_leaves, how, count, stderr=subprocess.DEVNULL, **NEVER) as ranks:
        for rank in (ranks[0], ranks[2]):
            error, total = rank.result()
            assert_error(error, REMOTE, "rank 1 ")
            assert total == 2


def dead_behind_an_absent_rank():
    comm = hccl4py.init()
    if comm.rank == 2:
        os._exit(0)
    return listen() if comm.rank == 1 else failure_of(comm.barrier)


def test_a_death_shows_though_another_rank_is_absent():
    with job(3, dead_behind_an_absent_rank, **NEVER) as ranks:
        assert_error(ranks[0].result(), REMOTE, "rank 2 exited")


def finish_and_leave():
    comm = hccl4py.init()
    x = np.arange(60_000, dtype=np.float32) * (comm.rank == 0)
    if comm.rank == 0:
        listen()
        comm.send(x, 1)
        os._exit(0)
    if comm.rank == 2:
        listen()
        return comm.send(x, 1)
    works = [comm.recv(x, 0, async_op=True), comm.recv(floats(60_000), 2, async_op=True)]
    tell()
    return [work.wait()[-1] for work in works]


def test_a_peer_that_finished_its_part_and_left_is_no_error():
    with job(3, finish_and_leave) as (first, receiver, last):
        receiver.hear()
        receiver.signal(signal.SIGSTOP)
        first.say()
        assert first.process.wait(PATIENCE) == 0
        receiver.signal(signal.SIGCONT)
        time.sleep(0.4)
        last.say()
        assert receiver.result() == [59_999, 0]


def die_during_init(root_info, rank):
    return failure_of(hccl4py.init_rank_config, 3, root_info, rank)


def test_a_death_during_init(monkeypatch, capfd):
    monkeypatch.setenv("HCCL4PY_STALL_WARNING", "1")
    root_info = hccl4py.get_root_info()
    with (
        Child(die_during_init, root_info, 0, **NEVER) as waiting,
        Child(die_during_init, root_info, 2) as dying,
    ):
        eventually(lambda: " s for rank 1" in capfd.readouterr().err)
        dying.signal(signal.SIGKILL)
        assert_error(waiting.result(), REMOTE, "rank 2 died")


def never_use_the_sub_communicator():
    comm = hccl4py.init()
    if comm.rank == 1:
        os._exit(0)
    part, stream = hccl4py.create_sub_comm_config(comm.handle, [0, 1], 1, 0), acl.create_stream()
    hccl4py.barrier(part, stream)
    return failure_of(acl.synchronize_stream, stream, part)


def test_a_death_before_a_sub_communicator_connects():
    with job(2, never_use_the_sub_communicator, **NEVER) as ranks:
        assert_error(ranks[0].result(), REMOTE, "rank 1 exited")


def stalled(limit):
    comm = hccl4py.init()
    comm.broadcast(floats(5))
    comm._set_timeout(limit)
    tell()
    listen()
    try:
        return comm.all_reduce(floats(3)).tolist()
    except hccl4py.HcclError as error:
        return error


@contextlib.contextmanager
def with_rank_1_stopped(limit=None, **options):
    with job(3, stalled, limit, **options) as ranks:
        for rank in ranks:
            rank.hear()
        ranks[1].signal(signal.SIGSTOP)
        for rank in ranks:
            rank.say()
        yield ranks


def test_waiters_sleep_warn_once_and_then_finish(tmp_path):
    with (
        open(tmp_path / "stderr", "w") as log,
        with_rank_1_stopped(stderr=log, HCCL4PY_STALL_WARNING="1", **NEVER) as ranks,
    ):
        eventually(lambda: "has waited 2 s" in (tmp_path / "stderr").read_text())
        eventually(lambda: is_asleep(ranks[0].process.pid))
        ranks[1].signal(signal.SIGCONT)
        assert [rank.result() for rank in ranks] == [[3, 3, 3]] * 3
    lines = (tmp_path / "stderr").read_text().splitlines()
    assert all(
        line.startswith("hccl4py: rank 0 of communicator") and "Missing: rank 1" in line
        for line in lines
    )


@pytest.mark.parametrize(
    ("limit", "variable", "setting"),
    [(None, "1", "HCCL_EXEC_TIMEOUT=1 s"), (1.5, "0", "timeout=1.5 s")],
)
def test_a_timeout_names_who_is_missing_the_last_calls_and_the_setting(limit, variable, setting):
    with with_rank_1_stopped(limit, HCCL_EXEC_TIMEOUT=variable) as ranks:
        errors = [ranks[0].result(), ranks[2].result()]
        ranks[1].signal(signal.SIGCONT)
        for error in (*errors, ranks[1].result()):
            assert_error(
                error,
                TIMEOUT,
                setting,
                "Missing: rank 1 (alive",
                "broadcast(count=5",
                "ranks 0, 2: collective",
                "all_reduce(count=3",
            )


@pytest.mark.parametrize(
    ("variable", "field", "fires"), [("1", 0, None), ("0", -1, None), ("0", 1, "hcclExecTimeOut=1")]
)
def test_zero_means_never_and_the_config_beats_the_variable(monkeypatch, variable, field, fires):
    monkeypatch.setenv("HCCL_EXEC_TIMEOUT", variable)

    def body(comm):
        time.sleep(2 * comm.rank)
        return assert_error(failure_of(comm.barrier), TIMEOUT, fires) if fires else comm.barrier()

    comm_threads(2, body, config=hccl4py.config_init(hcclExecTimeOut=field))


def test_an_init_timeout_names_who_is_missing(monkeypatch):
    root_info = hccl4py.get_root_info()
    for error in in_threads(
        2, lambda rank: failure_of(hccl4py.Communicator, 4, root_info, 2 * rank, timeout=1)
    ):
        assert_error(error, TIMEOUT, "timeout argument", "ranks 1, 3")
    monkeypatch.setenv("HCCL_CONNECT_TIMEOUT", "1")
    assert_error(
        failure_of(hccl4py.init_rank_config, 2, hccl4py.get_root_info(), 1),
        TIMEOUT,
        "HCCL_CONNECT_TIMEOUT=1",
        "missing: rank 0",
    )


@pytest.mark.parametrize(("size", "count"), [(2, 2), (2, 16 << 20), (3, 2)])
def test_everyone_sends_first(size, count):
    def body(comm):
        x, out = np.full(count, comm.rank, np.float32), floats(count)
        after, before = (comm.rank + 1) % size, (comm.rank - 1) % size
        assert (comm.batch_send_recv([(x, after)], [(out, before)])[0] == before).all()
        assert_error(
            failure_of(comm.send, x, after),
            TIMEOUT,
            f"a cycle of {size} ranks",
            "rank 0 waits in send for rank 1",
            "batch_send_recv",
        )

    comm_threads(size, body, config=hccl4py.config_init(hcclExecTimeOut=1))


def interrupted(where):
    if where == "init":
        root_info = listen()
        call = lambda: hccl4py.init_rank_config(2, root_info, 0)  # noqa: E731
    else:
        comm, x, stream = hccl4py.init(), np.zeros(100_000, np.float32), acl.create_stream()
        if comm.rank == 1:
            listen()
            return failure_of(
                comm.send if where in ("recv", "stream") else comm.all_reduce,
                x + 1,
                *[0] * (where in ("recv", "stream")),
            )
        call = {
            "collective": lambda: comm.all_reduce(x),
            "recv": lambda: comm.recv(x, 1),
            "work": lambda: comm.all_reduce(x, async_op=True).wait(),
            "close": lambda: (comm.all_reduce(x, async_op=True), comm.close()),
            "stream": lambda: (
                hccl4py.recv(comm.handle, x.ctypes.data, x.size, FP32, 1, stream),
                acl.synchronize_stream(stream),
            ),
        }[where]
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        tell()
        call()
    tell()
    listen()
    return where == "init" or not x.any()


def interrupt_and_check(waiter, peer):
    waiter.hear()
    time.sleep(0.2)
    waiter.signal(signal.SIGINT)
    waiter.hear()
    peer.say()
    assert_error(peer.result(), REMOTE, "rank 0 gave up")
    waiter.say()
    assert waiter.result()


@pytest.mark.parametrize("where", ["collective", "recv", "work", "close", "stream"])
def test_ctrl_c_interrupts_tells_the_peer_and_writes_nothing_afterwards(where):
    with job(2, interrupted, where, **NEVER) as (waiter, peer):
        interrupt_and_check(waiter, peer)


def test_an_interrupted_init_never_joins_later():
    root_info = hccl4py.get_root_info()
    with Child(interrupted, "init", **NEVER) as waiter:
        waiter.say(root_info)
        waiter.hear()
        time.sleep(0.3)
        waiter.signal(signal.SIGINT)
        waiter.hear()
        assert failure_of(hccl4py.init_rank_config, 2, root_info, 1).result in (PARA, REMOTE)
        waiter.say()
        assert waiter.result()


def under_a_fast_timer():
    ticks = []
    signal.signal(signal.SIGALRM, lambda *_: ticks.append(None))
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    with hccl4py.init() as comm:
        time.sleep(0.3 * comm.rank)
        x = np.asarray(comm.empty(1 << 24, np.float32))
        x[:] = 1
        total = comm.all_reduce(x).min()
    signal.setitimer(signal.ITIMER_REAL, 0)
    return total, len(ticks) > 3


def test_harmless_signals_disturb_nothing():
    assert results(2, under_a_fast_timer) == [(2, True)] * 2


def test_destroying_fails_a_thread_that_waits():
    finished = threading.Barrier(2)

    def body(comm, stream, rank):
        x = floats(1)
        if rank == 0:
            hccl4py.recv(comm, x.ctypes.data, 1, FP32, 1, stream)
            destroyer = threading.Timer(0.3, hccl4py.destroy_comm, (comm,))
            destroyer.start()
            assert "destroyed" in str(failure_of(acl.synchronize_stream, stream, comm))
            destroyer.join()
        finished.wait()

    flat_threads(2, body)


def abort_a_zero_copy_send():
    comm = hccl4py.init()
    x = np.asarray(comm.empty(4096, np.float32))
    x[:] = comm.rank
    work = comm.recv(x, 1, async_op=True) if comm.rank == 0 else None
    tell()
    listen()
    if comm.rank == 0:
        return failure_of(work.wait)
    comm.send(x, 0, async_op=True)
    comm.abort()
    x[:] = 7


def test_a_buffer_whose_owner_gave_up_is_never_taken_for_a_result():
    with job(2, abort_a_zero_copy_send, **NEVER) as (reader, sender):
        reader.hear(), sender.hear()
        reader.signal(signal.SIGSTOP)
        eventually(lambda: thread_states(reader.process.pid) == {"T"})
        sender.say()
        sender.result()
        reader.signal(signal.SIGCONT)
        reader.say()
        assert_error(reader.result(), REMOTE, "rank 1 ")
