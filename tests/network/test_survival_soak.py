"""Programs that shrink and go on, while ranks are killed and stopped on bad links."""

import contextlib
import ctypes
import mmap
import os
import random
import signal
import time
import traceback

import numpy as np
import pytest

import hccl4py
from codes import REMOTE
from harness import NEVER, PATIENCE, Child, eventually, note_progress, resources
from hccl4py import HcclError, acl
from hosts import Hosts

CLONE_NEWNET, CLONE_NEWNS, MS_SLAVE, MS_REC, MNT_DETACH = 1 << 30, 1 << 17, 1 << 19, 1 << 14, 2


def values(job_rank, count):
    return np.arange(count, dtype=np.int64) + 1000 * job_rank


def check_sum(comm, count, total):
    assert (total == sum(values(rank, count) for rank in comm.ranks)).all()


def blocking(comm, count):
    check_sum(comm, count, comm.all_reduce(values(comm.ranks[comm.rank], count)))


def asynchronous(comm, count):
    counts = (count, 3, count // 2)
    own = comm.ranks[comm.rank]
    works = [comm.all_reduce(values(own, each), async_op=True) for each in counts]
    for each, work in zip(counts[::-1], works[::-1], strict=True):
        check_sum(comm, each, work.wait())


def ring(comm, count):
    if comm.size > 1:
        before, received = (comm.rank - 1) % comm.size, np.zeros(count, np.int64)
        work = comm.recv(received, before, async_op=True)
        comm.send(values(comm.ranks[comm.rank], count), (comm.rank + 1) % comm.size)
        work.wait()
        assert (received == values(comm.ranks[before], count)).all()


def in_halves(comm, count):
    with comm.split(comm.rank % 2) as half:
        asynchronous(half, count)
        ring(half, count)


def be_rank(size, root_info, rank, seed, board):
    """board[rank] is how many ranks it last worked with. Return the survivors, as a bit set."""
    acl.free(acl.malloc(1))
    before, comm = resources(), hccl4py.Communicator(size, root_info, rank)
    while True:
        try:
            chance = random.Random(seed + comm.size)
            while not comm.all_reduce(board[-1], op="max"):
                board[rank] = comm.size
                step = chance.choices((blocking, asynchronous, ring, in_halves), (8, 8, 8, 1))[0]
                step(comm, chance.randrange(1 << chance.randrange(1, 17)))
            break
        except HcclError as error:
            if error.result != REMOTE:
                raise
            comm = comm.shrink()
    comm.close()
    # A rendezvous whose members died may linger for a moment.
    eventually(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))
    return sum(1 << member for member in comm.ranks)


def enter(hosts, host):
    """As `ip netns exec` does. UCX finds the interfaces in /sys."""
    libc = ctypes.CDLL(None)
    with open(f"/run/netns/{hosts.names[host]}") as namespace:
        assert libc.setns(namespace.fileno(), CLONE_NEWNET) == 0
    assert libc.unshare(CLONE_NEWNS) == 0
    assert libc.mount(b"", b"/", None, MS_SLAVE | MS_REC, None) == 0
    libc.umount2(b"/sys", MNT_DETACH)
    assert libc.mount(b"sysfs", b"/sys", b"sysfs", 0, None) == 0
    os.environ["HCCL_IF_IP"] = hosts.addresses[host]


def start(size, seed, board, hosts):
    """Return the pids. Rank 0 leaves its root info on the board."""
    pids, length = [], len(board) - 9
    for rank in range(size):
        if (pid := os.fork()) == 0:
            signal.alarm(PATIENCE)  # A hang becomes a failure.
            try:
                if hosts:
                    enter(hosts, rank % 2)
                acl.set_device(0)
                if rank == 0:
                    board[8:-1], board[7] = bytes(hccl4py.get_root_info()), 1
                eventually(lambda: board[7])
                os._exit(be_rank(size, board[8 : 8 + length], rank, seed, board))
            except BaseException:
                traceback.print_exc()
                os._exit(0)
        pids.append(pid)
    return pids


def one_job(seed, hosts):
    """Return how many faults it had. Some kills follow so closely as to fall in the shrink."""
    chance, board = random.Random(seed), mmap.mmap(-1, 9 + 4108)
    size, faults = chance.randint(3, 6), 0
    pids = start(size, seed, board, hosts)
    alive, links = list(range(size)), contextlib.ExitStack()

    def settle():
        eventually(lambda: all(board[rank] == len(alive) for rank in alive))

    try:
        settle()
        if hosts and chance.random() < 0.3:  # For the rest of the job, and so for its shrinks.
            links.enter_context(hosts.impaired(chance.random() * 0.005, chance.random() * 0.03))
        for _ in range(chance.randrange(1, size)):
            if chance.random() < 0.7:
                settle()
            for pid in (pids[rank] for rank in chance.choices(alive, k=chance.randrange(3))):
                os.kill(pid, signal.SIGSTOP)
                time.sleep(chance.random() ** 3 * 0.15)
                os.kill(pid, signal.SIGCONT)
                faults += 1
            drops = bool(hosts) and chance.random() < 0.3
            with hosts.dropping(chance.randrange(2)) if drops else contextlib.nullcontext():
                time.sleep(chance.random() * 0.02)
            time.sleep(chance.random() ** 2 * 0.1)
            os.kill(pids[alive.pop(chance.randrange(len(alive)))], signal.SIGKILL)
            faults += 1 + drops
        settle()
    finally:
        board[-1] = 1
        with links:
            statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    survivors = sum(1 << rank for rank in alive)
    assert statuses == [survivors if rank in alive else -9 for rank in range(size)], f"seed {seed}"
    return faults


def soak(least_faults, first_seed, is_spread):
    with Hosts(2) if is_spread else contextlib.nullcontext() as hosts:
        before, faults, jobs = resources(), 0, 0
        while faults < least_faults:
            faults += one_job(first_seed + jobs, hosts)
            jobs += 1
            note_progress()
        eventually(lambda: resources() == before)
    return faults, jobs


def soak_in_parallel(faults_each, pairs):
    """Half of the workers have two hosts. Return their faults and jobs."""
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(Child(soak, faults_each, 100_000 * index, index % 2, **NEVER))
            for index in range(2 * pairs)
        ]
        return np.sum([worker.result() for worker in workers], axis=0)


@pytest.mark.usefixtures("hosts")
def test_a_short_soak():
    soak_in_parallel(30, 1)


@pytest.mark.slow
@pytest.mark.timeout(7200)
@pytest.mark.usefixtures("hosts")
def test_ten_thousand_faults():
    faults, jobs = soak_in_parallel(1250, 4)
    print(f"{faults} faults in {jobs} jobs")
