"""Ranks that make different calls all get PARA, and nothing is written outside their buffers."""

import threading
import time

import numpy as np
import pytest

import hccl4py
from codes import PARA
from harness import assert_error, comm_threads, failure_of, floats, in_threads

# What the last rank calls, what the others call, and what the error must show.
DISAGREEMENTS = {
    "count": (
        lambda c, b: c.all_reduce(b[:998]),
        lambda c, b: c.all_reduce(b[:1000]),
        "count=998",
        "count=1000",
    ),
    "count across methods": (
        lambda c, b: c.all_reduce(b[:4]),
        lambda c, b: c.all_reduce(b),
        "count=4",
        "count=300000",
    ),
    "empty": (
        lambda c, b: c.all_reduce(b[:0]),
        lambda c, b: c.all_reduce(b[:8]),
        "count=0",
        "count=8",
    ),
    "type": (
        lambda c, b: c.all_reduce(b.view(np.int32)),
        lambda c, b: c.all_reduce(b),
        "INT32",
        "FP32",
    ),
    "op": (lambda c, b: c.all_reduce(b, op="max"), lambda c, b: c.all_reduce(b), "MAX", "SUM"),
    "avg": (lambda c, b: c.all_reduce(b, op="avg"), lambda c, b: c.all_reduce(b), "AVG", "SUM"),
    "complex": (
        lambda c, b: c.all_reduce(b.view(np.complex64)),
        lambda c, b: c.all_reduce(b),
        "count=150000, type=complex64",
        "count=300000, type=FP32",
    ),
    "bool": (
        lambda c, b: c.all_reduce(np.ones(4, bool), op="max"),
        lambda c, b: c.all_reduce(np.ones(4, np.uint8), op="max"),
        "type=bool",
        "type=UINT8",
    ),
    "types that only move": (
        lambda c, b: c.broadcast(np.zeros(2, "M8[s]")),
        lambda c, b: c.broadcast(np.zeros(2, "M8[ns]")),
        "count=2, type=datetime64[s]",
        "count=2, type=datetime64[ns]",
    ),
    "an object": (
        lambda c, b: c.broadcast_object(1),
        lambda c, b: c.broadcast(np.zeros(1, np.int64)),
        "broadcast_object(root=0)",
        "broadcast(count=1",
    ),
    "a number": (
        lambda c, b: c.all_reduce(1),
        lambda c, b: c.all_gather(1),
        "all_reduce(a number)",
        "all_gather(a number)",
    ),
    "split": (
        lambda c, b: c.split(0),
        lambda c, b: c.all_gather_object((0, 0)),
        "split()",
        "all_gather_object()",
    ),
    "gather's root": (
        lambda c, b: c.gather(b[:0], root=1),
        lambda c, b: c.gather(b[:0]),
        "gather(root=1)",
        "gather(root=0)",
    ),
    "a list's sizes": (
        lambda c, b: c.all_reduce([b[:1], b[1:4]]),
        lambda c, b: c.all_reduce([b[:2], b[2:4]]),
        "all_reduce(a list",
    ),
    "root": (
        lambda c, b: c.broadcast(b[:4], root=2),
        lambda c, b: c.broadcast(b[:4]),
        "root=2",
        "root=0",
    ),
    "reduce's root": (
        lambda c, b: c.reduce(b[:4], root=1),
        lambda c, b: c.reduce(b[:4]),
        "root=1",
        "root=0",
    ),
    "operator": (lambda c, b: c.barrier(), lambda c, b: c.broadcast(b), "barrier()", "broadcast("),
    "all_gather_v": (
        lambda c, b: c.all_gather_v(floats(2), b[:6], [1, 3, 2]),
        lambda c, b: c.all_gather_v(floats(2), b[:6], [2, 2, 2]),
        "all_gather_v",
        "counts [",
    ),
    "reduce_scatter_v": (
        lambda c, b: c.reduce_scatter_v(floats(6), b[:2], [4, 0, 2]),
        lambda c, b: c.reduce_scatter_v(floats(6), b[:2], [2, 2, 2]),
        "reduce_scatter_v",
        "counts [",
    ),
    "all_to_all_v": (
        lambda c, b: c.all_to_all_v(floats(12), b[:6], [5, 5, 2], [2, 2, 2]),
        lambda c, b: c.all_to_all_v(floats(6), b[:6], [2, 2, 2], [2, 2, 2]),
        "send count=5",
        "recv count=2",
    ),
    "all_to_all_vc": (
        lambda c, b: c.all_to_all_vc(floats(3), b[:3], [[1, 9, 1], [1, 1, 1], [1, 1, 1]]),
        lambda c, b: c.all_to_all_vc(floats(3), b[:3], [[1] * 3] * 3),
        "all_to_all_vc",
        "digest",
    ),
}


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


def test_tags_are_checked_and_transfers_match_in_order():
    def body(comm):
        x = np.full(1, comm.rank + 1)
        peer = 1 - comm.rank
        assert comm.batch_send_recv([(x, peer, 9)], [(x * 0, peer, 9)])[0] == peer + 1
        error = failure_of(comm.recv if comm.rank else comm.send, x, peer, tag=7 * comm.rank + 1)
        assert_error(error, PARA, "tag=1", "tag=8")
        assert x == comm.rank + 1

    comm_threads(2, body)


def test_an_object_is_not_received_as_an_array():
    def body(comm):
        x = np.zeros(1, np.int64)
        error = failure_of(comm.recv, x, 0) if comm.rank else failure_of(comm.send_object, 5, 1)
        assert_error(error, PARA, "send_object(peer=1)", "recv(count=1")

    comm_threads(2, body)


def test_shapes_do_not_matter():
    shapes = [(6,), (2, 3), (3, 1, 2)]
    found = comm_threads(3, lambda comm: comm.all_reduce(np.ones(shapes[comm.rank])).sum())
    assert found == [18] * 3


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
