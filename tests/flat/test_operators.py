"""Every flat operator against the NumPy reference."""

import ctypes
import itertools
import platform
import resource

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hccl4py
import operator_suite as suite
import reference
from harness import SMALL_CACHES, Child, flat_rank, flat_threads, fresh, in_threads, results
from hccl4py import acl, types
from operator_suite import Case

FP32, SUM = types.HCCL_DATA_TYPE_FP32, types.HCCL_REDUCE_SUM
SIZES = [1, 2, 3, 5, pytest.param(8, marks=pytest.mark.slow)]


def in_processes(make_cases, *args):
    with hccl4py.init() as comm:
        suite.run(comm.handle, acl.create_stream(), make_cases(comm.size, *args))


def check_in_threads(size, cases, **options):
    cases = list(cases)
    flat_threads(size, lambda comm, stream, _: suite.run(comm, stream, cases), **options)


@pytest.mark.parametrize("operator", suite.OPERATORS)
def test_the_suite_notices_a_call_that_does_nothing(monkeypatch, operator):
    for name in ("send", "recv") if operator == "send_recv" else (operator,):
        monkeypatch.setattr(hccl4py, name, lambda *_: 0)
    with pytest.raises(AssertionError):
        check_in_threads(2, [Case(operator, 50)])


@pytest.mark.parametrize("size", SIZES)
def test_every_type_and_operation(size):
    results(size, in_processes, suite.every_type)


@pytest.mark.parametrize("size", SIZES)
def test_both_sides_of_every_threshold(size):
    powers = range(5, 21 if size < 5 else 20)
    results(size, in_processes, suite.around_thresholds, powers, **SMALL_CACHES)


def large_cases(size):
    for operator, device in itertools.product(suite.OPERATORS, (False, True)):
        yield Case(
            operator, (9 << 20) // 4 // (1 if operator == "all_reduce" else size) + 5, device=device
        )


@pytest.mark.parametrize("size", [2, 3])
def test_large_messages_with_this_machines_thresholds(size):
    results(size, in_processes, large_cases)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_in_place(size):
    product = itertools.product(suite.IN_PLACE, (1, size + 1, 5000, 150_001), (False, True))
    check_in_threads(
        size,
        (
            Case(operator, count, in_place=True, device=device)
            for operator, count, device in product
        ),
    )


def test_every_type_through_the_sliced_path():
    product = itertools.product(reference.NUMBERS, range(4))
    check_in_threads(3, (Case("all_reduce", 70_001, kind, op) for kind, op in product))


def test_the_smallest_buffer_size():
    check_in_threads(
        5,
        (Case(operator, 200_003) for operator in suite.OPERATORS),
        config=hccl4py.config_init(hcclBufferSize=1),
    )


def sixty_four_threads():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    cases = [Case(operator, 3, suite.INT32) for operator in suite.OPERATORS]
    cases.append(Case("all_reduce", 40_000, suite.INT32))
    flat_threads(64, lambda comm, stream, _: suite.run(comm, stream, cases))


def test_sixty_four_thread_ranks_fit_in_1024_descriptors():
    fresh(sixty_four_threads)


def mixed_ranks(root_info, ranks):
    def body(index):
        with flat_rank(4, root_info, ranks[index]) as (comm, stream):
            suite.run(
                comm, stream, (Case(operator, 30_000, device=True) for operator in suite.OPERATORS)
            )

    in_threads(len(ranks), body)


def test_processes_and_threads_mix_and_the_maker_of_the_root_info_need_not_be_a_rank():
    root_info = hccl4py.get_root_info()
    with (
        Child(mixed_ranks, root_info, [0, 3]) as first,
        Child(mixed_ranks, root_info, [2, 1]) as second,
    ):
        first.result()
        second.result()


@st.composite
def cases(draw):
    operator = draw(st.sampled_from(suite.OPERATORS))
    return Case(
        operator,
        count=draw(st.integers(0, 1 << draw(st.integers(0, 16)))),
        type=draw(
            st.sampled_from(
                list(reference.NUMBERS if operator in suite.REDUCTIONS else reference.DTYPES)
            )
        ),
        op=draw(st.integers(0, 3)),
        in_place=operator in suite.IN_PLACE and draw(st.booleans()),
        device=draw(st.booleans()),
        seed=draw(st.integers(0, 1000)),
    )


@settings(max_examples=60)
@given(st.integers(1, 6), st.lists(cases(), min_size=1, max_size=12))
def test_random_sequences_queued_without_waiting(size, sequence):
    flat_threads(size, lambda comm, stream, _: suite.run(comm, stream, sequence, together=True))


def all_reduce(comm, stream, x, kind, op=SUM):
    hccl4py.all_reduce(comm, x.ctypes.data, x.ctypes.data, x.size, kind, op, stream)
    acl.synchronize_stream(stream, comm)
    return x


@pytest.mark.parametrize("count", [1, 100_000])
def test_bfloat16_rounds_once(count):
    def body(comm, stream, rank):
        return all_reduce(
            comm,
            stream,
            np.full(count, 1 if rank else 256, ml_dtypes.bfloat16),
            types.HCCL_DATA_TYPE_BFP16,
        )

    assert all((x == 260).all() for x in flat_threads(5, body))


def test_a_long_run_of_small_calls_stays_in_step():
    def body(comm, stream, rank):
        return [
            int(all_reduce(comm, stream, np.array([call << rank]), types.HCCL_DATA_TYPE_INT64)[0])
            for call in range(3000)
        ]

    assert flat_threads(3, body) == [[7 * call for call in range(3000)]] * 3


def test_the_callers_rounding_mode_changes_nothing():
    libm = ctypes.CDLL("libm.so.6")
    upward = 0x800 if platform.machine() == "x86_64" else 0x400000

    def body(comm, stream, rank):
        x = np.full(100, 2.0**-30 if rank else 1, np.float32)
        assert libm.fesetround(upward) == 0
        all_reduce(comm, stream, x, FP32)
        mode = libm.fegetround()
        libm.fesetround(0)
        return x.tolist(), mode

    assert flat_threads(2, body) == [([1.0] * 100, upward)] * 2


@pytest.mark.parametrize("shift", [-1000, -1, 1, 1000])
def test_buffers_that_overlap_oddly_still_give_the_right_result(shift):
    def body(comm, stream, rank):
        memory = np.zeros(300_000, np.float32)
        x, out = memory[2000:202_000], memory[2000 + shift : 202_000 + shift]
        x[:] = np.arange(x.size) + rank
        hccl4py.all_reduce(comm, x.ctypes.data, out.ctypes.data, x.size, FP32, SUM, stream)
        acl.synchronize_stream(stream, comm)
        return np.array_equal(out, 3 * np.arange(x.size) + 3)

    assert all(flat_threads(3, body))


def test_all_to_all_v_counts_each_side_in_its_own_type():
    def body(comm, stream, rank):
        x, out = np.arange(4, dtype=np.int32) + 10 * rank, np.zeros(16, np.uint8)
        hccl4py.all_to_all_v(
            comm,
            x.ctypes.data,
            [2, 2],
            [0, 2],
            types.HCCL_DATA_TYPE_INT32,
            out.ctypes.data,
            [8, 8],
            [0, 8],
            types.HCCL_DATA_TYPE_UINT8,
            stream,
        )
        acl.synchronize_stream(stream, comm)
        return out.view(np.int32).tolist()

    assert flat_threads(2, body) == [[0, 1, 10, 11], [2, 3, 12, 13]]


def test_a_batch_keeps_the_order_of_many_items_for_one_peer():
    def body(comm, stream, rank):
        x, out = np.arange(500) + 1000 * rank, np.zeros(500, np.int64)
        items = [
            hccl4py.HcclSendRecvItem(
                direction, array[i:].ctypes.data, 1, types.HCCL_DATA_TYPE_INT64, 1 - rank
            )
            for direction, array in ((types.HCCL_SEND, x), (types.HCCL_RECV, out))
            for i in range(500)
        ]
        hccl4py.batch_send_recv(comm, items, stream)
        acl.synchronize_stream(stream, comm)
        return out.tolist()

    assert flat_threads(2, body) == [list(range(1000, 1500)), list(range(500))]


def huge_all_reduce():
    count = (1 << 32) + 12345
    with hccl4py.init() as comm:
        x = np.empty(count, np.uint8)
        pattern = reference.data(np.uint8, 4099, comm.rank)
        whole = count - count % pattern.size
        x[:whole].reshape(-1, pattern.size)[:] = pattern
        x[whole:] = pattern[: count - whole]
        comm.all_reduce(x)
        total = reference.data(np.uint8, 4099, 0) + reference.data(np.uint8, 4099, 1)
        rows = x[:whole].reshape(-1, pattern.size)
        is_summed = (
            (rows.min(0) == total).all()
            and (rows.max(0) == total).all()
            and (x[whole:] == total[: count - whole]).all()
        )
        x[-1] = 7 * comm.rank
        (comm.send if comm.rank else comm.recv)(x, 1 - comm.rank)
        return bool(is_summed), int(x[-1])


@pytest.mark.slow
def test_buffers_above_4_gib_and_counts_above_2_to_the_31():
    assert results(2, huge_all_reduce) == [(True, 7)] * 2
