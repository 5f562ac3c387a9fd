"""Communicator's methods, the arrays that it takes and refuses, and what it keeps alive."""

import array
import asyncio
import contextlib
import ctypes
import functools
import gc
import itertools
import math
import pickle
import sys
import threading
import time
import weakref

import ml_dtypes
import numpy as np
import pytest
import reference
from harness import (
    assert_error,
    comm_threads,
    eventually,
    failure_of,
    fresh,
    in_threads,
    output_of,
    results,
)

import hccl4py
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


def on_both_engines(function):
    """Run a test here, and again in rehearsal, where host arrays are staged."""

    @pytest.mark.parametrize("chip", ["", "a3"])
    def test(chip):
        if chip:
            fresh(run_named, function.__name__, HCCL4PY_CHIP=chip)
        else:
            function()

    test.body = function
    return test


def run_named(name):
    globals()[name].body()


@contextlib.contextmanager
def two_ranks(**options):
    """Both in this thread."""
    acl.set_device(0)
    root_info = hccl4py.get_root_info()
    comms = in_threads(2, lambda rank: hccl4py.Communicator(2, root_info, rank, **options))
    try:
        yield comms
    finally:
        for comm in comms:
            comm.abort()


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


class OnlyDlpack:
    def __init__(self, wrapped):
        self.wrapped = wrapped

    def __dlpack__(self, **options):
        return self.wrapped.__dlpack__(**options)


class OldDlpack(OnlyDlpack):
    def __dlpack__(self, stream=None):
        return self.wrapped.__dlpack__(stream=stream)


@on_both_engines
def test_arrays_of_every_kind_are_written_where_they_are():
    def body(comm):
        value = comm.rank + 1
        plain, typed = np.full((3, 2), value, np.int32), array.array("f", [value] * 2)
        raw = (ctypes.c_int16 * 2)(value, value)
        for x in (OnlyDlpack(plain[0]), OldDlpack(plain[1]), memoryview(plain[2]), typed, raw):
            assert comm.all_reduce(x) is x
        gathered = [
            comm.all_gather(x)
            for x in (
                bytes([value]),
                array.array("h", [value]),
                memoryview(bytes([value, 0])).cast("h"),
            )
        ]
        with pytest.raises(TypeError, match="out is needed"):
            comm.all_gather(raw)
        return {*plain.ravel(), *typed, *raw}, [(type(each), list(each)) for each in gathered]

    assert (
        comm_threads(2, body)
        == [({3}, [(kind, [1, 2]) for kind in (bytearray, array.array, memoryview)])] * 2
    )


def test_the_shapes_of_new_outputs():
    def body(comm):
        calls = [
            (comm.all_gather, (2, 3)),
            (comm.all_gather, ()),
            (comm.reduce_scatter, (4, 3)),
            (comm.reduce_scatter, (3, 2)),
            (comm.all_to_all, (3, 2)),
        ]
        return [method(np.zeros(shape)).shape for method, shape in calls]

    assert comm_threads(2, body)[0] == [(4, 3), (2,), (2, 3), (3,), (3, 2)]


@pytest.mark.parametrize(
    "dtype",
    [bool, np.complex64, "S3", "U2", "M8[ns]", np.longdouble, [("a", "i1"), ("b", "f8")],
     ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e4m3fnuz],
    ids=str,
)  # fmt: skip
def test_other_types_move_as_they_are(dtype):
    dtype = np.dtype(dtype)
    inputs = [
        reference.data(np.uint8, (rank + 2) * dtype.itemsize, rank) % (2 if dtype == bool else 128)
        for rank in range(2)
    ]

    def body(comm):
        return comm.all_gather_v(
            inputs[comm.rank].view(dtype), np.empty(5, dtype), [2, 3]
        ).tobytes()

    assert comm_threads(2, body) == [np.concatenate(inputs).tobytes()] * 2


@on_both_engines
def test_bool_and_complex_reduce_where_the_result_is_right():
    def body(comm):
        flags = np.array([True, comm.rank == 0, False])
        z = np.array([1 + 2j, comm.rank * 1j], np.complex64)
        flags = [comm.all_reduce(flags.copy(), op=op).tolist() for op in ("max", "min", "prod")]
        return flags, comm.all_reduce(z.copy()).tolist(), comm.all_reduce(z, op="avg").tolist()

    expected = (
        [[True, True, False], [True, False, False], [True, False, False]],
        [2 + 4j, 1j],
        [1 + 2j, 0.5j],
    )
    assert comm_threads(2, body) == [expected] * 2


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


def read_only(x):
    x.flags.writeable = False
    return x


GRID, F4 = np.arange(12.0).reshape(3, 4), np.zeros(4)
REFUSALS = [
    (ValueError, "x is not C-contiguous", lambda c: c.all_reduce(GRID[:, 0])),
    (ValueError, "x is not C-contiguous", lambda c: c.all_gather(F4[::-1])),
    (ValueError, "x is not C-contiguous", lambda c: c.send(np.broadcast_to(F4[:1], (4,)), 1)),
    (ValueError, "x is not C-contiguous", lambda c: c.broadcast(GRID.T)),
    (ValueError, "x is not C-contiguous", lambda c: c.broadcast(memoryview(GRID.T))),
    (ValueError, "x is not C-contiguous", lambda c: c.broadcast(OnlyDlpack(GRID.T))),
    (ValueError, "out is not C-contiguous", lambda c: c.recv(GRID[:, ::2], 1)),
    (ValueError, "x has foreign byte order", lambda c: c.all_reduce(F4.astype(">f8"))),
    (ValueError, "x has foreign byte order", lambda c: c.all_reduce(memoryview(F4.astype(">f8")))),
    (ValueError, "x has foreign byte order", lambda c: c.broadcast(np.zeros(2, [("a", ">i4")]))),
    (TypeError, "x holds Python objects", lambda c: c.broadcast(np.array([None]))),
    (TypeError, "x holds Python objects", lambda c: c.broadcast(np.zeros(1, [("a", object)]))),
    (TypeError, "x holds Python objects", lambda c: c.broadcast(memoryview(np.zeros(1, [("a", object)])))),
    (TypeError, "x is a masked array", lambda c: c.all_reduce(np.ma.array([1.0], mask=[True]))),
    (TypeError, "cannot reduce", lambda c: c.all_reduce(np.zeros(2, [("a", "f4")]))),
    (TypeError, "cannot reduce", lambda c: c.all_reduce(np.zeros(2, ml_dtypes.float8_e5m2))),
    (TypeError, "x is bool", lambda c: c.all_reduce(np.zeros(2, bool))),
    (TypeError, "x is complex128", lambda c: c.all_reduce(np.zeros(2, complex), op="prod")),
    (TypeError, "x is int64", lambda c: c.all_reduce(np.zeros(2, int), op="avg")),
    (ValueError, "op is 'mean'", lambda c: c.all_reduce(F4, op="mean")),
    (TypeError, "x must be an array", lambda c: c.all_reduce([1.0])),
    (TypeError, "x is a number", lambda c: c.all_reduce(1.0, async_op=True)),
    (ValueError, "x is read-only", lambda c: c.all_reduce(read_only(np.zeros(2)))),
    (ValueError, "x is read-only", lambda c: c.broadcast(b"ab", root=1)),
    (ValueError, "out is read-only", lambda c: c.all_reduce(F4, read_only(np.zeros(4)))),
    (ValueError, "out is read-only", lambda c: c.recv(OnlyDlpack(read_only(np.zeros(4))), 1)),
    (ValueError, "out has 3 elements, but must have 4", lambda c: c.all_reduce(F4, np.zeros(3))),
    (ValueError, "out has 4 elements, but must have 8", lambda c: c.all_gather(F4, np.zeros(4))),
    (ValueError, "out has 4 elements, but must have 2", lambda c: c.scatter(F4, np.zeros(4))),
    (TypeError, "x is float64 but out is int64", lambda c: c.all_reduce(F4, np.zeros(4, int))),
    (ValueError, "do not divide among 2 ranks", lambda c: c.reduce_scatter(np.zeros(3))),
    (ValueError, "do not divide among 2 ranks", lambda c: c.all_to_all(np.zeros(3))),
    (ValueError, "overlap", lambda c: c.all_reduce(F4[:3], F4[1:])),
    (ValueError, "overlap", lambda c: c.all_gather(F4[2:], F4)),
    (ValueError, "overlap", lambda c: c.reduce_scatter(F4, F4[2:])),
    (ValueError, "overlap", lambda c: c.all_to_all(F4, F4)),
    (ValueError, "overlap", lambda c: c.all_gather_v(F4[:2], F4, [2, 2])),
    (ValueError, "overlap", lambda c: c.batch_send_recv([(F4, 1)], [(F4[3:], 1)])),
    (ValueError, "two blocks of out overlap", lambda c: c.all_gather_v(np.zeros(2), F4, [2, 2], displs=[0, 1])),
    (ValueError, "runs past its end", lambda c: c.all_gather_v(np.zeros(2), F4, [2, 2], displs=[0, 3])),
    (ValueError, "the sum of counts is 5", lambda c: c.all_gather_v(np.zeros(2), F4, [2, 3])),
    (ValueError, r"counts\[0\], this rank's entry, is 1", lambda c: c.reduce_scatter_v(F4, np.zeros(2), [1, 3])),
    (ValueError, "counts has 1 entries", lambda c: c.all_gather_v(np.zeros(4), F4, [4])),
    (OverflowError, "too large", lambda c: c.all_gather_v(np.zeros(5), F4, [5, 2**64 - 1])),
    (ValueError, "sends itself", lambda c: c.all_to_all_v(np.zeros(4), F4, [1, 3], [2, 2])),
    (ValueError, "column of matrix", lambda c: c.all_to_all_vc(np.zeros(4), F4, [[2, 2], [1, 1]])),
    (ValueError, "root is 2", lambda c: c.broadcast(F4, root=2)),
    (ValueError, "this rank itself", lambda c: c.send(F4, 0)),
    (TypeError, "must be a pair", lambda c: c.batch_send_recv([F4])),
    (ValueError, "op='avg' cannot be used with stream=", lambda c: c.all_reduce(c.empty(1, "float32"), op="avg", stream=1)),
    (hccl4py.HcclError, "stream is null", lambda c: c.barrier(stream=0)),
    (TypeError, "dtype is", lambda c: c.empty(1, object)),
    (ValueError, "negative", lambda c: c.empty((2, -1), "int8")),
]  # fmt: skip


@on_both_engines
def test_refusals_name_the_argument_and_leave_it_usable():
    with two_ranks() as (first, second):
        for kind, phrase, call in REFUSALS:
            with pytest.raises(kind, match=phrase):
                call(first)
        with pytest.raises(ValueError, match="x is on device 1"):
            first.all_reduce(second.empty(1, "float32"))
        works = [comm.all_reduce(np.ones(2, np.float32), async_op=True) for comm in (first, second)]
        assert [work.wait().tolist() for work in works] == [[2, 2]] * 2


@on_both_engines
def test_queued_arrays_stay_alive_and_unresized_and_are_then_released():
    with two_ranks() as (first, second):
        x, buffer = np.arange(100_000, dtype=np.float32), bytearray(b"abc")
        watched = weakref.ref(x)
        first.send(x, 1, async_op=True)
        first.recv(buffer, 1, async_op=True)
        del x
        gc.collect()
        assert watched() is not None
        with pytest.raises(BufferError):
            buffer.extend(b"more")
        assert second.recv(np.zeros(100_000, np.float32), 0)[-1] == 99_999
        second.send(b"xyz", 0)
        eventually(lambda: watched() is None and buffer == b"xyz")
        eventually(lambda: sys.getrefcount(buffer) == 2)
        buffer.extend(b"more")


@on_both_engines
def test_dependent_calls_return_at_once_and_run_in_order():
    with two_ranks() as comms:
        arrays = [np.arange(6, dtype=np.float32) for _ in comms]
        for comm, x in zip(comms, arrays, strict=True):
            works = [comm.all_reduce(part, async_op=True) for part in (x, x[2:], x[:4], x)]
            assert comm is comms[1] or not works[0].is_completed()
        for comm in comms:
            comm.close()
        assert [x.tolist() for x in arrays] == [[0, 8, 32, 48, 32, 40]] * 2

    def averages(comm):
        x = np.full(3, 4.0 * comm.rank, np.float32)
        comm.all_reduce(x, op="avg", async_op=True)
        return comm.all_gather(x).tolist()

    assert comm_threads(2, averages) == [[2] * 6] * 2


@on_both_engines
def test_calls_on_different_streams_stay_in_order():
    def body(comm):
        streams = [acl.create_stream() for _ in range(2)]
        x, out = comm.empty(300_000, "float32"), comm.empty(300_000, "float32")
        x.copy_from(np.full(300_000, comm.rank + 1, np.float32))
        comm.all_reduce(x, stream=streams[0])
        comm.batch_send_recv(
            [(x, comm.rank)], [(out, comm.rank)], stream=ctypes.c_void_p(streams[1])
        )
        comm.all_reduce(out)
        for stream in streams:
            acl.destroy_stream(stream)
        return set(comm.all_reduce(out).to_numpy())

    assert comm_threads(2, body) == [{12}] * 2


@on_both_engines
def test_await_leaves_the_event_loop_running():
    async def main(first, second):
        waiting = asyncio.ensure_future(first.all_reduce(np.ones(2, np.float32), async_op=True))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(first.barrier(async_op=True), 0.1)
        assert not waiting.done()
        answers = await asyncio.gather(
            waiting,
            second.all_reduce(np.ones(2, np.float32), async_op=True),
            second.barrier(async_op=True),
        )
        assert [answers[0].tolist(), answers[2]] == [[2, 2], None]
        works = [
            comm.all_reduce(np.ones(comm.rank + 1, np.float32), async_op=True)
            for comm in (first, second)
        ]
        return [error.result for error in await asyncio.gather(*works, return_exceptions=True)]

    with two_ranks() as comms:
        assert asyncio.run(main(*comms)) == [1, 1]


@on_both_engines
def test_any_thread_may_call():
    def body(comm):
        def calls(index):
            for _ in range(100):
                x = np.ones(3, np.float32)
                result = comm.all_reduce(x, async_op=index == 0)
                assert (result.wait() if index == 0 else x).tolist() == [2, 2, 2]

        return in_threads(3, calls)

    assert comm_threads(2, body) == [[None] * 3] * 2


@on_both_engines
def test_close_waits_and_abort_does_not():
    with two_ranks() as (first, second):
        x = np.ones(2, np.float32)
        first.all_reduce(x, async_op=True)
        late = threading.Timer(0.2, second.all_reduce, (np.ones(2, np.float32),))
        late.start()
        first.close()
        first.close()
        late.join()
        assert x.tolist() == [2, 2]
        assert not first.handle
        assert_error(failure_of(first.barrier), 2, "closed")
    with two_ranks() as (first, second):
        work = first.barrier(async_op=True)
        with pytest.raises(KeyError), first:
            raise KeyError
        assert_error(failure_of(work.wait), 7, "aborted")
        assert_error(failure_of(second.recv, bytearray(1), 0), 21, "rank 0")
    with two_ranks() as (first, second):
        aborter = threading.Timer(0.2, first.abort)
        aborter.start()
        assert_error(failure_of(first.recv, bytearray(1), 1), 7, "aborted")
        aborter.join()
        assert not first.handle


def test_close_reports_a_failure_that_nobody_saw():
    with two_ranks() as comms:
        for comm in comms:
            comm.all_reduce(np.ones(comm.rank + 1), async_op=True)
        for comm in comms:
            assert_error(failure_of(comm.close), 1, "disagree")
            comm.close()


FORGETFUL = """
import threading, numpy, hccl4py
root = hccl4py.get_root_info()
comms = []
threads = [threading.Thread(target=lambda r=r: comms.append(hccl4py.Communicator(2, root, r))) for r in range(2)]
[t.start() for t in threads], [t.join() for t in threads]
kept = comms[0].empty(4, "float32"), comms[0].all_reduce(numpy.ones(9), async_op=True)
def blocked():
    try:
        comms[1].recv(bytearray(1), comms[0].rank)
    except hccl4py.HcclError:
        pass
threading.Thread(target=blocked, daemon=True).start()
print("end")
"""


def test_forgetting_close_neither_hangs_nor_crashes():
    assert output_of(sys.executable, "-c", FORGETFUL, timeout=30) == "end\n"


def test_empty_can_be_viewed_and_outlives_its_communicator():
    with hccl4py.init() as comm:
        assert (comm.rank, comm.size, hccl4py.get_rank_size(comm.handle)) == (0, 1, 1)
        owned = comm.empty((2, 3), ml_dtypes.bfloat16)
        assert [comm.empty((), kind).dtype for kind in (float, "f4", np.int8)] == [
            "float64",
            "float32",
            "int8",
        ]
        assert np.asarray(comm.empty(0, int)).shape == (0,)
    view = np.asarray(owned)
    assert (view.ctypes.data, view.shape, view.dtype, owned.nbytes, len(owned)) == (
        owned.address,
        (2, 3),
        ml_dtypes.bfloat16,
        12,
        2,
    )
    view[:] = 5
    assert np.array(owned).ctypes.data != owned.address
    with pytest.raises(TypeError, match="float64"):
        owned.copy_from(np.zeros(6))
    with pytest.raises(ValueError, match="5 elements"):
        owned.copy_from(view.ravel()[:5])
    del owned
    gc.collect()
    assert view.tolist() == [[5] * 3] * 2


@pytest.mark.parametrize(
    ("timeout", "kind"),
    [(0, ValueError), (-1, ValueError), (math.nan, ValueError), ("1", TypeError)],
)
def test_bad_timeouts(timeout, kind):
    with pytest.raises(kind, match="timeout"):
        hccl4py.init(timeout=timeout)


def test_the_timeout_bounds_each_wait_and_not_their_sum():
    def body(comm):
        if comm.rank == 1:
            return [(time.sleep(0.4), comm.barrier()) for _ in range(4)][-1][1]
        return [comm.barrier(async_op=True) for _ in range(4)][-1].wait()

    assert comm_threads(2, body, timeout=1.5) == [None, None]
