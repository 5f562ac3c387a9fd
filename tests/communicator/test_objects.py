"""Numbers, objects, lists and blocks of unknown length."""

import functools
import gc
import math
import pickle
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import hccl4py
from codes import NOT_SUPPORT, PARA
from harness import (
    assert_error,
    comm_threads,
    failure_of,
    floats,
    fresh,
    on_both_engines,
    results,
    two_ranks,
)


@on_both_engines
def test_numbers():
    def body(comm):
        rank = comm.rank
        assert comm.all_reduce(2**62 + rank) == 3 * 2**62 + 3
        assert comm.all_reduce(0.5 if rank else 1) == 2.0
        assert comm.all_reduce(np.float32(rank), op="avg") == 1.0
        assert comm.all_reduce(1.5e308, op="avg") == 1.5e308
        days = comm.all_gather(np.datetime64(rank, "D"))
        assert days.tolist() == np.arange(3).astype("M8[D]").tolist()
        assert comm.all_reduce(rank + 2, op="prod") == 24
        assert comm.all_reduce(rank * 1j) == 3j
        assert comm.all_reduce(rank == 1, op="max") is True
        assert math.isnan(comm.all_reduce(math.nan if rank == 1 else 0.0, op="min"))
        error = failure_of(comm.all_reduce, 1, op="max" if rank else "min")
        assert_error(error, PARA, "op=min", "op=max")
        for numbers in ([True, -(2**127), -0.0], [2**53 + 1, 0.1, 1 - 2j]):
            assert repr(comm.all_gather(numbers[rank])) == repr(numbers)
        assert comm.broadcast(np.uint64(2**64 - 1 - rank), root=1) == 2**64 - 2
        assert comm.broadcast(0.1 if rank == 2 else None, root=2) == 0.1

    comm_threads(3, body)


@on_both_engines
def test_objects():
    objects = [None, {"rank": "x" * 40_000}, b"\0" * 800_000]

    def body(comm):
        rank = comm.rank
        assert comm.broadcast_object(objects[rank], root=1) == objects[1]
        assert comm.all_gather_object(rank) == [0, 1, 2]
        assert comm.all_gather_object(objects[rank]) == objects
        assert comm.gather_object(objects[rank], root=2) == (objects if rank == 2 else None)
        assert comm.scatter_object(objects if rank == 1 else None, root=1) == objects[rank]
        for obj in objects:
            if rank == 0:
                comm.send_object(obj, 2)
            elif rank == 2:
                assert comm.recv_object(0) == obj

    comm_threads(3, body)


def with_buffers(rank):
    """Rank 0's object is small. The others have different numbers of large arrays."""
    frozen = np.arange(20_000.0) + rank
    frozen.flags.writeable = False
    columns = np.asfortranarray(np.arange(30_000).reshape(100, 300) * rank)
    return ["small", [frozen, columns, np.ones(3)], [frozen + i for i in range(70)]][rank]


@on_both_engines
def test_objects_with_large_buffers():
    objects = [with_buffers(rank) for rank in range(3)]

    def check(found, wanted):
        np.testing.assert_equal(found, wanted)
        return found

    def body(comm):
        rank, own = comm.rank, with_buffers(comm.rank)
        frozen, columns, _ = check(comm.all_gather_object(own), objects)[1]
        assert (frozen.flags.writeable, columns.flags.writeable) == (False, True)
        assert columns.flags.f_contiguous
        assert rank != 1 or not np.shares_memory(columns, own[1])
        for root in range(3):
            check(comm.broadcast_object(own, root=root), objects[root])
            check(comm.gather_object(own, root=root), objects if rank == root else None)
            check(comm.scatter_object(objects, root=root), own)
        if rank == 0:
            for obj in objects * 2:
                comm.send_object(obj, 1)
            comm.send(np.array([5]), 1)
        if rank == 1:
            check([comm.recv_object(0) for _ in objects], objects)
            works = [comm.recv_object(0, async_op=True) for _ in objects]
            assert comm.recv(np.array([0]), 0) == 5
            check([work.wait() for work in works], objects)

    comm_threads(3, body)


def test_objects_of_every_size_around_a_frames():
    def body(comm):
        for size in range(440, 540):
            texts = ["a" * size, "b" * (size - 7)]
            assert comm.all_gather_object(texts[comm.rank]) == texts

    comm_threads(2, body)


def test_integers_at_the_edges_of_each_width():
    edges = [
        sign * 2**bits + step for bits in (0, 63, 64, 126) for sign in (1, -1) for step in (-1, 0)
    ]

    def body(comm):
        for edge in [*edges, -(2**127)]:
            pair = [edge, -edge - 1]
            assert comm.all_gather(pair[comm.rank]) == pair
            assert comm.all_reduce(pair[comm.rank], op="prod") == math.prod(pair)
            assert comm.all_reduce(pair[comm.rank], op="min") == min(pair)

    comm_threads(2, body)


def test_every_rank_raises_for_an_object_that_does_not_pickle():
    def body(comm):
        obj = threading.Lock() if comm.rank == 1 else 0
        for share in (
            functools.partial(comm.all_gather_object, obj),
            functools.partial(comm.broadcast_object, obj, root=1),
            functools.partial(comm.gather_object, obj),
            functools.partial(comm.scatter_object, [0, 0, obj], root=1),
        ):
            with pytest.raises(TypeError if comm.rank == 1 else pickle.PicklingError):
                share()
        return comm.all_reduce(1)

    assert comm_threads(3, body) == [3] * 3


def test_objects_from_several_threads_stay_whole():
    def body(comm):
        if comm.rank == 1:
            return sorted(len(comm.recv_object(0)) for _ in range(100))
        senders = [
            threading.Thread(target=lambda n=n: [comm.send_object("x" * n, 1) for _ in range(25)])
            for n in (1, 20, 300, 4000)
        ]
        for sender in senders:
            sender.start()
        for sender in senders:
            sender.join()
        return None

    assert comm_threads(2, body)[1] == sorted([1, 20, 300, 4000] * 25)


def peak_of_one_large_object(size):
    with hccl4py.init() as comm:
        obj = bytes(size * (comm.rank == 0))
        tracemalloc.start()
        assert [len(each) for each in comm.all_gather_object(obj)] == [size, *[0] * 7]
        return tracemalloc.get_traced_memory()[1]


def test_one_large_object_is_not_multiplied_by_the_ranks():
    """There is the pickle, what is received, and the object made from that."""
    assert max(results(8, peak_of_one_large_object, 4_000_000)) < 4 * 4_000_000


@on_both_engines
def test_all_gather_v_joins_rows():
    def body(comm):
        rows = np.full((comm.rank, 3), comm.rank, np.int16)
        ragged = np.zeros((2, comm.rank + 1))
        return (
            comm.all_gather_v(rows).tolist(),
            comm.all_gather_v(ragged).shape,
            comm.all_gather_v(b"ab"[: comm.rank]),
        )

    assert comm_threads(3, body) == [([[1] * 3, [2] * 3, [2] * 3], (12,), b"aab")] * 3


@on_both_engines
def test_a_list_may_mix_types_and_repeat_an_array():
    def body(comm):
        tied = np.full(2, comm.rank + 1.0, np.float32)
        large = np.full(100_000, comm.rank + 1, np.int32)
        arrays = (tied, np.array(comm.rank, np.int8), large, tied, large, np.ones((2, 2), "f2").T)
        assert comm.all_reduce(arrays) is arrays
        assert comm.all_reduce([]) == []
        return [np.unique(each).tolist() for each in arrays]

    assert comm_threads(2, body) == [[[3], [1], [3], [3], [3], [2]]] * 2


@on_both_engines
def test_what_one_rank_alone_gets_wrong_is_raised_by_all():
    def body(comm):
        is_odd = comm.rank == 1
        for objs in ([1], {"a": 1, "b": 2}, {1, 2}, "ab", None):
            with pytest.raises(ValueError, match="a sequence of 2 objects"):
                comm.scatter_object(objs if is_odd else None, root=1)
        with pytest.raises(ValueError, match="out has 3 elements on rank 1, but the ranks give 4"):
            comm.all_gather_v(np.ones(2), np.empty(3) if is_odd else None)
        with pytest.raises(ValueError, match="root is 2"):
            comm.gather_object(0, root=2)
        return comm.all_gather(comm.rank)

    assert comm_threads(2, body) == [[0, 1]] * 2


def test_ranks_that_gather_objects_to_different_roots_are_told_so():
    def body(comm):
        error = failure_of(comm.gather_object, 0, root=comm.rank + 1 if comm.rank < 2 else 2)
        assert_error(error, PARA, "gather_object(root=1)", "gather_object(root=2)")

    comm_threads(3, body)


def test_the_shape_that_all_gather_v_makes_is_numpys():
    def body(comm):
        out = np.empty(12) if comm.rank else None
        return comm.all_gather_v(np.ones((2, 3)), out).shape, comm.all_gather_v(
            np.ones((3, 0))
        ).shape

    assert comm_threads(2, body)[0] == ((4, 3), np.concatenate([np.ones((3, 0))] * 2).shape)
    assert comm_threads(1, lambda comm: comm.all_gather(np.array(1.0)).shape) == [(1,)]


def refuse_half_of_a_list():
    with two_ranks() as comms:
        arrays = [
            [comm.empty(1 << 16, "float32"), comm.empty(1 << 16, "float64")] for comm in comms
        ]
        for comm, own in zip(comms, arrays, strict=True):
            own[0].copy_from(floats(1 << 16))
            first = weakref.ref(own[0])
            assert_error(failure_of(comm.all_reduce, own), NOT_SUPPORT, "may have been changed")
            own.clear()
            gc.collect()
            assert comm.rank == 1 or first() is not None
        works = [comm.all_reduce(floats(1), async_op=True) for comm in comms]
        return [work.wait().item() for work in works]


def test_a_list_that_a_chip_refuses_half_way_keeps_what_is_queued():
    assert fresh(refuse_half_of_a_list, HCCL4PY_CHIP="a2") == [2, 2]
