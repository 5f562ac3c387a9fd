"""The arrays that Communicator takes, makes and refuses."""

import array
import ctypes
import gc

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import hccl4py
import reference
from harness import comm_threads, fresh, on_both_engines, two_ranks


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
            (comm.all_to_all, (4, 3)),
        ]
        return [method(np.zeros(shape)).shape for method, shape in calls]

    assert comm_threads(2, body)[0] == [(4, 3), (2,), (2, 3), (3,), (6,), (4, 3)]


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
    (
        ValueError,
        "x has elements that overlap",
        lambda c: c.all_reduce(as_strided(F4, (3, 2), (8, 8))),
    ),
    (ValueError, "out has elements that overlap", lambda c: c.recv(as_strided(F4, (4,), (0,)), 1)),
    (ValueError, "overlap", lambda c: c.batch_send_recv([(GRID[0], 1)], [(GRID[:, 0], 1)])),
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
    (ValueError, "op is True", lambda c: c.all_reduce(F4, op=True)),
    (ValueError, "op is None", lambda c: c.all_reduce(1, op=None)),
    (ValueError, "op is 4", lambda c: c.all_reduce([F4], op=4)),
    (ValueError, "op is .*ud800", lambda c: c.all_reduce(F4, op="\ud800")),
    (ValueError, "op is .sum.x00", lambda c: c.reduce_scatter(F4, op="sum\0")),
    (TypeError, "an array in x must be an array", lambda c: c.all_reduce([1.0])),
    (TypeError, "x must be an array", lambda c: c.all_gather([F4])),
    (TypeError, "x is a list", lambda c: c.all_reduce([F4], [F4])),
    (ValueError, "two arrays in x overlap", lambda c: c.all_reduce([F4, F4[1:]])),
    (TypeError, "no Python number holds", lambda c: c.all_reduce(np.longdouble(1) / 3)),
    (TypeError, "no Python number holds", lambda c: c.broadcast(np.timedelta64(1, "ns"))),
    (OverflowError, "128 bits", lambda c: c.all_gather(2**127)),
    (TypeError, "without counts", lambda c: c.all_gather_v(F4, async_op=True)),
    (ValueError, "this rank's entry, is 3", lambda c: c.gather_v(F4, None, [3, 1], root=1)),
    (ValueError, "sum of counts is 5", lambda c: c.scatter_v(F4, np.zeros(2), [2, 3])),
    (OverflowError, "tag", lambda c: c.send(F4, 1, tag=2**32)),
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
    (ValueError, "overlap", lambda c: c.all_gather_v(F4[1:3], F4, [2, 2])),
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
    (ValueError, "stream= does not allow staging", lambda c: c.all_reduce(F4[::2], stream=1)),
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
def test_staging_of_many_sizes():
    def body(comm):
        arrays = [np.full(2 * 3**power, comm.rank + 1, np.float16) for power in (*range(6, 14), 6)]
        return {value for x in arrays for value in np.unique(comm.all_reduce(x[::2]))}

    assert comm_threads(2, body) == [{3}] * 2


@on_both_engines
def test_an_average_is_rounded_once():
    def body(comm):
        for dtype in (np.float16, ml_dtypes.bfloat16):
            limits = ml_dtypes.finfo(dtype)
            values = np.array([40000, 3 * limits.smallest_subnormal, -60000, 1 + limits.eps], dtype)
            for count in (4, 400_000):
                x = np.resize(values, count)
                assert (comm.all_reduce(x.copy(), op="avg") == x).all()

    comm_threads(3, body)


def test_an_average_does_not_wait_for_the_peer():
    with two_ranks() as comms:
        works = [
            comm.all_reduce(np.array([comm.rank / 3]), op="avg", async_op=True) for comm in comms
        ]
        assert [work.wait()[0] for work in works] == [1 / 6] * 2


@on_both_engines
def test_truth_values_reduce_by_truth_whatever_their_bytes():
    rows = np.array([[2, 0, 128, 0, 255, 1], [1, 0, 2, 4, 0, 16], [4, 0, 1, 0, 0, 16]], np.uint8)

    def body(comm):
        for repeats in (1, 100_000):
            for op, expected in (("max", rows.any(0)), ("min", rows.all(0)), ("prod", rows.all(0))):
                flags = np.tile(rows[comm.rank], repeats).view(bool)
                assert comm.all_reduce(flags, op=op).tobytes() == expected.tobytes() * repeats
        on_device = comm.empty(6, bool)
        comm.broadcast(rows[0].view(bool) if comm.rank == 0 else on_device)
        own = on_device if comm.rank else np.zeros(6, bool)
        assert comm.all_reduce(own, np.empty(6, bool), op="max").tolist() == list(rows[0] != 0)

    comm_threads(3, body)


def with_jax_arrays():
    import jax.numpy as jnp

    def body(comm):
        for dtype in (jnp.float32, jnp.bfloat16, jnp.int8):
            x = jnp.arange(6, dtype=dtype).reshape(2, 3) + comm.rank
            gathered = comm.all_gather(x)
            assert (type(gathered), gathered.dtype) == (np.ndarray, dtype)
            assert gathered.tolist() == [[0, 1, 2], [3, 4, 5], [1, 2, 3], [4, 5, 6]]
            total = comm.all_reduce(x.T, np.empty(6, dtype), async_op=True).wait()
            assert total.tolist() == [1, 7, 3, 9, 5, 11]
            with pytest.raises(ValueError, match="x is read-only"):
                comm.all_reduce(x)
        return x[0, 0].item()

    return comm_threads(2, body)


@pytest.mark.parametrize("chip", ["", "a3"])
def test_jax_arrays_are_inputs(chip):
    assert fresh(with_jax_arrays, HCCL4PY_CHIP=chip, JAX_PLATFORMS="cpu") == [0, 1]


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
