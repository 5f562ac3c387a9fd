"""Jobs over RDMA, between two guests. `tools/release-check rdma` runs them."""

import contextlib
import signal
import time

import numpy as np
import pytest

import hccl4py
import operator_suite as suite
from codes import REMOTE
from guests import UCX, UNPACKED, boot, spread
from harness import COMMAND, assert_error, eventually, failure_of, listen, output_of, tell
from hccl4py import acl
from operator_suite import Case

pytestmark = pytest.mark.slow

RDMA_AND_TCP = {"UCX_NET_DEVICES": "rxe0:1,eth0"}
RDMA_ALONE = {"UCX_TLS": "rc", "UCX_NET_DEVICES": "rxe0:1"}
LARGE = 300_007
PACKET_BYTES = 1024  # The most that RoCE puts in an Ethernet frame of 1500.


@pytest.fixture(scope="module")
def guests(tmp_path_factory):
    if not (UNPACKED.exists() and UCX.exists()):
        pytest.skip("`tools/release-check rdma` fetches the guests' kernel and UCX")
    with boot(tmp_path_factory.mktemp("initrd")) as booted:
        yield booted


def packets(guests):
    return np.array([guest.rdma_packets_sent() for guest in guests])


def operators():
    with hccl4py.init() as comm:
        cases = [Case(operator, count) for count in (7, LARGE) for operator in suite.OPERATORS]
        suite.run(comm.handle, acl.create_stream(), cases)


@pytest.mark.parametrize("variables", [RDMA_AND_TCP, RDMA_ALONE], ids=["with TCP", "alone"])
def test_the_operators(guests, variables):
    before = packets(guests)
    with spread(guests, operators, **variables) as ranks:
        [rank.result() for rank in ranks]
    # all_reduce, reduce_scatter, all_gather, all_to_all and send_recv each send a large block.
    assert min(packets(guests) - before) >= 5 * 4 * LARGE // PACKET_BYTES


def sum_when_told(timeout):
    with hccl4py.init(timeout=timeout) as comm:
        comm.barrier()
        tell()
        listen()
        total = comm.all_reduce(np.full(3, comm.rank + 1)).tolist()
        tell()
    return total


@contextlib.contextmanager
def connected(guests, function, *args):
    """Give the ranks once they have told, and have been seen to use RDMA."""
    before = packets(guests)
    with spread(guests, function, *args, **RDMA_AND_TCP) as ranks:
        [rank.hear() for rank in ranks]
        assert min(packets(guests) - before) > 0, "the job does not use RDMA"
        yield ranks


def status(guest):
    return guest.call(output_of, *COMMAND, "status")


def test_a_loss_at_close_is_made_good(guests):
    with connected(guests, sum_when_told, 100) as (sender, peer):
        with guests[0].muted():
            peer.say()
            sender.say()
            sender.hear()
            time.sleep(2)
        peer.hear()
        assert [sender.result(), peer.result()] == [[3, 3, 3]] * 2


def test_a_stopped_rank_is_not_taken_for_dead(guests):
    with connected(guests, sum_when_told, 150) as ranks:
        ranks[1].signal(signal.SIGSTOP)
        [rank.say() for rank in ranks]
        time.sleep(70)  # UCX by itself gives up after about 50 s.
        ranks[1].signal(signal.SIGCONT)
        [rank.hear() for rank in ranks]
        assert [rank.result() for rank in ranks] == [[3, 3, 3]] * 2


def wait_in_vain():
    comm = hccl4py.init()
    comm.barrier()
    comm._set_timeout(30)  # UCX by itself notices a death only after about 47 s.
    tell()
    if comm.rank == 1:
        listen()
    return failure_of(comm.barrier)


def test_a_killed_rank_is_remote_before_ucx_notices(guests):
    with connected(guests, wait_in_vain) as (waiter, victim):
        # Otherwise a message that is still unacknowledged could give the death away.
        eventually(lambda: "has waited" in status(guests[0]))
        victim.signal(signal.SIGKILL)
        assert_error(waiter.result(), REMOTE, "rank 1 ")


def test_status_shows_the_transport(guests):
    with connected(guests, sum_when_told, 100) as (waiter, _):
        waiter.say()
        eventually(lambda: "has waited" in status(guests[0]))
        assert "rc_verbs" in status(guests[0])
