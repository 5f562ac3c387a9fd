"""Shortages, fork, who gets in, and leaks."""

import contextlib
import ctypes
import os
import resource
import socket
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import hccl4py
import operator_suite as suite
from codes import ACL_ERROR_RT_MEMORY_ALLOCATION, PARA, REMOTE, RUNTIME, UNAVAIL
from harness import (
    NEVER,
    assert_error,
    comm_threads,
    eventually,
    failure_of,
    flat_rank,
    floats,
    fresh,
    in_threads,
    job,
    listen,
    note_progress,
    resources,
    results,
    run,
    two_ranks,
)
from hccl4py import acl


def short_of(limit):
    with hccl4py.init() as comm:
        assert_error(
            failure_of(comm.empty, 1 << 40, "int8"),
            RUNTIME,
            str(ACL_ERROR_RT_MEMORY_ALLOCATION),
            str(1 << 40),
            "available",
        )
    errors = []
    before = resource.getrlimit(limit)
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    for step in range(200):
        allowed = {
            # A root info that was never used keeps its descriptors, so they are counted afresh.
            resource.RLIMIT_NOFILE: resources()[1] - 2 + step,
            resource.RLIMIT_FSIZE: (1 + step) << 12,
            resource.RLIMIT_AS: pages * resource.getpagesize() + (step << 22),
        }
        resource.setrlimit(limit, (allowed[limit], before[1]))
        try:
            hccl4py.destroy_comm(hccl4py.init_rank_config(1, hccl4py.get_root_info(), 0))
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
        'mount -t tmpfs -o size=4k none /dev/shm && fallocate -l 4k /dev/shm/f && exec "$@"',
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
            for operator in ("all_gather", "scatter", "send_recv")
            for device in (False, True)
        ]
        suite.run(comm.handle, acl.create_stream(), cases)


def test_nothing_depends_on_reading_a_peers_memory():
    results(2, sealed_off, HCCL4PY_L3_KIB="1024")


def drop_privileges_after_init(droppers):
    with hccl4py.init() as comm:
        stream = acl.create_stream()
        suite.run(comm.handle, stream, [suite.Case("all_gather", 1)])
        if comm.rank in droppers:
            ctypes.CDLL(None).prctl(4, 0)
            if os.geteuid() == 0:
                os.setuid(65534 - comm.rank)
        cases = [
            suite.Case(operator, 1 << 20, device=device)
            for operator in ("all_reduce", "all_gather", "broadcast", "scatter", "send_recv")
            for device in (True, False)
        ]
        suite.run(comm.handle, stream, cases)


@pytest.mark.parametrize("droppers", [(0, 1, 2), (1,)])
def test_ranks_may_drop_their_privileges_after_init(droppers):
    results(3, drop_privileges_after_init, droppers, HCCL4PY_L3_KIB="1024")


def warn_with_no_standard_streams():
    with hccl4py.init() as comm:
        held = [os.readlink(f"/proc/self/fd/{number}") for number in range(3)]
        time.sleep(1.5 * comm.rank)
        return held, comm.all_reduce(np.ones(1000)).sum()


def test_a_warning_does_no_harm_where_the_standard_streams_are_closed():
    closing = ("sh", "-c", 'exec "$@" <&- >&- 2>&-', "-")
    outcomes = results(2, warn_with_no_standard_streams, prefix=closing, HCCL4PY_STALL_WARNING="1")
    assert outcomes == [(["/dev/null"] * 3, 2000)] * 2


def stage_a_large_array_once():
    def heap_mib():
        files = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
        return sum(path.stat().st_blocks >> 11 for path in files if "heap" in os.readlink(path))

    with two_ranks() as (first, second):
        work = first.send(np.ones((2048, 4096), np.float32).T, 1, async_op=True)
        assert heap_mib() >= 32
        second.recv(np.empty(2048 * 4096, np.float32), 0)
        work.wait()
        eventually(lambda: heap_mib() == 0)


def test_a_large_staging_buffer_is_given_back_with_no_further_call():
    fresh(stage_a_large_array_once)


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
        owned += 1
        assert owned.tolist() == [2] * 4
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


def rendezvous_among_strays():
    root_info = hccl4py.get_root_info()
    (address,) = own_listening_names()
    # The protocol, the job, a nonce, the size and the rank are right, and the proof is not.
    hello = bytes(root_info)[:24] + bytes(16) + (2).to_bytes(4, "little") + bytes(4 + 32)
    with contextlib.ExitStack() as strays:
        for junk in [b"", b"\xff", os.urandom(100_000), hello, hello + b"\xff" * 64] * 60:
            stray = strays.enter_context(socket.socket(socket.AF_UNIX))
            stray.connect(address)
            with contextlib.suppress(ConnectionError):
                stray.send(junk)
        return in_threads(2, lambda rank: hccl4py.Communicator(2, root_info, rank).all_reduce(1))


def test_strays_and_wrong_tokens_do_not_disturb_a_rendezvous():
    assert fresh(rendezvous_among_strays) == [2, 2]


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


def abandon_parts():
    idle = resources()
    comms = hccl4py.init_all([0, 1])
    for identity in range(5):
        hccl4py.destroy_comm(hccl4py.create_sub_comm_config(comms[0], [0, 1], identity, 0))
    for comm in comms:
        hccl4py.destroy_comm(comm)
    eventually(lambda: resources() == idle)


def test_sub_communicators_that_never_connected_end_with_their_parent():
    fresh(abandon_parts)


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
        note_progress()

    def operations(comm):
        x = np.zeros(64, np.float32)
        for call in range(calls):
            comm.all_reduce(x[: call % 64])
            note_progress()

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


def go_idle():
    def sleeps():
        return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw

    def stays_asleep():
        before = sleeps()
        time.sleep(1)
        return sleeps() - before <= 1  # That one is this thread's own.

    with hccl4py.init() as comm:
        comm.all_reduce(floats(1 << 20))
        eventually(stays_asleep)


def test_an_idle_process_takes_no_wakeups():
    results(2, go_idle)
