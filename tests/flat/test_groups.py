"""The flat API's groups, settings and queries, on the engine."""

import ctypes
import gc
import os
import signal
from array import array

import numpy as np
import pytest

import hccl4py
import tables
from codes import NOT_FOUND, NOT_SUPPORT, PARA
from harness import assert_error, failure_of, flat_threads, floats, fresh, in_threads, on
from hccl4py import _backend, acl, types

FP32, SUM = types.HCCL_DATA_TYPE_FP32, types.HCCL_REDUCE_SUM
LARGE = 1 << 20


def device_floats(values):
    address = acl.malloc(4 * len(values))
    acl.copy_to_device(address, np.asarray(values, np.float32))
    return address


def read(address, count):
    acl.copy_to_host(values := np.zeros(count, np.float32), address)
    return values.tolist()


@on("", "a2", "950")
def test_a_ring_of_sends_that_would_deadlock_alone():
    def body(comm, stream, rank):
        sent, received = device_floats([rank] * LARGE), device_floats([9] * LARGE)
        hccl4py.group_start()
        hccl4py.send(comm, sent, LARGE, FP32, (rank + 1) % 3, stream)
        hccl4py.group_start()
        hccl4py.recv(comm, received, LARGE, FP32, (rank - 1) % 3, stream)
        hccl4py.group_end()
        assert hccl4py.group_status_get()
        hccl4py.group_end()
        assert not hccl4py.group_status_get()
        acl.synchronize_stream(stream, comm)
        return set(read(received, LARGE))

    assert flat_threads(3, body) == [{2}, {0}, {1}]


@on("", "a2", "a3")
def test_a_group_may_send_to_its_own_rank():
    def body(comm, stream, rank):
        sent, received = device_floats(np.arange(4) + 10 * rank), device_floats([9] * 4)
        hccl4py.group_start()
        for call, memory in ((hccl4py.send, sent), (hccl4py.recv, received)):
            for place in range(4):
                call(comm, memory + 4 * place, 1, FP32, place // 2, stream)
        hccl4py.group_end()
        acl.synchronize_stream(stream, comm)

        hccl4py.group_start()
        hccl4py.send(comm, sent, 2, FP32, rank, stream)
        assert_error(failure_of(hccl4py.recv, comm, received, 3, FP32, rank, stream), PARA)
        hccl4py.recv(comm, received, 1, FP32, rank, stream)
        assert_error(failure_of(hccl4py.group_end), PARA, "recv between a rank and itself")
        return read(received, 4)

    assert flat_threads(2, body) == [[0, 1, 10, 11], [2, 3, 12, 13]]


@on("950")
def test_ascend_950_refuses_that():
    def body(comm, stream, rank):
        hccl4py.group_start()
        error = failure_of(hccl4py.send, comm, device_floats([1]), 1, FP32, rank, stream)
        hccl4py.group_end()
        assert_error(error, NOT_SUPPORT, "this rank itself")

    flat_threads(1, body)


def test_two_communicators_in_opposite_orders_on_one_stream():
    pairs = [hccl4py.init_all([0, 1]) for _ in range(2)]

    def body(rank):
        stream, x = acl.create_stream(), [floats(LARGE) * (rank + which) for which in (1, 10)]
        hccl4py.group_start()
        for which in (rank, 1 - rank):
            address = x[which].ctypes.data
            hccl4py.all_reduce(pairs[which][rank], address, address, LARGE, FP32, SUM, stream)
        hccl4py.group_end()
        acl.destroy_stream(stream)
        return [set(each) for each in x], [hccl4py.destroy_comm(pair[rank]) for pair in pairs]

    assert in_threads(2, body) == [([{3}, {21}], [0, 0])] * 2


def test_a_failure_in_a_group_leaves_another_communicators_call_alone():
    pairs = [hccl4py.init_all([0, 1]) for _ in range(2)]

    def body(rank):
        stream, x = acl.create_stream(), [floats(2), floats(2)]
        hccl4py.group_start()
        for pair, each, count in zip(pairs, x, (rank + 1, 2), strict=True):
            hccl4py.all_reduce(
                pair[rank], each.ctypes.data, each.ctypes.data, count, FP32, SUM, stream
            )
        hccl4py.group_end()
        assert_error(failure_of(acl.synchronize_stream, stream, pairs[0][rank]), PARA, "count=1")
        acl.destroy_stream(stream)
        return x[1].tolist(), [hccl4py.destroy_comm(pair[rank]) for pair in pairs]

    assert in_threads(2, body) == [([2, 2], [0, 0])] * 2


def one_thread_makes_and_drives_all(table):
    acl.set_device(0)
    root_info = hccl4py.get_root_info()
    for init in (
        lambda rank: hccl4py.init_rank(3, bytes(root_info), rank),
        lambda rank: hccl4py.init_cluster(table, rank),
        lambda rank: hccl4py.init_cluster_config(
            table, rank, hccl4py.config_init(hcclCommName="c")
        ),
    ):
        comms, streams, buffers = [], [], []
        hccl4py.group_start()
        for rank in range(3):
            acl.set_device(rank)
            comms.append(init(rank))
            streams.append(acl.create_stream())
            buffers.append(device_floats([0, 0, 0]))
        assert not any(comms)
        hccl4py.group_end()
        assert list(map(hccl4py.get_rank_id, comms)) == [0, 1, 2]
        hccl4py.group_start()
        for rank, comm in enumerate(comms):
            acl.set_device(rank)
            own = device_floats([rank + 1])
            # The lists are gone, and their memory used again, before the group ends.
            hccl4py.all_gather_v(
                comm, own, 1, buffers[rank], [1] * 3, [2, 1, 0], FP32, streams[rank]
            )
            gc.collect(0)
        hccl4py.group_end()
        for rank, comm in enumerate(comms):
            acl.set_device(rank)
            acl.synchronize_stream(streams[rank], comm)
            assert read(buffers[rank], 3) == [3, 2, 1]
        hccl4py.group_start()
        for comm in comms:
            hccl4py.destroy_comm(comm)
        hccl4py.group_end()


@pytest.mark.parametrize("chip", ["", "a3"])
def test_one_thread_makes_and_drives_several_ranks(tmp_path, chip):
    table = tables.save(tmp_path, tables.version_1([3]))
    fresh(one_thread_makes_and_drives_all, table, HCCL4PY_CHIP=chip)


def interrupt_a_grouped_init():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    hccl4py.group_start()
    comm = hccl4py.init_rank(2, hccl4py.get_root_info(), 0)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(KeyboardInterrupt):
        hccl4py.group_end()
    return bool(comm), hccl4py.group_status_get()


def test_ctrl_c_ends_a_groups_inits():
    assert fresh(interrupt_a_grouped_init, HCCL_CONNECT_TIMEOUT="7200") == (False, False)


def test_methods_and_stray_ends_are_refused():
    assert_error(failure_of(hccl4py.group_end), NOT_SUPPORT, "started no group")
    with hccl4py.init() as comm:
        hccl4py.group_start()
        errors = [failure_of(comm.all_reduce, floats(1)), failure_of(hccl4py.init)]
        assert in_threads(1, lambda _: comm.all_reduce(1)) == [1]
        hccl4py.group_end()
        assert [error.result for error in errors] == [NOT_SUPPORT] * 2
        assert comm.all_reduce(1) == 1


@on("a2", "950")
def test_what_a_chip_refuses_in_a_group():
    def body(comm, stream, rank):
        a, b, counts = acl.malloc(64), acl.malloc(64), array("Q", [1, 1])
        is_950 = "950" in acl.soc_name()
        hccl4py.group_start()
        refused = [
            failure_of(
                hccl4py.batch_send_recv,
                comm,
                [hccl4py.HcclSendRecvItem(0, a, 1, 4, 1 - rank)],
                stream,
            ),
            failure_of(hccl4py.reduce, comm, a, b, 1, FP32, SUM, 0, stream),
            failure_of(hccl4py.all_to_all, comm, a, 1, FP32, b, 1, FP32, stream),
        ]
        if is_950:
            refused.append(failure_of(hccl4py.all_reduce, comm, a, b, 1, FP32, SUM, stream))
            hccl4py.group_end()
        else:
            hccl4py.all_gather_v(comm, a, 1, b, counts.buffer_info()[0], [0, 1], FP32, stream)
            refused.append(failure_of(hccl4py.send, comm, a, 1, FP32, 1 - rank, stream))
            counts[0] = 5
            assert_error(failure_of(hccl4py.group_end), PARA, "recv_counts changed")
        return {error.result for error in refused}

    assert flat_threads(2, body) == [{NOT_SUPPORT}] * 2


def settings_and_queries():
    hccl4py.set_config(types.HCCL_DETERMINISTIC, 2)
    assert hccl4py.get_config(types.HCCL_DETERMINISTIC) == 2
    assert_error(failure_of(hccl4py.set_config, types.HCCL_DETERMINISTIC, 3), PARA)
    config = hccl4py.config_init(hcclCommName="mine", hcclAlgo="level0:ring")
    comm = hccl4py.init_rank_config(1, hccl4py.get_root_info(), 0, config)
    assert hccl4py.comm_get_handle_with_name("mine").value == comm.value
    assert hccl4py.comm_get_status("mine") == types.HCCL_COMM_STATUS_READY
    assert hccl4py.config_get_info(comm, types.HCCL_CONFIG_TYPE_HCCL_ALGO) == "level0:ring"
    assert hccl4py.config_get_info(comm, types.HCCL_CONFIG_TYPE_OP_EXPANSION_MODE) == 2
    assert_error(failure_of(hccl4py.comm_suspend, comm), NOT_SUPPORT, "HcclCommSuspend")
    heard, address = [], comm.value
    hccl4py.comm_reg_comm_state_callback("watcher", lambda *_: heard.append("replaced"))
    hccl4py.comm_reg_comm_state_callback("watcher", lambda *event: heard.append(event))
    hccl4py.destroy_comm(comm)
    assert heard == [(address, 0), (address, 1)]
    assert_error(failure_of(hccl4py.comm_get_status, "mine"), NOT_FOUND, '"mine"')


def test_settings_and_queries():
    fresh(settings_and_queries)


@on("", "a2")
def test_calls_on_several_streams_keep_their_order():
    def body(comm, stream, rank):
        other = acl.create_stream()
        x = [device_floats([value]) for value in (1, 10, 100)]
        hccl4py.group_start()
        for address, where in zip(x, (stream, stream if rank else other, stream), strict=True):
            hccl4py.all_reduce(comm, address, address, 1, FP32, SUM, where)
        hccl4py.group_end()
        acl.synchronize_stream(stream, comm)
        acl.destroy_stream(other)
        return [read(address, 1) for address in x]

    assert flat_threads(2, body) == [[[2], [20], [200]]] * 2


@on("", "a2")
def test_nothing_that_a_held_call_needs_goes_before_the_group_ends():
    def body(comm, stream, rank):
        bystander, x = hccl4py.Communicator(1, hccl4py.get_root_info(), 0), device_floats([3])
        handle = bystander.handle
        hccl4py.group_start()
        hccl4py.all_reduce(comm, x, x, 1, FP32, SUM, stream)
        del bystander
        assert failure_of(hccl4py.destroy_comm, comm).result in (PARA, NOT_SUPPORT)
        if os.environ.get("HCCL4PY_CHIP"):
            assert "a queued all_reduce" in str(failure_of(acl.free, x))
        assert handle
        hccl4py.group_end()
        assert not handle
        acl.synchronize_stream(stream, comm)
        assert read(x, 1) == [6]
        acl.free(x)

    flat_threads(2, body)


def forget_to_end_a_group():
    comm, x = hccl4py.init_all([0])[0], floats(1)
    hccl4py.group_start()
    hccl4py.all_reduce(comm, x.ctypes.data, x.ctypes.data, 1, FP32, SUM, acl.create_stream())


def test_a_group_that_never_ends_is_reported(capfd):
    fresh(forget_to_end_a_group)
    assert "whose calls never ran" in capfd.readouterr().err


def test_a_wait_for_a_stream_is_refused_while_the_open_group_holds_calls_on_it(pair):
    comms, streams = pair
    engine, xs = ctypes.CDLL(_backend.ENGINE_PATH), [floats(1), floats(1)]
    held, status = ctypes.c_void_p(streams[0]), ctypes.c_int()
    hccl4py.group_start()
    try:
        hccl4py.all_reduce(comms[0], xs[0].ctypes.data, xs[0].ctypes.data, 1, FP32, SUM, streams[0])
        for wait in (acl.synchronize_stream, acl.destroy_stream):
            assert_error(failure_of(wait, streams[0]), NOT_SUPPORT, "group_end")
        assert engine.aclrtSynchronizeStream(held) != 0
        assert engine.aclrtStreamQuery(held, ctypes.byref(status)) != 0
        assert engine.aclrtSynchronizeDevice() != 0
        acl.synchronize_stream(streams[1])
        hccl4py.all_reduce(comms[1], xs[1].ctypes.data, xs[1].ctypes.data, 1, FP32, SUM, streams[1])
    finally:
        hccl4py.group_end()
    for stream in streams:
        acl.synchronize_stream(stream)
    assert [x[0] for x in xs] == [2, 2]
