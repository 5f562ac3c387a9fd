"""Communicator's methods against the reference."""

import ctypes
import functools
import itertools
import math
import pickle
import threading

import ml_dtypes
import numpy as np
import pytest

import hccl4py
import reference
from harness import (
    PARA,
    PTR,
    assert_error,
    comm_threads,
    failure_of,
    flat_threads,
    on_both_engines,
    results,
)
from hccl4py import acl, types


class Exercise:
    """Each method against the reference, with host or device arrays, blocking or not."""

    def __init__(self, comm, dtype, count, on_device, mode):
        self.comm, self.dtype, self.count, self.on_device, self.mode = (
            comm,
            np.dtype(dtype),
            count,
            on_device,
            mode,
        )
        self.me, self.ranks, self.root = comm.rank, range(comm.size), comm.size - 1

    def data(self, rank, count=None, index=0):
        return reference.data(self.dtype, self.count if count is None else count, rank, index)

    def place(self, values):
        if not self.on_device:
            return values.copy()
        placed = self.comm.empty(values.shape, values.dtype)
        placed.copy_from(values)
        return placed

    def blank(self, count):
        return self.place(np.zeros(count, self.dtype))

    def check(self, expected, method, *args, **kwargs):
        result = getattr(self.comm, method)(*args, **kwargs, **self.mode)
        if self.mode:
            assert isinstance(result, hccl4py.Work)
            work, result = result, result.wait()
            assert work.is_completed()
        if expected is None:
            assert result is None
            return None
        for found in result if isinstance(result, list) else [result]:
            assert (
                found.to_numpy() if self.on_device else found
            ).tobytes() == expected.tobytes(), method
        return result

    def reductions(self):
        me, size, count, is_root = self.me, self.comm.size, self.count, self.me == self.root
        mine = self.data(me)
        for op in ("sum", "max", types.HCCL_REDUCE_MIN):
            total = reference.reduce(
                op if isinstance(op, str) else "min", [self.data(rank) for rank in self.ranks]
            )
            x, out = self.place(mine), self.blank(count)
            assert self.check(total, "all_reduce", x, out, op=op) is out
            self.check(
                total if is_root else None, "reduce", x, self.blank(count), root=self.root, op=op
            )
            assert self.check(total, "all_reduce", x, op=op) is x
            self.check(
                total if is_root else None, "reduce", self.place(mine), root=self.root, op=op
            )
        wide = reference.reduce("sum", [self.data(rank, count * size) for rank in self.ranks])
        x = self.place(self.data(me, count * size))
        self.check(wide[me * count : (me + 1) * count], "reduce_scatter", x)
        counts = [0, *[count] * (size - 2), 2 * count] if size > 1 else [count]
        start = sum(counts[:me])
        self.check(
            wide[start : start + counts[me]], "reduce_scatter_v", x, self.blank(counts[me]), counts
        )
        displs = [count * (size - 1 - rank) for rank in self.ranks]
        self.check(
            wide[displs[me] :][: count // 2],
            "reduce_scatter_v",
            x,
            self.blank(count // 2),
            [count // 2] * size,
            displs=displs,
        )
        if reference.is_float(self.dtype) and "stream" not in self.mode:
            wider = np.float32 if self.dtype.itemsize == 2 else self.dtype
            with np.errstate(all="ignore"):
                mean = (wide.astype(wider) / np.array(size, wider)).astype(self.dtype)
            self.check(mean[me * count : (me + 1) * count], "reduce_scatter", x, op="avg")
            self.check(
                mean if is_root else None,
                "reduce",
                x,
                self.blank(count * size),
                root=self.root,
                op="avg",
            )
            self.check(mean, "all_reduce", x, op="avg")

    def movements(self):
        me, size, count, root, ranks = self.me, self.comm.size, self.count, self.root, self.ranks
        x, joined = self.place(self.data(me)), np.concatenate([self.data(rank) for rank in ranks])
        self.check(joined, "all_gather", x)
        self.check(joined if me == root else None, "gather", x, root=root)
        self.check(self.data(root), "broadcast", self.place(self.data(me)), root=root)
        self.check(
            self.data(me),
            "scatter",
            self.place(joined) if me == root else None,
            self.blank(count),
            root=root,
        )
        self.check(None, "barrier")

        def blocks(matrix):
            sent = np.concatenate([self.data(me, matrix[me][j], j) for j in ranks])
            return self.place(sent), np.concatenate(
                [self.data(i, matrix[i][me], me) for i in ranks]
            )

        sent, received = blocks([[count] * size] * size)
        self.check(received, "all_to_all", sent)
        matrix = [[count * ((i + 2 * j) % 3) for j in ranks] for i in ranks]
        sent, received = blocks(matrix)
        self.check(received, "all_to_all_vc", sent, self.blank(received.size), np.array(matrix))
        self.check(
            received,
            "all_to_all_v",
            sent,
            self.blank(received.size),
            matrix[me],
            [row[me] for row in matrix],
        )

        counts = [count * (rank % 2) for rank in ranks]
        gapped = self.data(99, (count + 1) * size)
        out = self.place(gapped)
        for rank in ranks:
            gapped[rank * (count + 1) :][: counts[rank]] = self.data(rank, counts[rank])
        self.check(
            gapped,
            "all_gather_v",
            self.place(self.data(me, counts[me])),
            out,
            counts,
            displs=[rank * (count + 1) for rank in ranks],
        )

        after, before = (me + 1) % size, (me - 1) % size
        self.check(
            self.data(before), "batch_send_recv", [(x, after)], [(self.blank(count), before)]
        )
        if size > 1 and me < 2:
            self.check(
                *((None, "send", x, 1) if me == 0 else (self.data(0), "recv", self.blank(count), 0))
            )


def every_method():
    runs = 0
    with hccl4py.init() as comm:
        modes = [{}, {"async_op": True}, {"stream": acl.create_stream()}]
        for dtype, count, on_device, mode in itertools.product(
            (np.float32, np.int32, ml_dtypes.bfloat16), (0, 1, 50_001), (False, True), modes
        ):
            if on_device or "stream" not in mode or acl.soc_name() == "Hccl4pyHost":
                exercise = Exercise(comm, dtype, count, on_device, mode)
                exercise.reductions()
                exercise.movements()
                runs += 1
    return runs


@pytest.mark.parametrize(("size", "chip"), [(1, ""), (3, ""), (2, "a2"), (3, "950")])
def test_every_method_against_the_reference(size, chip):
    assert results(size, every_method, HCCL4PY_CHIP=chip) == [45 if chip else 54] * size


@on_both_engines
def test_the_standard_in_place_forms():
    def body(comm):
        gathered, reduced, rooted = (
            np.zeros((3, 2), np.int32),
            np.arange(6, dtype=np.int32),
            np.zeros((3, 2), np.int32),
        )
        gathered[comm.rank] = rooted[comm.rank] = comm.rank + 1
        comm.all_gather(gathered[comm.rank], gathered)
        comm.gather(rooted[comm.rank], rooted, root=0)
        mine = comm.reduce_scatter(reduced, reduced.reshape(3, 2)[comm.rank])
        comm.all_reduce(gathered, gathered.ravel())
        return gathered[:, 0].tolist(), mine.tolist(), rooted[:, 1].tolist()

    assert comm_threads(3, body) == [
        ([3, 6, 9], [0, 3], [1, 2, 3]),
        ([3, 6, 9], [6, 9], [0, 2, 0]),
        ([3, 6, 9], [12, 15], [0, 0, 3]),
    ]


@on_both_engines
def test_numbers_and_objects():
    def body(comm):
        rank = comm.rank
        assert comm.all_reduce(2**62 + rank) == 3 * 2**62 + 3
        assert comm.all_reduce(0.5 if rank else 1) == 2.0
        assert comm.all_reduce(np.float32(rank), op="avg") == 1.0
        assert comm.all_reduce(rank + 2, op="prod") == 24
        assert comm.all_reduce(rank * 1j) == 3j
        assert comm.all_reduce(rank == 1, op="max") is True
        assert math.isnan(comm.all_reduce(math.nan if rank == 1 else 0.0, op="min"))
        assert_error(
            failure_of(comm.all_reduce, 1, op="max" if rank else "min"), 1, "op=min", "op=max"
        )
        assert comm.broadcast_object({"rank": rank}, root=2) == {"rank": 2}
        assert comm.all_gather_object("x" * 40_000 * rank or None) == [
            None,
            "x" * 40_000,
            "x" * 80_000,
        ]
        for share in (comm.all_gather_object, functools.partial(comm.broadcast_object, root=1)):
            with pytest.raises(TypeError if rank == 1 else pickle.PicklingError):
                share(threading.Lock() if rank == 1 else 0)
        return comm.all_reduce(1)

    assert comm_threads(3, body) == [3] * 3


@on_both_engines
def test_split_nests_and_orders_by_key():
    def body(comm):
        half = comm.split(
            None if comm.rank == 4 else ("even", "odd")[comm.rank % 2], key=-comm.rank
        )
        if half is None:
            return None
        with half, half.split(half.rank) as single:
            return (
                half.rank,
                half.all_gather_object(comm.rank),
                single.size,
                half.device == comm.device,
            )

    expected = [
        (1, [2, 0], 1, True),
        (1, [3, 1], 1, True),
        (0, [2, 0], 1, True),
        (0, [3, 1], 1, True),
        None,
    ]
    assert comm_threads(5, body) == expected


@on_both_engines
def test_name_ranks_and_local_rank():
    def body(comm):
        half = comm.split(comm.rank % 2, key=-comm.rank, name=f"half {comm.rank % 2}")
        with half, half.split(0, key=-half.rank) as again:
            assert again.name not in ("", comm.name, half.name)
            assert hccl4py.get_comm_name(half.handle) == half.name
            assert hccl4py.Communicator.from_handle(again.handle).ranks == again.ranks
            return comm.name, comm.ranks, comm.local_rank, half.name, half.ranks, again.ranks

    config = hccl4py.config_init(hcclCommName="world")
    assert comm_threads(4, body, config=config)[3] == (
        "world",
        (0, 1, 2, 3),
        3,
        "half 1",
        (3, 1),
        (1, 3),
    )


def test_split_keeps_the_config():
    def body(comm):
        with comm.split(0) as part:
            return failure_of(part.recv, bytearray(1), 1 - part.rank)

    for error in comm_threads(2, body, config=hccl4py.config_init(hcclExecTimeOut=1)):
        assert_error(error, hccl4py.HcclResult.HCCL_E_TIMEOUT, "hcclExecTimeOut=1")


@on_both_engines
def test_from_handle_takes_arrays_and_leaves_the_handle_alive():
    def body(handle, _stream, rank):
        for given in (handle, handle.value, ctypes.c_void_p(handle.value)):
            with hccl4py.Communicator.from_handle(given, timeout=100) as comm:
                assert (comm.rank, comm.size, comm.device, comm.timeout) == (rank, 2, rank, 100)
                work = comm.all_reduce(np.ones(2, np.float32), async_op=True)
            assert work.wait().tolist() == [2, 2]
            assert "closed" in repr(comm)
            assert_error(failure_of(comm.barrier), PTR, "closed")
        comm = hccl4py.Communicator.from_handle(handle)
        assert comm.all_reduce(1) == hccl4py.get_rank_size(handle) == 2
        hccl4py.destroy_comm(handle)
        assert_error(failure_of(comm.barrier), PTR, "closed")

    flat_threads(2, body)
    assert_error(failure_of(hccl4py.Communicator.from_handle, None), PTR, "null")
    assert_error(failure_of(hccl4py.Communicator.from_handle, 12345), PARA, "not valid")


def test_a_misplaced_argument_gets_one_sentence():
    x = np.ones(2)
    with hccl4py.init() as comm:
        for call, sentence in [
            (
                lambda: comm.broadcast(x, 0),
                "broadcast() takes 1 argument by position, but got 2; give root by name, as root=...",
            ),
            (
                lambda: comm.barrier(asynch=True),
                "barrier() has no argument 'asynch'; it takes async_op, stream",
            ),
            (lambda: comm.scatter(x), "scatter() needs the argument out"),
            (lambda: comm.all_reduce(x, x=x), "all_reduce() got x both by position and by name"),
            (lambda: comm.barrier(async_op="yes"), "async_op must be True or False, not str"),
            (lambda: comm.close(True), "close() takes 0 arguments by position, but got 1"),
            (lambda: hccl4py.barrier(comm.handle), "barrier() needs the argument stream"),
            (lambda: hccl4py.HcclSendRecvItem(0, 1), "HcclSendRecvItem() needs the argument count"),
            (
                hccl4py.Communicator.__new__(hccl4py.Communicator).barrier,
                "this Communicator was never initialised",
            ),
        ]:
            with pytest.raises(TypeError) as raised:
                call()
            assert str(raised.value) == sentence
        assert comm.all_reduce(**{"".join("x"): x, "".join(["async", "_op"]): np.True_}).wait() is x
