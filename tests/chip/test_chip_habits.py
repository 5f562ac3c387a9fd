"""A chip's surprises: rehearsal has them too, and the binding copes with them."""

import ctypes
import gc
import os
import struct
import subprocess
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hccl4py
from codes import ACL_ERROR_RT_PARAM_INVALID, PARA, RUNTIME, TIMEOUT, UNAVAIL
from harness import (
    PATIENCE,
    Child,
    assert_error,
    comm_threads,
    eventually,
    failure_of,
    flat_threads,
    floats,
    fresh,
    in_threads,
    on,
    reset_devices,
    two_ranks,
)
from hccl4py import _backend, _core, acl, types

FP32, SUM = types.HCCL_DATA_TYPE_FP32, types.HCCL_REDUCE_SUM
Pointer = ctypes.c_void_p


def runtime():
    return ctypes.CDLL(_backend.ENGINE_PATH)


def on_device(comm, values):
    x = comm.empty(len(values), "float32")
    x.copy_from(np.array(values, np.float32))
    return x


@on("a3", "950")
def test_an_aborted_calls_memory_is_in_use_until_the_communicator_is_destroyed():
    comm, _ = hccl4py.init_all([0, 1])
    acl.set_device(0)
    stream, buffer = acl.create_stream(), acl.malloc(4)
    hccl4py.all_reduce(comm, buffer, buffer, 1, FP32, SUM, stream)
    assert runtime().aclrtStreamAbort(Pointer(stream)) == 0
    assert_error(failure_of(acl.free, buffer), RUNTIME, "A late peer can still complete")
    hccl4py.destroy_comm(comm)
    acl.free(buffer)

    with two_ranks(timeout=0.1) as (first, _):
        x = on_device(first, [1])
        alive, work = weakref.ref(x), first.all_reduce(x, floats(1), async_op=True)
        del x
        assert failure_of(work.wait).result == TIMEOUT
        gc.collect()
        assert alive() is not None
        first.close()
        assert alive() is None


def fail_a_pair(first, second):
    works = [
        comm.all_reduce(floats(count), async_op=True) for comm, count in ((first, 1), (second, 2))
    ]
    assert [failure_of(work.wait).result for work in works] == [PARA] * 2


@on("a2", "a3", "950")
def test_after_a_failed_task_the_device_runs_nothing_until_it_is_reset():
    with two_ranks() as doomed, two_ranks() as (other, _):
        stream = acl.create_stream()
        if os.environ["HCCL4PY_CHIP"] == "a2":  # The others need no asking.
            assert runtime().aclrtSetStreamFailureMode(Pointer(stream), ctypes.c_uint64(1)) == 0
        fail_a_pair(*doomed)
        runtime().aclrtStreamAbort(Pointer(stream))
        assert "device 0 has stopped" in str(failure_of(other.barrier))
        assert "the ranks disagree" in str(failure_of(acl.copy_to_device, acl.malloc(1), b"x"))
    reset_devices(2)
    assert comm_threads(2, lambda comm: comm.all_reduce(1)) == [2, 2]


@on("a2")
def test_atlas_a2_alone_goes_on_after_a_failure():
    with two_ranks() as doomed, two_ranks() as others:
        fail_a_pair(*doomed)
        assert in_threads(2, lambda rank: others[rank].all_reduce(1)) == [2, 2]


@on("a2")
def test_first_calls_in_opposite_orders_block_each_other():
    with two_ranks(timeout=0.3) as a, two_ranks(timeout=0.3) as b:
        works = [comm.barrier(async_op=True) for comm in (a[0], b[0], b[1], a[1])]
        assert_error(failure_of(works[1].wait), TIMEOUT, "the first call of another on its device")


@on("a2")
def test_inits_on_one_device_must_not_overlap():
    acl.set_device(0)
    slow, refused = hccl4py.get_root_info(), threading.Event()
    name = bytes(slow)[15:7:-1].hex()  # The start of its socket's.

    def join(rank):
        acl.set_device(rank)
        if rank == 1:
            refused.wait(PATIENCE)
        hccl4py.init_rank(2, slow, rank)

    with ThreadPoolExecutor() as pool:
        ranks = [pool.submit(join, rank) for rank in range(2)]
        # Rank 0 has begun once it is connected.
        eventually(lambda: Path("/proc/net/unix").read_text().count(name) > 1)
        error = failure_of(hccl4py.init_rank, 1, hccl4py.get_root_info(), 0)
        refused.set()
        [rank.result() for rank in ranks]
    assert_error(error, UNAVAIL, "one at a time")


def wait_for_a_late_peer(expires):
    def body(comm):
        time.sleep(0.3 * comm.rank)
        comm.all_reduce(floats(1))
        stream = acl.create_stream()
        time.sleep(0.3 * comm.rank)
        hccl4py.barrier(comm.handle, stream)
        if expires and comm.rank == 0:
            runtime().aclrtSynchronizeStreamWithTimeout(Pointer(stream), 1)
        acl.synchronize_stream(stream)

    comm_threads(2, body)


@pytest.mark.parametrize("expires", [False, True])
def test_waiting_lets_no_timed_synchronise_expire(expires):
    with Child(wait_for_a_late_peer, expires, stderr=subprocess.PIPE, HCCL4PY_CHIP="a2") as child:
        child.result()
        with child.process.stderr as errors:
            assert (b"has expired" in errors.read()) == expires


@on("a2")
def test_only_a_stream_synchronise_reports_a_failure_and_wait_makes_one():
    def body(comm, stream, rank):
        buffer, event = acl.malloc(8), Pointer()
        hccl4py.all_reduce(comm, buffer, buffer, rank + 1, FP32, SUM, stream)
        assert runtime().aclrtCreateEvent(ctypes.byref(event)) == 0
        assert runtime().aclrtRecordEvent(event, Pointer(stream)) == 0
        assert runtime().aclrtSynchronizeEvent(event) == hccl4py.get_comm_async_error(comm) == 0
        return failure_of(acl.synchronize_stream, stream).acl_code

    assert flat_threads(2, body) == [ACL_ERROR_RT_PARAM_INVALID] * 2
    for good in (0, 1, 40):
        with two_ranks() as (first, second):
            works = [first.all_reduce(floats(1), async_op=True) for _ in range(good + 3)]
            for _ in range(good):
                second.all_reduce(floats(1))
            assert failure_of(second.all_reduce, floats(2)).result == PARA
            assert failure_of(works[good].wait).result == PARA
            assert [work.wait().tolist() for work in works[:good]] == [[2]] * good


@on("a2", "a3", HCCL_EXEC_TIMEOUT="1")
def test_hccls_barrier_never_times_out_and_ours_does():
    flat, _ = hccl4py.init_all([2, 3])
    acl.set_device(2)
    stream, status = acl.create_stream(), ctypes.c_uint32()
    hccl4py.barrier(flat, stream)
    with two_ranks() as (first, _):
        time.sleep(0.5)
        assert_error(failure_of(first.barrier), TIMEOUT, "HCCL_EXEC_TIMEOUT=1", "barrier()")
    assert runtime().aclrtStreamQuery(Pointer(stream), ctypes.byref(status)) == 0
    assert status.value == 1


def queued_copies(*offsets):
    acl.set_device(0)
    stream, a, b = Pointer(acl.create_stream()), acl.malloc(256), acl.malloc(256)
    size = ctypes.c_size_t(8)
    return [
        runtime().aclrtMemcpyAsync(Pointer(a + to), size, Pointer(b + source), size, 3, stream)
        for to, source in offsets
    ]


def test_a_queued_copy_that_is_not_aligned_is_made_with_one_warning(capfd):
    for offsets, warnings in ([(64, 128)], 0), ([(8, 0), (8, 0)], 1), ([(0, 32)], 1):
        assert fresh(queued_copies, *offsets, HCCL4PY_CHIP="a2") == [0] * len(offsets)
        assert capfd.readouterr().err.count("64 bytes") == warnings


@on("a2")
def test_displacements_must_be_equal_and_one_rank_ignores_them():
    def unequal(comm):
        displs = [[0, 1], [1, 0]][comm.rank]
        return failure_of(comm.all_gather_v, floats(1), floats(2), [1, 1], displs=displs)

    for error in comm_threads(2, unequal):
        assert_error(error, PARA, "counts and displacements")
    with hccl4py.init() as comm:
        a, b, stream = acl.malloc(16), acl.malloc(16), acl.create_stream()
        error = failure_of(hccl4py.all_gather_v, comm.handle, a, 1, b, [1], [2], FP32, stream)
        assert_error(error, PARA, "ignores it when there is one rank")
        x = np.arange(4, dtype=np.float32)
        assert comm.all_gather_v(x[3:].copy(), x, [1], displs=[1]).tolist() == [0, 3, 2, 3]
        assert comm.reduce_scatter_v(x, floats(2), [2], displs=[2]).tolist() == [2, 3]


@on("a2")
def test_one_thread_drives_two_devices_though_hccl_caches_the_first():
    with two_ranks() as comms:
        works = [comm.all_reduce(floats(1), async_op=True) for comm in comms]
        assert [work.wait().tolist() for work in works] == [[2], [2]]
        # Through the C call alone, it is the program's to know.
        assert runtime().aclrtSetDevice(1) == 0
        stream = Pointer(acl.create_stream())
        assert runtime().HcclBarrier(comms[1].handle, stream) == PARA
        assert runtime().HcclCommDestroy(None) == 0
        assert runtime().HcclBarrier(comms[1].handle, stream) == 0


@on("950")
def test_a_batch_has_one_item_for_each_peer_and_direction():
    with two_ranks() as (first, _):
        error = failure_of(first.batch_send_recv, [(floats(1), 1), (floats(2), 1)])
        assert_error(error, PARA, "two sends for rank 1")


def batch_with_two_items_for_a_peer():
    received = [floats(2), floats(1)]
    with two_ranks() as (first, second):
        sends = [(np.full(n, n, np.float32), 1) for n in (2, 1)]
        sent = first.batch_send_recv(sends, async_op=True)
        second.batch_send_recv(recvs=[(array, 0) for array in received])
        sent.wait()
    return [array.tolist() for array in received]


@pytest.mark.parametrize("chip", ["a2", "a3"])
def test_older_chips_keep_the_order_of_two_items_for_a_peer_and_rehearsal_warns(chip, capfd):
    assert fresh(batch_with_two_items_for_a_peer, HCCL4PY_CHIP=chip) == [[2, 2], [1]]
    assert capfd.readouterr().err.count("which HCCL's docs forbid") == 1


def count_devices():
    return acl.device_count()


@pytest.mark.parametrize(
    ("chip", "visible", "count"),
    [("a3", "", 16), ("a2", "1,3,6", 3), ("a2", "2,1,5", 1), ("", "1", 8)],
)
def test_the_devices_that_can_be_seen(chip, visible, count):
    assert fresh(count_devices, HCCL4PY_CHIP=chip, ASCEND_RT_VISIBLE_DEVICES=visible) == count


@on("a2")
def test_new_memory_holds_neither_zeros_nor_what_was_freed():
    acl.set_device(0)
    for _ in range(2):
        address, found = acl.malloc(64), bytearray(64)
        acl.copy_to_host(found, address)
        assert not set(found) & {0, 7}
        acl.copy_to_device(address, bytes([7] * 64))
        acl.free(address)


@on("a2", "a3", "950")
def test_8_bit_floats_move_on_every_chip():
    def body(comm):
        return comm.all_gather(np.array([comm.rank + 0.5], ml_dtypes.float8_e4m3fn)).tolist()

    assert comm_threads(2, body) == [[0.5, 1.5]] * 2


class OtherLibrarysArray:
    """One float32 of device memory, through DLPack."""

    def __init__(self, address):
        self.shape = ctypes.c_int64(1)
        fields = struct.pack(
            "<QiiiBBHQQQQQ", address, 12, 0, 1, 2, 32, 1, ctypes.addressof(self.shape), 0, 0, 0, 0
        )
        self.tensor = ctypes.create_string_buffer(fields)

    def __dlpack__(self):
        make = ctypes.PYFUNCTYPE(ctypes.py_object, Pointer, ctypes.c_char_p, Pointer)
        return make(("PyCapsule_New", ctypes.pythonapi))(self.tensor, b"dltensor", None)


@on("a2")
def test_another_librarys_npu_array_needs_its_stream():
    with hccl4py.init() as comm:
        memory, out = on_device(comm, [3]), on_device(comm, [0])
        x = OtherLibrarysArray(memory.address)
        with pytest.raises(ValueError, match="pass the stream that works on it"):
            comm.all_reduce(x, out)
        assert comm.all_reduce(x, out, stream=acl.create_stream()).wait().to_numpy() == 3


@on("a2")
def test_a_thread_keeps_the_device_that_it_has_chosen():
    acl.set_device(3)
    with (
        hccl4py.init() as world,
        hccl4py.Communicator(1, hccl4py.get_root_info(), 0, device=5) as other,
    ):
        other.all_reduce(on_device(other, [1]))
        assert (world.device, other.device, _core.current_device()) == (3, 5, 3)
