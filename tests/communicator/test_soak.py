"""Random calls, with ranks killed and stopped at random moments."""

import os
import random
import signal
import time
import traceback

import pytest

import hccl4py
import operator_suite as suite
from codes import REMOTE
from harness import (
    PATIENCE,
    SMALL_CACHES,
    assert_error,
    eventually,
    failure_of,
    fresh,
    note_progress,
    resources,
)
from hccl4py import acl


def random_case(chance):
    operator = chance.choice(suite.OPERATORS)
    count = chance.randrange(1 << chance.randrange(1, 19))
    in_place = operator in suite.IN_PLACE and chance.random() < 0.3
    return suite.Case(
        operator,
        count,
        chance.choice([suite.INT32, suite.FP16, suite.FP32, suite.BFP16]),
        chance.randrange(4),
        in_place,
        chance.random() < 0.5,
        chance.randrange(99),
    )


def be_rank(size, root_info, rank, seed, ready):
    """Check every result until a peer goes. Return whether that left nothing behind."""
    acl.free(acl.malloc(1))
    before = resources()
    comm, stream, chance = (
        hccl4py.init_rank_config(size, root_info, rank),
        acl.create_stream(),
        random.Random(seed),
    )
    os.write(ready, b".")
    error = failure_of(
        lambda: [suite.run(comm, stream, [random_case(chance)]) for _ in range(100_000)]
    )
    hccl4py.destroy_comm(comm)
    acl.destroy_stream(stream)
    assert_error(error, REMOTE, f"rank {seed % size} ")
    return resources() == before


def one_job(seed):
    """Return how many faults it had: some stops, then a kill."""
    chance = random.Random(seed)
    size, root_info, (heard, ready) = chance.randint(2, 5), hccl4py.get_root_info(), os.pipe()
    pids = []
    for rank in range(size):
        if (pid := os.fork()) == 0:
            signal.alarm(PATIENCE)  # A hang becomes a failure.
            try:
                os._exit(0 if be_rank(size, root_info, rank, seed, ready) else 1)
            except BaseException:
                traceback.print_exc()
                os._exit(2)
        pids.append(pid)
    os.close(ready)
    assert [os.read(heard, 1) for _ in pids] == [b"."] * size
    os.close(heard)
    stops = chance.randrange(3)
    for pid in chance.choices(pids, k=stops):
        time.sleep(chance.random() * 0.02)
        os.kill(pid, signal.SIGSTOP)
        time.sleep(chance.random() ** 2 * 0.15)
        os.kill(pid, signal.SIGCONT)
    time.sleep(chance.random() * 0.03)
    os.kill(pids[seed % size], signal.SIGKILL)
    statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    assert statuses == [-9 if rank == seed % size else 0 for rank in range(size)], f"seed {seed}"
    return stops + 1


def soak(least_faults):
    before, faults, jobs = resources(), 0, 0
    while faults < least_faults:
        faults += one_job(jobs)
        jobs += 1
        note_progress()
    eventually(lambda: resources() == before)
    return faults, jobs


def test_a_short_soak():
    fresh(soak, 20, HCCL_EXEC_TIMEOUT="0")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_thousand_faults():
    faults, jobs = fresh(soak, 1000, HCCL_EXEC_TIMEOUT="0", **SMALL_CACHES)
    print(f"{faults} faults in {jobs} jobs")
