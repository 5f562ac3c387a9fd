"""Never hang, never lie: real signals on real processes.

No test asserts a time. Each sets the limits so high that an answer can only come from detection.
"""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import operator_suite as suite
import pytest
from harness import (
    Child, assert_error, comm_threads, eventually, failure_of, flat_rank, flat_threads, fresh, in_threads,
    job, listen, resources, results, run, tell,
)  # fmt: skip

import hccl4py
from hccl4py import acl, types

PARA, UNAVAIL, TIMEOUT, REMOTE = 1, 7, 9, 21
NEVER = {"HCCL_EXEC_TIMEOUT": "0", "HCCL_CONNECT_TIMEOUT": "7200"}
FP32 = types.HCCL_DATA_TYPE_FP32


def floats(count):
    return np.ones(count, np.float32)


# What the last rank calls, what the others call, and what the error must show.
DISAGREEMENTS = {
    "count": (lambda c, b: c.all_reduce(b[:998]), lambda c, b: c.all_reduce(b[:1000]), "count=998", "count=1000"),
    "count across methods": (lambda c, b: c.all_reduce(b[:4]), lambda c, b: c.all_reduce(b), "count=4", "count=300000"),
    "empty": (lambda c, b: c.all_reduce(b[:0]), lambda c, b: c.all_reduce(b[:8]), "count=0", "count=8"),
    "type": (lambda c, b: c.all_reduce(b.view(np.int32)), lambda c, b: c.all_reduce(b), "INT32", "FP32"),
    "op": (lambda c, b: c.all_reduce(b, op="max"), lambda c, b: c.all_reduce(b), "MAX", "SUM"),
    "root": (lambda c, b: c.broadcast(b[:4], root=2), lambda c, b: c.broadcast(b[:4]), "root=2", "root=0"),
    "reduce's root": (lambda c, b: c.reduce(b[:4], root=1), lambda c, b: c.reduce(b[:4]), "root=1", "root=0"),
    "operator": (lambda c, b: c.barrier(), lambda c, b: c.broadcast(b), "barrier()", "broadcast("),
    "all_gather_v": (
        lambda c, b: c.all_gather_v(floats(2), b[:6], [1, 3, 2]),
        lambda c, b: c.all_gather_v(floats(2), b[:6], [2, 2, 2]), "all_gather_v", "counts [",
    ),
    "reduce_scatter_v": (
        lambda c, b: c.reduce_scatter_v(floats(6), b[:2], [4, 0, 2]),
        lambda c, b: c.reduce_scatter_v(floats(6), b[:2], [2, 2, 2]), "reduce_scatter_v", "counts [",
    ),
    "all_to_all_v": (
        lambda c, b: c.all_to_all_v(floats(12), b[:6], [5, 5, 2], [2, 2, 2]),
        lambda c, b: c.all_to_all_v(floats(6), b[:6], [2, 2, 2], [2, 2, 2]), "send count=5", "recv count=2",
    ),
    "all_to_all_vc": (
        lambda c, b: c.all_to_all_vc(floats(3), b[:3], [[1, 9, 1], [1, 1, 1], [1, 1, 1]]),
        lambda c, b: c.all_to_all_vc(floats(3), b[:3], [[1] * 3] * 3), "all_to_all_vc", "digest",
    ),
}  # fmt: skip


@pytest.mark.parametrize("kind", DISAGREEMENTS)
def test_ranks_that_disagree_all_get_para(kind):
    odd, usual, *phrases = DISAGREEMENTS[kind]

    def body(comm):
        for _ in range(40):
            comm.all_reduce(floats(1))
        memory = floats(300_100)
        error = failure_of(odd if comm.rank == 2 else usual, comm, memory[:300_000])
        assert_error(error, PARA, "collective #41", "rank 2 called", *phrases)
        assert (memory[300_000:] == 1).all()
        assert failure_of(comm.barrier).explanation == error.explanation

    comm_threads(3, body)


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (floats(8), floats(4)),
        (floats(100_000), floats(1)),
        (floats(0), floats(8)),
        (floats(2), np.ones(2, np.int32)),
    ],
)
def test_a_send_and_its_receive_disagree(sent, expected):
    def body(comm):
        memory = np.zeros(expected.size + 4, expected.dtype)
        error = (
            failure_of(comm.recv, memory[:-4], 0) if comm.rank else failure_of(comm.send, sent, 1)
        )
        assert_error(error, PARA, f"send(count={sent.size}", f"recv(count={expected.size}")
        assert not memory.any()

    comm_threads(2, body)


def test_a_disagreement_shows_though_a_third_rank_is_absent():
    done = threading.Barrier(3)

    def body(comm):
        error = failure_of(comm.all_reduce, floats(comm.rank)) if comm.rank else None
        done.wait()
        return (error or failure_of(comm.barrier)).result

    assert comm_threads(3, body) == [PARA] * 3


def test_disagreements_at_init():
    for sizes, ranks, phrase in (
        ((2, 3), (0, 1), "nranks=3"),
        ((3, 3, 3), (1, 1, 0), "two callers joined as rank 1"),
    ):
        root_info = hccl4py.get_root_info()

        def join(index, sizes=sizes, ranks=ranks, root_info=root_info):
            time.sleep(0.2 * (index == 2))
            return failure_of(hccl4py.init_rank_config, sizes[index], root_info, ranks[index])

        for error in in_threads(len(ranks), join):
            assert_error(error, PARA, phrase)


def loop_until_one_leaves(how, count):
    comm, other = hccl4py.init(), hccl4py.init()
    survivors = other.split(None if comm.rank == 1 else 0)
    x = np.asarray(comm.empty(count, np.float32)) if how == "kill, lending" else floats(count)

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
        ("kill, lending", 1 << 20),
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
        assert first.process.wait(60) == 0
        receiver.signal(signal.SIGCONT)
        time.sleep(0.4)
        last.say()
        assert receiver.result() == [59_999, 0]


def die_during_init(root_info, rank):
    tell()
    return failure_of(hccl4py.init_rank_config, 3, root_info, rank)


def test_a_death_during_init():
    root_info = hccl4py.get_root_info()
    with (
        Child(die_during_init, root_info, 0, **NEVER) as waiting,
        Child(die_during_init, root_info, 2) as dying,
    ):
        waiting.hear(), dying.hear()
        time.sleep(0.5)
        dying.signal(signal.SIGKILL)
        assert_error(waiting.result(), REMOTE, "rank 2 died")


def never_use_the_part():
    comm = hccl4py.init()
    if comm.rank == 1:
        os._exit(0)
    part, stream = hccl4py.create_sub_comm_config(comm.handle, [0, 1], 1, 0), acl.create_stream()
    hccl4py.barrier(part, stream)
    return failure_of(acl.synchronize_stream, stream, part)


def test_a_death_before_a_sub_communicator_connects():
    with job(2, never_use_the_part, **NEVER) as ranks:
        assert_error(ranks[0].result(), REMOTE, "rank 1 exited")


def context_switches():
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_nvcsw + usage.ru_nivcsw


def thread_states(pid):
    return {
        Path(task, "stat").read_text().rpartition(") ")[2][0]
        for task in Path(f"/proc/{pid}/task").iterdir()
    }


def stalled(limit):
    comm = hccl4py.init()
    if limit:
        root_info = comm.broadcast_object(hccl4py.get_root_info() if comm.rank == 0 else None)
        comm = hccl4py.Communicator(comm.size, root_info, comm.rank, timeout=limit)
    comm.broadcast(floats(5))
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
        samples = [(time.sleep(0.013), thread_states(ranks[0].process.pid))[1] for _ in range(40)]
        ranks[1].signal(signal.SIGCONT)
        assert [rank.result() for rank in ranks] == [[3, 3, 3]] * 3
    assert samples.count({"S"}) > 20
    lines = (tmp_path / "stderr").read_text().splitlines()
    assert all(
        line.startswith("hccl4py: rank 0 has waited") and "Missing: rank 1" in line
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


@pytest.mark.parametrize("where", ["collective", "recv", "work", "close", "stream"])
def test_ctrl_c_interrupts_tells_the_peer_and_writes_nothing_afterwards(where):
    with job(2, interrupted, where, **NEVER) as (waiter, peer):
        waiter.hear()
        time.sleep(0.2)
        waiter.signal(signal.SIGINT)
        waiter.hear()
        peer.say()
        assert_error(peer.result(), REMOTE, "rank 0 gave up")
        waiter.say()
        assert waiter.result()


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


def short_of(limit):
    with hccl4py.init() as comm:
        assert_error(
            failure_of(comm.empty, 1 << 40, "int8"), 15, "207001", str(1 << 40), "available"
        )
    root_info = hccl4py.get_root_info()
    errors = []
    before = resource.getrlimit(limit)
    first = {
        resource.RLIMIT_NOFILE: resources()[1] - 2,
        resource.RLIMIT_FSIZE: 1 << 12,
        resource.RLIMIT_AS: 0,
    }[limit]
    first = first or int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    for step in range(200):
        resource.setrlimit(
            limit,
            (
                first
                + step
                * {resource.RLIMIT_NOFILE: 1, resource.RLIMIT_FSIZE: 1 << 12}.get(limit, 1 << 22),
                before[1],
            ),
        )
        try:
            hccl4py.destroy_comm(
                hccl4py.init_rank_config(1, root_info if step == 0 else hccl4py.get_root_info(), 0)
            )
            acl.free(acl.malloc(1 << 16 if limit == resource.RLIMIT_FSIZE else 1 << 27))
            break
        except hccl4py.HcclError as error:
            errors.append(error)
        finally:
            resource.setrlimit(limit, before)
    return errors


@pytest.mark.parametrize(
    ("limit", "flag"),
    [
        (resource.RLIMIT_NOFILE, "ulimit -n"),
        (resource.RLIMIT_FSIZE, "ulimit -f"),
        (resource.RLIMIT_AS, "ulimit -v"),
    ],
)
def test_every_shortage_is_an_error_that_names_the_limit(limit, flag):
    errors = fresh(short_of, limit)
    assert 0 < len(errors) < 200
    assert all(flag in str(error) for error in errors), [str(error) for error in errors]


def big_reduction():
    with hccl4py.init() as comm:
        x = floats(32 << 20)
        return comm.all_reduce(x).min()


def test_a_full_dev_shm_does_not_matter():
    prefix = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero > /dev/shm/f && exec "$@"',
        "sh",
    ]
    if run(*prefix, "true").returncode != 0:
        pytest.skip("mount namespaces are not permitted here")
    assert results(8, big_reduction, prefix=prefix) == [8] * 8


def sealed_off():
    ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE: peers can neither map nor pull its memory.
    if os.geteuid() == 0:
        # Another user may be unable to read the installation, so all of it is loaded first.
        with hccl4py.init() as comm:
            suite.run(comm.handle, acl.create_stream(), [suite.Case("all_gather", 1)])
        os.setuid(65534)
    with hccl4py.init() as comm:
        cases = [
            suite.Case(operator, 1 << 20, device=device)
            for operator in ("all_gather", "send_recv")
            for device in (False, True)
        ]
        return suite.run(comm.handle, acl.create_stream(), cases)


def test_nothing_depends_on_reading_a_peers_memory():
    assert results(2, sealed_off, HCCL4PY_L3_KIB="1024") == [4, 4]


def fork_a_child():
    comm, stream = hccl4py.init(), acl.create_stream()
    owned = np.asarray(comm.empty(4, np.float32))
    owned[:] = 1
    if comm.rank == 0:
        comm.all_reduce(owned)
        return failure_of(comm.barrier)
    if os.fork() == 0:
        assert_error(failure_of(comm.barrier), UNAVAIL, "after fork")
        assert_error(failure_of(hccl4py.barrier, comm.handle, stream), PARA, "after fork")
        comm.close()
        del owned
        with flat_rank(1, hccl4py.get_root_info(), 0) as (fresh_comm, fresh_stream):
            suite.run(fresh_comm, fresh_stream, [suite.Case("all_reduce", 9, device=True)])
        sys.exit(0)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 0
    assert comm.all_reduce(owned).tolist() == [2] * 4
    if os.fork() == 0:
        with contextlib.suppress(EOFError):
            listen()
    os._exit(0)


def test_a_forked_child_is_refused_and_neither_its_exit_nor_its_life_affects_the_job():
    with job(2, fork_a_child, **NEVER) as ranks:
        assert_error(ranks[0].result(), REMOTE, "rank 1 exited")


def forked_ranks():
    root_info = hccl4py.get_root_info()
    for rank in range(2):
        if os.fork() == 0:
            os._exit(hccl4py.Communicator(2, root_info, rank).all_reduce(5))
    statuses = [os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(2)]
    return statuses, failure_of(hccl4py.init_rank_config, 2, root_info, 0).result


def test_ranks_may_be_forked_from_the_maker_of_the_root_info():
    assert fresh(forked_ranks) == ([10, 10], PARA)


def own_listening_names():
    """Return the abstract sockets on which this process listens."""
    own = {os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()}
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:]]
    return [
        f"\0{row[7][1:]}"
        for row in rows
        if len(row) > 7 and row[3] == "00010000" and f"socket:[{row[6]}]" in own
    ]


def meeting_among_strays():
    root_info = hccl4py.get_root_info()
    (address,) = own_listening_names()
    hello = bytes(root_info)[:8] + bytes(16) + (2).to_bytes(4, "little") + bytes(4)
    with contextlib.ExitStack() as strays:
        for junk in [b"", b"\xff", os.urandom(100_000), hello, hello + b"\xff" * 64] * 60:
            stray = strays.enter_context(socket.socket(socket.AF_UNIX))
            stray.connect(address)
            with contextlib.suppress(ConnectionError):
                stray.send(junk)
        return in_threads(2, lambda rank: hccl4py.Communicator(2, root_info, rank).all_reduce(1))


def test_strays_and_wrong_tokens_do_not_disturb_a_meeting():
    assert fresh(meeting_among_strays) == [2, 2]


def as_another_user(root_info):
    hccl4py.backend()
    os.setuid(65534)
    return failure_of(hccl4py.init_rank_config, 1, root_info, 0)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to change user")
def test_another_user_is_not_admitted_even_with_the_token():
    root_info = hccl4py.get_root_info()
    assert_error(fresh(as_another_user, root_info), PARA, "another user")
    assert hccl4py.destroy_comm(hccl4py.init_rank_config(1, root_info, 0)) == 0


def resident_kib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() // 1024


def churn(cycles, calls):
    def one_cycle(fails):
        def body(comm):
            x = np.asarray(comm.empty(3000, np.float32))
            return (
                failure_of(comm.all_reduce, x[comm.rank :])
                if fails
                else comm.all_reduce(x, async_op=fails is None)
            )

        comm_threads(2, body)

    def operations(comm):
        x = np.zeros(64, np.float32)
        for call in range(calls):
            comm.all_reduce(x[: call % 64])

    acl.free(acl.malloc(1))
    idle = resources()
    for cycle in range(60):
        one_cycle([False, True, None][cycle % 3])
    before = resident_kib()
    for cycle in range(cycles):
        one_cycle(cycle % 3 == 1)
    comm_threads(2, operations)
    eventually(lambda: resources() == idle)
    return resident_kib() - before


def test_a_thousand_cycles_and_a_million_operations_leave_nothing_behind():
    assert fresh(churn, 1000, 1_000_000) < 4096


def idle_wakeups():
    with hccl4py.init() as comm:
        comm.all_reduce(floats(1 << 20))
        time.sleep(0.5)
        before = context_switches()
        time.sleep(1)
        return context_switches() - before


def test_an_idle_process_takes_no_wakeups():
    assert max(results(2, idle_wakeups)) <= 3
