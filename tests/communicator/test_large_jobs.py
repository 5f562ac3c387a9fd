"""Jobs that have a tree: more than 16 ranks on a machine, or several ranks on each of several."""

import contextlib
import itertools
import os
import signal
import threading
from pathlib import Path

import pytest

import hccl4py
import operator_suite as suite
from codes import PARA, REMOTE, TIMEOUT
from harness import (
    NEVER,
    PATIENCE,
    assert_error,
    comm_threads,
    failure_of,
    flat_threads,
    floats,
    in_threads,
    job,
    listen,
    tell,
)
from hosts import spread, spread_results
from operator_suite import Case


def test_the_bits_are_the_references_on_the_tree_and_off_it():
    cases = [
        Case(operator, count, kind, op, in_place=operator in suite.IN_PLACE and op == 1)
        for operator, count, (kind, op) in itertools.product(
            suite.OPERATORS, (3, 1023, 9000), ((3, 0), (4, 1))
        )
    ]
    flat_threads(18, lambda comm, stream, _: suite.run(comm, stream, cases, together=True))


@pytest.mark.parametrize("odd", [0, 6, 19])
@pytest.mark.parametrize(
    ("usual", "unusual"),
    [
        (lambda comm: comm.all_reduce(floats(2)), lambda comm: comm.all_reduce(floats(200_000))),
        (lambda comm: comm.all_to_all(floats(20)), lambda comm: comm.barrier()),
        (lambda comm: comm.broadcast(floats(1)), lambda comm: comm.broadcast(floats(1), root=7)),
    ],
)
def test_every_rank_is_told_of_one_that_disagrees(odd, usual, unusual):
    for error in comm_threads(
        20, lambda comm: failure_of(unusual if comm.rank == odd else usual, comm)
    ):
        assert_error(error, PARA, "the ranks disagree on collective #1", f"rank {odd} called")
        assert odd in error.peers


def test_a_failure_does_not_overtake_the_call_before_it():
    def body(comm):
        assert comm.all_reduce(1) == 40
        assert_error(failure_of(comm.all_reduce, floats(1 + comm.rank)), PARA, "collective #2")

    comm_threads(40, body)


def test_the_absent_are_named_and_not_those_who_wait_for_them():
    absent, all_are_told = (6, 17), threading.Barrier(20)

    def body(comm):
        comm.barrier()
        error = None if comm.rank in absent else failure_of(comm.all_reduce, floats(2))
        all_are_told.wait(PATIENCE)
        return error

    for error in filter(
        None, comm_threads(20, body, config=hccl4py.config_init(hcclExecTimeOut=2))
    ):
        assert_error(error, TIMEOUT, "(alive, but absent)")
        assert error.peers == absent


def one_dies_and_its_leader_is_absent(victim, leader):
    comm = hccl4py.init()
    comm.barrier()
    if comm.rank == victim:
        os._exit(0)
    return listen() if comm.rank == leader else failure_of(comm.barrier)


def test_a_death_shows_though_the_rank_above_it_is_absent():
    with job(17, one_dies_and_its_leader_is_absent, 12, 11, **NEVER) as ranks:
        for rank in (0, 7, 16):
            assert_error(ranks[rank].result(), REMOTE, "rank 12 exited")


def stopped_within_the_call(stopped, count):
    """One process is that rank, and the other is the rest."""
    pair = hccl4py.init()
    root_info = pair.broadcast_object(hccl4py.get_root_info() if pair.rank == 0 else None)
    ranks = [stopped] if pair.rank else [rank for rank in range(18) if rank != stopped]

    def body(index):
        config = hccl4py.config_init(hcclExecTimeOut=0 if pair.rank else 3)
        comm = hccl4py.Communicator(18, root_info, ranks[index], device=0, config=config)
        if comm.rank == stopped:
            work = comm.all_reduce(floats(count), async_op=True)
            with contextlib.suppress(TimeoutError):
                work.wait(0.3)
            tell()
            listen()
        elif comm.rank == 17:
            listen()
        return failure_of(lambda: [comm.all_reduce(floats(count)) for _ in range(2)])

    return in_threads(len(ranks), body)


@pytest.mark.parametrize(("stopped", "count"), [(7, 2000), (0, 4)])
def test_a_rank_that_is_stopped_while_it_waits_is_the_one_named(stopped, count):
    with job(2, stopped_within_the_call, stopped, count) as (others, victim):
        victim.hear()
        victim.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, victim.process.pid, os.WSTOPPED)
        others.say()
        for error in others.result():
            assert (error.result, error.peers) == (TIMEOUT, (stopped,)), str(error)


def one_is_absent(absent):
    comm = hccl4py.init(config=hccl4py.config_init(hcclExecTimeOut=2 * (os.environ["RANK"] == "3")))
    comm.barrier()
    return listen() if comm.rank == absent else failure_of(comm.barrier)


@pytest.mark.parametrize("absent", [4, 5])
def test_a_rank_names_one_that_is_absent_on_another_machine(hosts, absent):
    with spread(hosts, (0, 0, 1, 1, 2, 2), one_is_absent, absent, **NEVER) as ranks:
        for rank in set(range(6)) - {absent}:
            error = ranks[rank].result()
            assert_error(error, TIMEOUT, f"Missing: rank {absent} (absent, or cut off)")
            assert error.peers == (absent,)


def connections():
    """Return this process's established TCP connections."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    established = {f"socket:[{row[9]}]" for row in rows if row[3] == "01"}
    own = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(descriptor))
    return own & established


def half_of_66_ranks():
    """Too many for every pair to connect. Returns the connections after init, and after a send."""
    with hccl4py.init() as pair:
        root_info = pair.broadcast_object(hccl4py.get_root_info() if pair.rank == 0 else None)
        host, before, counts = pair.rank, connections(), []
        step = threading.Barrier(33, lambda: counts.append(len(connections() - before)))

        def body(local_rank):
            with hccl4py.Communicator(66, root_info, 33 * host + local_rank, device=0) as comm:
                assert comm.all_reduce(comm.rank) == sum(range(66))
                step.wait(PATIENCE)
                comm.barrier()
                if local_rank == 5:
                    partner = (comm.rank + 33) % 66
                    comm.batch_send_recv([(floats(1), partner)], [(floats(1), partner)])
                step.wait(PATIENCE)
                comm.barrier()

        in_threads(33, body)
    return counts


def uneven_sum(*ranks_per_host):
    with hccl4py.init() as pair:
        root_info = pair.broadcast_object(hccl4py.get_root_info() if pair.rank == 0 else None)

        def body(local_rank):
            rank = sum(ranks_per_host[: pair.rank]) + local_rank
            with hccl4py.Communicator(sum(ranks_per_host), root_info, rank, device=0) as comm:
                return comm.all_reduce(rank)

        return set(in_threads(ranks_per_host[pair.rank], body))


def test_one_machine_may_have_far_more_ranks_than_another(hosts):
    assert spread_results(hosts, (0, 1), uneven_sum, 33, 2) == [{sum(range(35))}] * 2


def test_a_large_job_connects_two_ranks_only_when_they_need_it(hosts):
    for at_first, later in spread_results(hosts, (0, 1), half_of_66_ranks):
        # UCX may use a socket for each direction.
        assert 1 <= at_first <= 2
        assert 1 <= later - at_first <= 2
