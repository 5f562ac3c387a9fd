"""The arrays that Communicator takes, makes and refuses."""

import array
import ctypes
import gc

import ml_dtypes
import numpy as np
import pytest

import hccl4py
import reference
from harness import comm_threads, on_both_engines, two_ranks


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
    [
        bool,
        np.complex64,
        "S3",
        "U2",
        "M8[ns]",
        np.longdouble,
        [("a", "i1"), ("b", "f8")],
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e5m2,
        ml_dtypes.float8_e8m0fnu,
        ml_dtypes.float8_e4m3fnuz,
    ],
    ids=str,
)
def test_other_types_move_as_they_are(dtype):
    dtype = np.dtype(dtype)
    inputs = [
        reference.data(np.uint8, (rank + 2) * dtype.itemsize, rank)
        % (2 if dtype.kind == "b" else 128)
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
    (
        TypeError,
        "x holds Python objects",
        lambda c: c.broadcast(memoryview(np.zeros(1, [("a", object)]))),
    ),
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
    (
        ValueError,
        "two blocks of out overlap",
        lambda c: c.all_gather_v(np.zeros(2), F4, [2, 2], displs=[0, 1]),
    ),
    (
        ValueError,
        "runs past its end",
        lambda c: c.all_gather_v(np.zeros(2), F4, [2, 2], displs=[0, 3]),
    ),
    (ValueError, "the sum of counts is 5", lambda c: c.all_gather_v(np.zeros(2), F4, [2, 3])),
    (
        ValueError,
        r"counts\[0\], this rank's entry, is 1",
        lambda c: c.reduce_scatter_v(F4, np.zeros(2), [1, 3]),
    ),
    (ValueError, "counts has 1 entries", lambda c: c.all_gather_v(np.zeros(4), F4, [4])),
    (OverflowError, "too large", lambda c: c.all_gather_v(np.zeros(5), F4, [5, 2**64 - 1])),
    (ValueError, "sends itself", lambda c: c.all_to_all_v(np.zeros(4), F4, [1, 3], [2, 2])),
    (ValueError, "column of matrix", lambda c: c.all_to_all_vc(np.zeros(4), F4, [[2, 2], [1, 1]])),
    (ValueError, "root is 2", lambda c: c.broadcast(F4, root=2)),
    (ValueError, "this rank itself", lambda c: c.send(F4, 0)),
    (TypeError, "must be a pair", lambda c: c.batch_send_recv([F4])),
    (
        ValueError,
        "op='avg' cannot be used with stream=",
        lambda c: c.all_reduce(c.empty(1, "float32"), op="avg", stream=1),
    ),
    (hccl4py.HcclError, "stream is null", lambda c: c.barrier(stream=0)),
    (TypeError, "dtype is", lambda c: c.empty(1, object)),
    (ValueError, "negative", lambda c: c.empty((2, -1), "int8")),
]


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
        shared = comm.empty(3, "int32")
        assert np.from_dlpack(shared).ctypes.data == shared.address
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


@on_both_engines
def test_averages_in_half_and_staging_of_many_sizes():
    def body(comm):
        arrays = [np.full(3**power, 2 * comm.rank + 1, np.float16) for power in (*range(6, 14), 6)]
        return {value for x in arrays for value in np.unique(comm.all_reduce(x, op="avg"))}

    assert comm_threads(2, body) == [{2}] * 2


def test_averages_in_double():
    found = comm_threads(3, lambda comm: comm.all_reduce(np.array([comm.rank % 2.0]), op="avg")[0])
    assert found == [1 / 3] * 3


class OnDevice(OnlyDlpack):
    """Says that its memory is on a device of this DLPack type."""

    def __init__(self, device_type):
        super().__init__(np.ones(2, np.float32))
        self.device_type = device_type

    def __dlpack__(self, **_):
        capsule = self.wrapped.__dlpack__()
        kind = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = kind(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(tensor + 8).value = self.device_type
        return capsule


@pytest.mark.parametrize(("device_type", "phrase"), [(2, "another device"), (12, "on an NPU")])
def test_memory_that_the_engine_cannot_reach_is_refused(device_type, phrase):
    with hccl4py.init() as comm, pytest.raises(ValueError, match=f"x is .*{phrase}"):
        comm.all_reduce(OnDevice(device_type))
