"""Streams and sub-communicators, through the flat API."""

import threading
import time

import numpy as np
import pytest

import hccl4py
import operator_suite as suite
from codes import PARA, REMOTE, RUNTIME, TIMEOUT
from harness import assert_error, eventually, failure_of, flat_threads, floats, in_threads
from hccl4py import AclError, acl, types

FP32, SUM = types.HCCL_DATA_TYPE_FP32, types.HCCL_REDUCE_SUM
X, OUT = floats(8), floats(8)
A, B = X.ctypes.data, OUT.ctypes.data


@pytest.mark.parametrize("count", [4, 3_000_000])
def test_one_thread_drives_two_ranks(pair, count):
    arrays = [np.arange(count, dtype=np.float32) * (rank + 1) for rank in range(2)]
    for comm, stream, x in zip(*pair, arrays, strict=True):
        hccl4py.all_reduce(comm, x.ctypes.data, x.ctypes.data, count, FP32, SUM, stream)
    for comm, stream in zip(*pair, strict=True):
        acl.synchronize_stream(stream, comm)
    assert all(np.array_equal(x, np.arange(count) * 3) for x in arrays)


def test_queued_work_finishes_though_nobody_synchronises(pair):
    time.sleep(0.2)  # The background thread parks.
    arrays = [np.ones(2_000_000, np.float32) for _ in range(2)]
    for comm, stream, x in zip(*pair, arrays, strict=True):
        hccl4py.all_reduce(comm, x.ctypes.data, x.ctypes.data, x.size, FP32, SUM, stream)
    eventually(lambda: all((x == 2).all() for x in arrays))


@pytest.mark.parametrize("count", [0, 1, 100_000])
def test_a_send_completes_only_once_matched(pair, count):
    (sender, receiver), streams = pair
    x, out = np.ones(count + 1, np.float32), np.zeros(count + 1, np.float32)
    hccl4py.send(sender, x.ctypes.data, count, FP32, 1, streams[0])
    waiter = threading.Thread(target=acl.synchronize_stream, args=(streams[0], sender))
    waiter.start()
    waiter.join(0.1)
    assert waiter.is_alive()
    hccl4py.recv(receiver, out.ctypes.data, count, FP32, 0, streams[1])
    waiter.join()
    acl.synchronize_stream(streams[1], receiver)
    assert out.sum() == count


def test_two_streams_of_one_communicator_send_and_receive_at_once():
    def body(comm, stream, rank):
        other = acl.create_stream()
        x, out = np.full(1 << 20, rank, np.float32), np.empty(1 << 20, np.float32)
        hccl4py.send(comm, x.ctypes.data, x.size, FP32, 1 - rank, stream)
        hccl4py.recv(comm, out.ctypes.data, x.size, FP32, 1 - rank, other)
        acl.synchronize_stream(stream, comm)
        acl.destroy_stream(other)
        return set(out.tolist())

    assert flat_threads(2, body) == [{1}, {0}]


def test_a_failure_surfaces_at_the_synchronise_and_then_sticks(pair):
    comms, streams = pair
    for count, comm, stream in zip((1, 2), comms, streams, strict=True):
        assert hccl4py.all_reduce(comm, A, B, count, FP32, SUM, stream) == 0
        assert hccl4py.barrier(comm, stream) == 0
    assert_error(
        failure_of(acl.synchronize_stream, streams[0], comms[0]), PARA, "count=1", "count=2"
    )
    without_comm = failure_of(acl.synchronize_stream, streams[1])
    assert isinstance(without_comm, AclError)
    assert_error(without_comm, RUNTIME, "count=1", "count=2")
    for comm, stream in zip(comms, streams, strict=True):
        assert hccl4py.get_comm_async_error(comm) is types.HCCL_E_PARA
        assert_error(failure_of(hccl4py.barrier, comm, stream), PARA, "count=1")
        acl.synchronize_stream(stream)


def test_one_threads_synchronise_does_not_hide_a_failure_from_another(pair):
    comms, streams = pair
    for count, comm, stream in zip((1, 2), comms, streams, strict=True):
        hccl4py.all_reduce(comm, A, B, count, FP32, SUM, stream)
    assert in_threads(
        1, lambda _: failure_of(acl.synchronize_stream, streams[0], comms[0]).result
    ) == [PARA]
    assert [
        failure_of(acl.synchronize_stream, stream, comm).result
        for comm, stream in zip(*pair, strict=True)
    ] == [PARA] * 2


def test_a_thread_that_only_synchronises_hears_of_every_failure(pair):
    streams = pair[1]
    for _ in range(2):
        comms = hccl4py.init_all([0, 1])
        for count, comm, stream in zip((1, 2), comms, streams, strict=True):
            hccl4py.all_reduce(comm, A, B, count, FP32, SUM, stream)
        eventually(lambda comms=comms: all(map(hccl4py.get_comm_async_error, comms)))
        for error in in_threads(2, lambda rank: failure_of(acl.synchronize_stream, streams[rank])):
            assert "disagree" in error.explanation
        for comm in comms:
            hccl4py.destroy_comm(comm)
    for stream in streams:
        assert "disagree" in failure_of(acl.synchronize_stream, stream).explanation


def make_part(comm, size, config=None):
    return hccl4py.create_sub_comm_config(comm, range(size), 1, hccl4py.get_rank_id(comm), config)


def test_two_members_can_talk_though_the_third_never_uses_the_sub_communicator():
    def body(comm, stream, rank):
        part, x = make_part(comm, 3), np.full(1, rank + 5, np.float32)
        if rank < 2:
            time.sleep(0.2)
            (hccl4py.recv if rank else hccl4py.send)(part, x.ctypes.data, 1, FP32, 1 - rank, stream)
            acl.synchronize_stream(stream, part)
        hccl4py.destroy_comm(part)
        suite.run(comm, stream, [suite.Case("all_reduce", 1)])
        return x[0]

    assert flat_threads(3, body) == [5, 5, 7]


@pytest.mark.parametrize("is_made", [True, False])
def test_a_member_that_destroys_its_part_early_or_never_makes_it_is_named(pair, is_made):
    comms, streams = pair
    if is_made:
        hccl4py.destroy_comm(make_part(comms[1], 2))
        time.sleep(0.2)
    part = make_part(comms[0], 2, hccl4py.config_init(hcclExecTimeOut=0 if is_made else 1))
    hccl4py.barrier(part, streams[0])
    error = failure_of(acl.synchronize_stream, streams[0], part)
    hccl4py.destroy_comm(part)
    if is_made:
        assert_error(error, REMOTE, "rank 1 destroyed")
    else:
        assert_error(error, TIMEOUT, "hcclExecTimeOut=1", "missing: rank 1")


def test_sub_communicators():
    def body(comm, stream, rank):
        members = [4, 2, 0] if rank % 2 == 0 else [1, 3]
        for _ in range(2):
            part = hccl4py.create_sub_comm_config(comm, members, 7, members.index(rank))
            assert hccl4py.get_comm_name(part) == f"{hccl4py.get_comm_name(comm)}_sub_7"
            assert (hccl4py.get_rank_id(part), hccl4py.get_rank_size(part)) == (
                members.index(rank),
                len(members),
            )
            suite.run(part, stream, [suite.Case(operator, 9000) for operator in suite.OPERATORS])
            hccl4py.destroy_comm(part)
        suite.run(comm, stream, [suite.Case("all_reduce", 10)])

    flat_threads(5, body)


def test_a_sub_communicator_waits_for_nobody_until_it_is_synchronised(pair):
    comms, streams = pair
    parts = [
        hccl4py.create_sub_comm_config(comm, [1, 0], 1, 1 - rank) for rank, comm in enumerate(comms)
    ]
    for comm in comms:
        hccl4py.destroy_comm(comm)
    arrays = [np.full(2, rank, np.float32) for rank in range(2)]
    for part, stream, x in zip(parts, streams, arrays, strict=True):
        hccl4py.broadcast(part, x.ctypes.data, 2, FP32, 0, stream)
    for part, stream in zip(parts, streams, strict=True):
        acl.synchronize_stream(stream, part)
    assert [hccl4py.destroy_comm(part) for part in parts] == [0, 0]
    assert [x.tolist() for x in arrays] == [[1, 1]] * 2


def test_bad_sub_communicators_and_device_lists(pair):
    comm = pair[0][0]
    assert hccl4py.create_sub_comm_config(comm, None, 0xFFFFFFFF, 0) is None
    for ranks, identity, position in (
        (None, 1, 0),
        ([0], 0xFFFFFFFF, 0),
        ([], 1, 0),
        ([0], 1, 1),
        ([0, 0], 1, 0),
        ([0, 2], 1, 0),
        ([1, 0], 1, 0),
    ):
        assert_error(
            failure_of(hccl4py.create_sub_comm_config, comm, ranks, identity, position),
            PARA,
            "rank_ids",
        )
    for devices in ([], [1, 1], [0, 8]):
        assert_error(failure_of(hccl4py.init_all, devices), PARA, "devices")
