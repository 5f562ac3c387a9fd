"""Links that delay and lose packets, and the calls that do not wait for them."""

import os
import signal
import time

import numpy as np
import pytest

import hccl4py
import operator_suite as suite
from codes import PARA, REMOTE, TIMEOUT
from harness import NEVER, assert_error, failure_of, listen, tell
from hccl4py import acl
from hosts import Hosts, spread, spread_results
from operator_suite import BFP16, FP32, INT32, MAX, SUM, Case


def large_calls():
    with hccl4py.init() as comm:
        cases = [Case(operator, 100_003) for operator in suite.OPERATORS] + [
            Case(operator, 400_009, kind, op)
            for operator in ("reduce", "all_reduce")
            for kind, op in ((BFP16, SUM), (FP32, MAX), (INT32, SUM))
        ]
        suite.run(comm.handle, acl.create_stream(), cases)


@pytest.mark.usefixtures("hosts")
@pytest.mark.parametrize("placement", [(0, 1, 2), (0, 0, 1, 2, 3, 4)], ids=str)
def test_the_operators_keep_their_bits_on_long_links(placement):
    with Hosts(max(placement) + 1) as hosts, hosts.impaired(delay=0.001):
        spread_results(hosts, placement, large_calls)


def scatter_padded_blocks():
    """Rank 0's blocks lie far apart, so its array is much larger than the others'."""
    with hccl4py.init() as comm:
        count, step = 700_000, 1_000_000 if comm.rank == 0 else 700_000
        x, out = np.ones(4 * step), np.zeros(count)
        comm.reduce_scatter_v(x, out, [count] * 4, displs=range(0, 4 * step, step))
        return set(out)


def test_a_ranks_own_displacements_do_not_change_the_chunks(hosts):
    assert spread_results(hosts, (0, 0, 1, 1), scatter_padded_blocks) == [{4}] * 4


def stream():
    """The receiver begins its second receive only when the test has heard that all sends ended."""
    with hccl4py.init() as comm:
        messages = [np.full(1 + 1000 * number, number) for number in range(10)]
        if comm.rank == 0:
            for number, message in enumerate(messages):
                comm.send(message, 1, tag=number)
            return None
        comm.recv(np.ones_like(messages[0]), 0)
        listen()
        for number in range(1, 10):
            received = comm.recv(np.zeros_like(messages[number]), 0, tag=number)
            assert (received == number).all()
        return failure_of(comm.recv, np.zeros(1), 0)


def test_a_run_of_small_sends_does_not_wait_and_outlives_its_sender(hosts):
    with spread(hosts, (0, 1), stream, **NEVER) as (sender, receiver):
        sender.result()
        sender.process.wait()
        receiver.say()
        assert_error(receiver.result(), REMOTE, "rank 0 destroyed")


def send_twice(between):
    comm = hccl4py.init()
    if between == "torch":
        comm._serve_torch()
    comm.send(np.ones(9), 1) if comm.rank == 0 else comm.recv(np.ones(9), 0)
    if between == "collective":
        comm.barrier()
    if between == "reply":
        comm.recv(np.ones(9), 1) if comm.rank == 0 else comm.send(np.ones(9), 0)
    if comm.rank == 1:
        return listen()
    comm._set_timeout(0.3)
    return failure_of(comm.send, np.ones(1 << 20 if between == "large" else 9), 1)


@pytest.mark.parametrize("between", ["collective", "reply", "large", "chip", "torch"])
def test_any_other_send_waits_for_its_receive(hosts, between):
    chip = {"HCCL4PY_CHIP": "a2"} if between == "chip" else {}
    with spread(hosts, (0, 1), send_twice, between, **chip) as (sender, _):
        assert_error(sender.result(), TIMEOUT, "Missing: rank 1")


def send_one_too_many():
    with hccl4py.init() as comm:
        for _ in range(2 - comm.rank):
            comm.recv(np.ones(9), 0) if comm.rank else comm.send(np.ones(9), 1)
        comm.barrier()


def test_a_send_that_is_never_received_is_reported(hosts, capfd):
    spread_results(hosts, (0, 1), send_one_too_many)
    assert (
        "rank 1 closed a communicator without receiving all that rank 0" in capfd.readouterr().err
    )


def disagree_within_a_run():
    comm = hccl4py.init()
    transfer = comm.recv if comm.rank else comm.send
    transfer(np.ones(9), 1 - comm.rank)
    return failure_of(lambda: (transfer(np.ones(9 + comm.rank), 1 - comm.rank), comm.barrier()))


def test_a_disagreement_within_a_run_reaches_both_ranks(hosts):
    for error in spread_results(hosts, (0, 1), disagree_within_a_run):
        assert_error(error, PARA, "transfer #2", "count=9", "count=10")


def wait_in_a_pipeline():
    comm = hccl4py.init()
    comm.barrier()
    comm._set_timeout(2 if comm.rank == 3 else 60)
    if comm.rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    assert_error(failure_of(comm.recv, np.ones(4), comm.rank - 1), TIMEOUT, "Root cause: rank 0")
    if comm.rank == 2:
        time.sleep(1)
    return comm.shrink().ranks


@pytest.mark.usefixtures("hosts")
def test_a_shrink_keeps_a_rank_that_only_waited():
    with Hosts(4) as hosts, spread(hosts, range(4), wait_in_a_pipeline) as ranks:
        assert [rank.result() for rank in ranks[1:]] == [(1, 2, 3)] * 3


def outlive_the_first_machine():
    comm = hccl4py.init()
    comm.barrier()
    tell()
    listen()
    return comm.shrink().ranks


def test_a_shrink_waits_for_lost_probes_to_be_repeated(hosts):
    with spread(hosts, (0, 0, 1), outlive_the_first_machine, **NEVER) as ranks:
        [rank.hear() for rank in ranks]
        with hosts.dropping(1):
            for rank in ranks[:2]:
                rank.signal(signal.SIGKILL)
            ranks[2].say()
            time.sleep(1.5)
        assert ranks[2].result() == (2,)
