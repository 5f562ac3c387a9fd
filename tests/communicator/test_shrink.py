"""Carrying on after ranks die, stall or are cut off."""

import os
import signal
import threading
import time

import pytest

import hccl4py
from codes import NETWORK, NOT_SUPPORT, PTR, REMOTE, TIMEOUT, UNAVAIL
from harness import (
    COMMAND,
    NEVER,
    PATIENCE,
    ROOT,
    assert_error,
    comm_threads,
    eventually,
    failure_of,
    job,
    listen,
    on,
    resources,
    run,
    tell,
)
from hccl4py import HcclError, acl
from hosts import spread


def obey(limit=0):
    """For each word from the test, gather who is there, shrinking until that works."""
    acl.free(acl.malloc(1))
    comm = hccl4py.init(config=hccl4py.config_init(hcclExecTimeOut=limit, hcclCommName="world"))
    comm.barrier()
    tell()
    while word := listen():
        while True:
            try:
                # A rank that was stalled may find all that one call needs waiting for it.
                comm.barrier()
                tell(tuple(comm.all_gather(int(os.environ["RANK"]))))
                break
            except HcclError:
                if word == "die in the shrink":
                    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGKILL)).start()
            try:
                comm = comm.shrink()
            except HcclError as error:
                return error
    comm.close()
    return comm.ranks, comm.name


def gather(ranks, members):
    for member in members:
        ranks[member].say("gather")
    assert [ranks[member].hear() for member in members] == [members] * len(members)


def finish(ranks, members):
    for member in members:
        ranks[member].say()
    assert [ranks[member].result() for member in members] == [(members, "world")] * len(members)


def start(hosts, placement, limit=0):
    if isinstance(placement, int):
        return job(placement, obey, limit, **NEVER)
    return spread(hosts, placement, obey, limit, **NEVER)


def begun(ranks):
    for rank in ranks:
        rank.hear()
    return tuple(range(len(ranks)))


@pytest.fixture
def placed(request):
    """Like `start`, and it needs the hosts only for a placement on them."""
    return lambda placement, limit=0: start(
        None if isinstance(placement, int) else request.getfixturevalue("hosts"), placement, limit
    )


@pytest.mark.parametrize(
    ("placement", "deaths"),
    [(5, [{0}, {2, 4}, {1}]), ((0, 0, 1, 1, 2), [{0}, {4}, {2, 3}]), ((0, 1), [{0}])],
    ids=str,
)
def test_the_survivors_of_each_death_go_on(placed, placement, deaths):
    with placed(placement) as ranks:
        members = begun(ranks)
        for dead in deaths:
            for rank in dead:
                ranks[rank].signal(signal.SIGKILL)
                ranks[rank].process.wait()
            gather(ranks, members := tuple(rank for rank in members if rank not in dead))
        finish(ranks, members)


@pytest.mark.parametrize("placement", [4, (0, 0, 1, 1)], ids=str)
def test_another_dies_while_the_shrink_waits_for_a_busy_rank(placed, placement):
    with placed(placement) as ranks:
        begun(ranks)
        ranks[0].signal(signal.SIGKILL)
        ranks[1].say("gather")
        ranks[2].say("die in the shrink")
        ranks[2].process.wait()
        ranks[3].say("gather")
        assert (ranks[1].hear(), ranks[3].hear()) == ((1, 3), (1, 3))
        finish(ranks, (1, 3))


@pytest.mark.parametrize("placement", [3, (0, 0, 1), (0, 1, 1)], ids=str)
@pytest.mark.parametrize("others_have_ended", [False, True])
def test_a_stalled_rank_that_comes_back_is_out(placed, placement, others_have_ended):
    with placed(placement, 2) as ranks:
        begun(ranks)
        gather(ranks, (0, 1))
        if others_have_ended:
            finish(ranks, (0, 1))
        ranks[2].say("gather")
        assert_error(ranks[2].result(), UNAVAIL, "rank 2 of", "is out")


@pytest.mark.parametrize(
    ("placement", "survivors"), [((0, 0, 1, 1), (0, 1)), ((0, 1, 1), (1, 2))], ids=str
)
def test_only_one_side_of_a_cut_goes_on(hosts, placement, survivors):
    with start(hosts, placement, 2) as ranks:
        others = [ranks[rank] for rank in begun(ranks) if rank not in survivors]
        with hosts.dropping(0), hosts.dropping(1):
            for rank in others:
                rank.say("gather")
            gather(ranks, survivors)
            for rank in others:
                assert_error(rank.result(), NETWORK, "no majority")
            gather(ranks, survivors)
            finish(ranks, survivors)


def test_with_nobody_lost_all_go_on_and_nothing_is_left_behind():
    def body(first):
        failure_of(first.all_gather, 1) if first.rank else first.abort()
        if first.rank == 0:
            return assert_error(failure_of(first.shrink), PTR, "closed")
        second = first.shrink()
        assert_error(failure_of(first.barrier), REMOTE)
        pending = second.recv(bytearray(1), 1 - second.rank, async_op=True)
        with second.shrink() as third:
            failure_of(pending.wait)
            return third.ranks, third.rank, third.all_reduce(1), third.timeout

    comm_threads(1, lambda comm: comm.barrier())
    before = resources()
    assert comm_threads(3, body, timeout=90) == [None, ((1, 2), 0, 2, 90), ((1, 2), 1, 2, 90)]
    eventually(lambda: resources() <= before)


def test_a_rank_that_never_comes_is_left_out_after_the_timeout():
    has_shrunk = threading.Event()

    def body(comm):
        comm._set_timeout(0.3)
        if comm.rank == 1:
            has_shrunk.wait(PATIENCE)
            return failure_of(comm.shrink).result
        with comm.shrink() as alone:
            has_shrunk.set()
            return alone.ranks

    assert comm_threads(2, body) == [(0,), UNAVAIL]


@on("a2")
def test_a_chip_cannot_shrink():
    with hccl4py.init() as comm:
        assert_error(failure_of(comm.shrink), NOT_SUPPORT, "HCCL has no way")
        comm.barrier()


def test_the_example_finishes_only_if_the_launcher_lets_it():
    launch = [*COMMAND, "run", "-n", 3]
    done = run(*launch, "--max-failures", 1, ROOT / "examples/survive.py")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "finished 200 steps on 2 ranks")
    assert "rank 0 was killed by SIGKILL; the others go on" in done.stderr
    assert run(*launch, ROOT / "examples/survive.py").returncode == 137


def test_the_launcher_ends_a_stopped_rank_that_was_left_out_and_counts_failures(script):
    program = script("""
        import os, signal, sys
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGSTOP)
        sys.exit(int(os.environ["RANK"] in sys.argv))
    """)
    launch = [*COMMAND, "run", "-n", 4, "--max-failures", 1, program]
    assert (run(*launch).returncode, run(*launch, 2, 3).returncode) == (0, 1)


def decline_to_split():
    """As where ranks may not open one another's files, so that they meet through a root info."""
    hccl4py.Communicator._split = lambda _self, _ranks, _config, exchange: exchange(0)


def die_in_a_split(has_root_info):
    comm = hccl4py.init()
    if comm.rank == 1 and not has_root_info:
        hccl4py.Communicator._split = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    elif comm.rank == 1:
        decline_to_split()
        hccl4py.Communicator._of_job = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    error = failure_of(comm.split, 0, comm.rank)
    return error, comm.shrink().ranks


@pytest.mark.parametrize("has_root_info", [False, True])
def test_a_split_notices_a_member_that_dies_on_its_way(has_root_info):
    with job(3, die_in_a_split, has_root_info, **NEVER) as ranks:
        for error, survivors in (ranks[0].result(), ranks[2].result()):
            assert_error(error, REMOTE, "rank 1 left" if has_root_info else "rank 1 exited")
            assert survivors == (0, 2)


def stay_out_of_a_split():
    comm = hccl4py.init()
    comm.barrier()
    comm._set_timeout(3 if comm.rank == 0 else 100)
    if comm.rank == 1:
        decline_to_split()
        hccl4py.Communicator._of_job = lambda *_, **__: time.sleep(600)
    # The new ranks 0, 1 and 2 are the job's 2, 0 and 1.
    return failure_of(comm.split, 0, (comm.rank + 1) % 3)


def test_a_failed_split_numbers_the_ranks_as_the_job_does():
    with job(3, stay_out_of_a_split) as ranks:
        error = ranks[0].result()
    assert_error(error, TIMEOUT, "on rank 0 (ranks 2, 0, 1)", "out on rank 0", "missing: rank 1 ")
    assert (error.rank, error.peers) == (1, (2,))
