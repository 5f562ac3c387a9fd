"""Requests among the interpreter's hazards: the collector, signals, and fork."""

import contextlib
import gc
import os
import random
import resource
import signal
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import hccl4py
from codes import UNAVAIL
from harness import (
    PATIENCE,
    assert_error,
    eventually,
    failure_of,
    floats,
    fresh,
    on_both_engines,
    two_ranks,
)


class Tagged(np.ndarray):
    pass


def test_a_work_kept_on_its_own_array_or_communicator_is_collected():
    comm = hccl4py.init()
    x = floats(4).view(Tagged)
    x.work = comm.last = comm.all_reduce(x, async_op=True)
    x.work.future().result()
    watched = [weakref.ref(x), weakref.ref(comm)]
    del x, comm
    eventually(lambda: gc.collect() >= 0 and not any(each() for each in watched))


@on_both_engines
def test_after_wait_the_arrays_are_free_even_if_another_thread_ended_the_call():
    class SlowToGo(bytearray):
        def __del__(self):
            going.set()
            time.sleep(0.2)

    with two_ranks() as (first, second):
        going, kept = threading.Event(), bytearray(2)
        references = sys.getrefcount(kept)
        work = first.batch_send_recv(
            [(SlowToGo(1), 1), (kept, 0)], [(bytearray(2), 0)], async_op=True
        )
        second.recv(bytearray(1), 0)
        assert going.wait(PATIENCE)
        work.wait()
        assert sys.getrefcount(kept) == references
        kept.extend(b"more")


def test_a_finaliser_may_use_the_communicator_and_wait_for_its_own_call():
    class Busy(bytearray):
        def __del__(self):
            seen.extend([works[0].wait(), comm.all_reduce(5)])

    with hccl4py.init() as comm:
        seen, works = [], []
        works.append(comm.batch_send_recv([(Busy(1), 0)], [(bytearray(1), 0)], async_op=True))
        works[0].wait()
        assert seen == [[b"\0"], 5]


def finishing_threads():
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((thread / "comm").read_text())
    return names.count("hccl4py-finish\n")


def threads_of_many_communicators():
    with contextlib.ExitStack() as stack:
        pairs = [stack.enter_context(two_ranks()) for _ in range(5)]
        assert finishing_threads() == 0
        arrays = [floats(1) for _ in pairs]
        for (first, _), x in zip(pairs, arrays, strict=True):
            first.send(x, 1, async_op=True)
        watched = list(map(weakref.ref, arrays))
        del arrays, x
        eventually(finishing_threads)
        busy = finishing_threads()
        for _, second in pairs:
            second.recv(floats(1), 0)
        eventually(lambda: not any(each() for each in watched) and finishing_threads() == 0)
    return busy


def test_one_thread_finishes_the_calls_of_all_communicators_and_then_ends():
    assert fresh(threads_of_many_communicators) == 1


class HandlerError(Exception):
    pass


def interrupt_at_random_moments():
    def handler(*_):
        raise HandlerError

    def calls(comm, other):
        comm.all_reduce(floats(2), async_op=True).future()
        comm.all_gather(bytearray(3), async_op=True).wait()
        comm.all_reduce(1)
        failure_of(other.barrier)

    signal.signal(signal.SIGALRM, handler)
    chance, closed = random.Random(1), hccl4py.init()
    closed.close()
    with hccl4py.init() as comm:
        calls(comm, closed)  # Python's import machinery can swallow a handler's exception.
    for _ in range(400):
        with hccl4py.init() as comm, pytest.raises(HandlerError):  # noqa: PT012
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 4e-4))
            for _ in range(1_000_000):
                calls(comm, closed)


def test_a_signal_handlers_exception_comes_out_as_itself():
    fresh(interrupt_at_random_moments)


def test_a_handler_that_raises_while_a_failure_is_being_built(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with hccl4py.init() as comm:
        pass
    monkeypatch.setattr(hccl4py.HcclError, "__init__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        comm.barrier()


def fork_beside_busy_threads():
    import torch

    sys.setswitchinterval(1e-5)
    comm, x, stop = hccl4py.init(), torch.ones(4), threading.Event()
    owned = comm.empty(4, "float32")

    def work():
        while not stop.is_set():
            recvs = [(torch.ones(4), 0) for _ in range(20)]
            comm.batch_send_recv([(x, 0)] * 20, recvs, async_op=True).future().result()

    def child():
        signal.alarm(PATIENCE)
        own = hccl4py.Communicator(1, hccl4py.get_root_info(), 0)
        assert own.all_gather(x, async_op=True).future().result().tolist() == [1] * 4
        for use in (
            owned.to_numpy,
            lambda: owned.copy_from(floats(4)),
            lambda: np.asarray(owned),
            lambda: own.all_reduce(owned),
        ):
            assert_error(failure_of(use), UNAVAIL, "DeviceArray", "after fork")

    thread = threading.Thread(target=work)
    thread.start()
    statuses = []
    for _ in range(30):
        if (pid := os.fork()) == 0:
            try:
                child()
                os._exit(0)
            finally:
                os._exit(1)
        statuses.append(os.waitpid(pid, 0)[1])
    stop.set()
    thread.join()
    return statuses


def test_a_forked_child_makes_its_own_calls_and_cannot_use_the_parents_device_arrays():
    assert fresh(fork_beside_busy_threads) == [0] * 30


def fork_during_a_late_import(module):
    def use():
        comm = hccl4py.init()
        comm.barrier(async_op=True).future().result()
        comm.all_gather_object(comm.all_reduce(1))

    def delay(event, arguments):
        is_its_code = event == "exec" and getattr(arguments[0], "co_filename", "").endswith(module)
        if is_its_code and not has_begun.is_set():
            has_begun.set()
            time.sleep(0.3)

    has_begun = threading.Event()
    sys.addaudithook(delay)
    thread = threading.Thread(target=use)
    thread.start()
    assert has_begun.wait(PATIENCE)
    if (pid := os.fork()) == 0:
        signal.alarm(PATIENCE // 2)
        try:
            use()
            os._exit(0)
        finally:
            os._exit(1)
    thread.join()
    return os.waitpid(pid, 0)[1]


def test_a_child_that_is_forked_during_a_late_import_can_use_that_module():
    assert fresh(fork_during_a_late_import, "hccl4py/_bootstrap/world.py") == 0


def read_in_a_child_what_the_parent_has_freed(count):
    comm, (reader, writer) = hccl4py.init(), os.pipe()
    view = np.asarray(comm.empty(count, "float32"))
    view[:] = 7
    if (pid := os.fork()) == 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        os.read(reader, 1)
        os._exit(int(view[count // 2]))
    view[:] = 8
    del view
    os.write(writer, b"x")
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.parametrize(("count", "status"), [(1 << 16, 7), (1 << 25, -signal.SIGSEGV)])
def test_a_forked_child_reads_the_old_values_of_device_memory_or_none(count, status):
    assert fresh(read_in_a_child_what_the_parent_has_freed, count) == status


def sum_many_small_arrays_in_a_child():
    comm = hccl4py.init()
    views = [np.asarray(comm.empty(8, "int32")) for _ in range(20000)]
    for view in views:
        view[:] = 1
    if (pid := os.fork()) == 0:
        os._exit(int(sum(view.sum() for view in views)) // 10000)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_small_arrays_share_the_pages_that_a_fork_copies():
    assert fresh(sum_many_small_arrays_in_a_child) == 16


def test_wait_does_not_depend_on_a_finaliser_that_needs_the_waiters_lock():
    def finalise():
        entered.set()
        with lock:
            pass

    with two_ranks() as (first, second):
        lock, entered, x = threading.RLock(), threading.Event(), floats(1)
        weakref.finalize(x, finalise)
        work = first.send(x, 1, async_op=True)
        del x
        with lock:
            second.recv(floats(1), 0)
            assert entered.wait(PATIENCE)
            work.wait(PATIENCE)
