"""The flat API on the host engine: handles, arguments, refusals and streams."""

import copy
import ctypes
import gc
import os
import pickle
import sys

import numpy as np
import pytest

import hccl4py
from codes import (
    ACL_ERROR_INVALID_PARAM,
    ACL_ERROR_RT_INVALID_DEVICEID,
    ACL_ERROR_RT_INVALID_HANDLE,
    ACL_ERROR_RT_PARAM_INVALID,
    NOT_SUPPORT,
    PARA,
    PTR,
)
from harness import assert_error, failure_of, flat_rank, flat_threads, output_of
from hccl4py import HcclError, HcclRootInfo, HcclSendRecvItem, acl, types

FP32, SUM = types.HCCL_DATA_TYPE_FP32, types.HCCL_REDUCE_SUM
X, OUT = np.ones(8, np.float32), np.ones(8, np.float32)
A, B = X.ctypes.data, OUT.ctypes.data


@pytest.fixture
def alone():
    with flat_rank(1, hccl4py.get_root_info(), 0) as handles:
        yield handles


def test_importing_loads_no_library_and_starts_no_thread():
    code = (
        "import os, sys, hccl4py;"
        "print('libhccl' in open('/proc/self/maps').read(), len(os.listdir('/proc/self/task')),"
        "[m for m in ('numpy', 'torch', 'ctypes', 'subprocess') if m in sys.modules])"
    )
    assert output_of(sys.executable, "-c", code).strip() == "False 1 []"


def test_create_destroy_and_destroy_again():
    acl.set_device(0)
    comm = hccl4py.init_rank_config(1, hccl4py.get_root_info(), 0)
    assert comm.value == int(comm) != 0
    assert hccl4py.destroy_comm(comm) is types.HcclResult.HCCL_SUCCESS
    assert comm.value == 0
    assert_error(failure_of(hccl4py.destroy_comm, comm), PTR, "HcclCommDestroy", "destroyed")
    assert_error(failure_of(hccl4py.get_rank_size, comm), PTR)
    assert_error(failure_of(hccl4py.barrier, comm, 1), PTR)


def test_a_raw_address_gets_the_engines_own_verdict():
    address = int(hccl4py.init_rank_config(1, hccl4py.get_root_info(), 0))
    assert hccl4py.destroy_comm(address) == 0
    with flat_rank(1, hccl4py.get_root_info(), 0) as (successor, stream):
        assert_error(failure_of(hccl4py.destroy_comm, address), PARA, "communicator", "destroyed")
        assert_error(failure_of(hccl4py.barrier, address, stream), PARA)
        assert hccl4py.get_rank_size(successor) == 1
    assert hccl4py.destroy_comm(None) == 0


def test_dropping_a_handle_destroys_nothing():
    address = hccl4py.init_rank_config(1, hccl4py.get_root_info(), 0).value
    gc.collect()
    assert hccl4py.destroy_comm(ctypes.c_void_p(address)) == 0


def test_queries():
    config = hccl4py.config_init(hcclCommName="tensor-parallel")

    def body(comm, _stream, _rank):
        queries = (
            hccl4py.get_rank_id,
            hccl4py.get_rank_size,
            hccl4py.get_comm_name,
            hccl4py.get_comm_async_error,
        )
        return [query(comm) for query in queries]

    assert flat_threads(2, body, config) == [[rank, 2, "tensor-parallel", 0] for rank in range(2)]
    assert hccl4py.get_error_string(9) == "timed out"
    assert hccl4py.get_error_string(5000) == "unknown error"
    assert hccl4py.get_comm_config_capability() == 12
    assert hccl4py.backend() == "host"


def test_keywords_and_ctypes_pointers(alone):
    comm, stream = alone
    x, out = np.arange(3, dtype=np.float32), np.zeros(3, np.float32)
    status = hccl4py.all_reduce(
        stream=ctypes.c_void_p(stream),
        reduce_op=SUM,
        data_type=FP32,
        count=np.int8(3),
        recv_data=np.uint64(out.ctypes.data),
        send_data=ctypes.c_void_p(x.ctypes.data),
        hccl_comm=comm,
    )
    acl.synchronize_stream(stream)
    assert status == 0
    assert out.tolist() == [0, 1, 2]


REFUSALS = [
    ("all_reduce", (None, B, 1, FP32, SUM), PTR, "send_data"),
    ("all_reduce", (A, 0, 1, FP32, SUM), PTR, "recv_data"),
    ("all_reduce", (A, B, 1, 13, SUM), NOT_SUPPORT, "data_type"),
    ("all_reduce", (A, B, 1, 260, SUM), NOT_SUPPORT, "data_type"),
    ("all_reduce", (A, B, 1, types.HCCL_DATA_TYPE_FP8E5M2, SUM), NOT_SUPPORT, "FP8E5M2"),
    ("all_reduce", (A, B, 1, types.HCCL_DATA_TYPE_INT128, SUM), NOT_SUPPORT, "INT128"),
    ("all_reduce", (A, B, 1, FP32, 4), NOT_SUPPORT, "reduce_op"),
    ("all_reduce", (A, B, 1 << 35, FP32, SUM), PARA, "count"),
    ("all_reduce", (None, B, 1 << 35, 13, 4), PTR, "send_data"),
    ("reduce", (A, None, 1, FP32, SUM, 1), PTR, "recv_data"),
    ("reduce", (A, B, 1, FP32, SUM, 2), PARA, "root"),
    ("broadcast", (None, 1, FP32, 0), PTR, "buf"),
    ("broadcast", (A, 1, FP32, 2), PARA, "root"),
    ("scatter", (None, B, 1, FP32, 0), PTR, "send_data"),
    ("all_gather", (A, None, 1, FP32), PTR, "recv_data"),
    ("reduce_scatter", (None, B, 1, FP32, SUM), PTR, "send_data"),
    ("all_gather_v", (A, 2, B, [1, 1], [0, 1], FP32), PARA, "send_count"),
    ("all_gather_v", (A, 1, B, None, [0, 1], FP32), PTR, "recv_counts"),
    ("all_gather_v", (A, 1, B, [1, 1 << 35], [0, 1], FP32), PARA, "recv_counts[1]"),
    ("all_gather_v", (A, 1, B, [1, 1], [0, 1 << 63], FP32), PARA, "displacement"),
    ("reduce_scatter_v", (A, [1, 1], [0, 1], B, 2, FP32, SUM), PARA, "recv_count"),
    ("reduce_scatter_v", (None, [1, 1], [0, 1], B, 1, FP32, SUM), PTR, "send_data"),
    ("all_to_all", (A, 1, FP32, B, 2, FP32), PARA, "recv_count"),
    ("all_to_all", (A, 1, FP32, B, 1, 2), PARA, "recv_type"),
    ("all_to_all", (A, 1, FP32, A, 1, FP32), PARA, "same buffer"),
    ("all_to_all_v", (A, [1, 1], [0, 1], FP32, A, [1, 1], [0, 1], FP32), PARA, "same buffer"),
    ("all_to_all_v", (A, [1, 1], [0, 1], FP32, B, [2, 1], [0, 2], FP32), PARA, "itself"),
    ("all_to_all_v", (A, [1, 1], [0, 1], FP32, B, [1, 1], [0, 1], 99), NOT_SUPPORT, "recv_type"),
    ("all_to_all_vc", (A, None, FP32, B, FP32), PTR, "send_count_matrix"),
    ("send", (A, 1, FP32, 0), PARA, "dest_rank"),
    ("send", (A, 1, FP32, 2), PARA, "dest_rank"),
    ("recv", (A, 1, FP32, 0), PARA, "src_rank"),
    ("recv", (None, 1, FP32, 1), PTR, "recv_data"),
    (
        "batch_send_recv",
        ([HcclSendRecvItem(0, A, 1, FP32, 1), HcclSendRecvItem(0, None, 0, FP32, 1)],),
        PTR,
        "items[1].buf",
    ),
    ("batch_send_recv", ([HcclSendRecvItem(2, A, 1, FP32, 1)],), PARA, "items[0].send_recv_type"),
    ("batch_send_recv", ([HcclSendRecvItem(0, A, 1, FP32, 7)],), PARA, "items[0].remote_rank"),
    ("batch_send_recv", ([HcclSendRecvItem(0, A, 1, FP32, 0)],), PARA, "itself"),
    (
        "batch_send_recv",
        ([HcclSendRecvItem(0, A, 1, FP32, 0), HcclSendRecvItem(1, B, 2, FP32, 0)],),
        PARA,
        "count=2",
    ),
]


@pytest.mark.parametrize(("operator", "arguments", "result", "phrase"), REFUSALS)
def test_a_refused_call_names_its_argument_and_takes_no_number(
    pair, operator, arguments, result, phrase
):
    comms, streams = pair
    assert_error(
        failure_of(getattr(hccl4py, operator), comms[0], *arguments, streams[0]),
        result,
        phrase,
        "on rank 0",
    )
    for comm, stream in zip(comms, streams, strict=True):
        hccl4py.barrier(comm, stream)
    for comm, stream in zip(comms, streams, strict=True):
        acl.synchronize_stream(stream, comm)


def test_stale_and_made_up_handles(alone):
    comm, stream = alone
    stale = acl.create_stream()
    acl.destroy_stream(stale)
    for bad in (stale, 1, 0xDEADBEEF, 2**64 - 1, int(comm)):
        assert_error(failure_of(hccl4py.barrier, comm, bad), PARA, "stream")
        assert failure_of(acl.synchronize_stream, bad).acl_code == ACL_ERROR_RT_INVALID_HANDLE
    for bad in (1, 0xDEADBEEF, stream):
        assert_error(failure_of(hccl4py.barrier, bad, stream), PARA, "communicator")
    assert_error(failure_of(hccl4py.barrier, None, stream), PTR, "hccl_comm")


def test_an_empty_call_skips_the_other_checks(alone):
    comm, stream = alone
    assert hccl4py.all_reduce(comm, None, None, 0, 99, 99, stream) == 0
    assert hccl4py.broadcast(comm, None, 0, FP32, 5, stream) == 0
    assert hccl4py.send(comm, None, 0, FP32, 0, stream) == 0
    assert hccl4py.batch_send_recv(comm, [], stream) == 0
    assert hccl4py.all_reduce(None, None, None, 0, FP32, SUM, stream) == 0
    assert_error(failure_of(hccl4py.scatter, None, None, None, 0, FP32, 0, stream), PTR)
    acl.synchronize_stream(stream, comm)


@pytest.mark.parametrize(
    ("change", "kind", "phrase"),
    [
        ({"count": -1}, ValueError, "count"),
        ({"count": 2**64}, OverflowError, "count"),
        ({"count": 1.0}, TypeError, "count"),
        ({"data_type": 2**32 + 4}, OverflowError, "data_type"),
        ({"reduce_op": "sum"}, TypeError, "reduce_op"),
        ({"send_data": -8}, ValueError, "send_data"),
        ({"send_data": X}, TypeError, "Communicator"),
        ({"recv_data": np.array(5)}, TypeError, "Communicator"),
        ({"recv_data": bytearray(4)}, TypeError, "Communicator"),
        ({"hccl_comm": "comm"}, TypeError, "hccl_comm"),
    ],
)
def test_numbers_never_wrap(alone, change, kind, phrase):
    good = {
        "hccl_comm": alone[0],
        "send_data": A,
        "recv_data": B,
        "count": 1,
        "data_type": FP32,
        "reduce_op": SUM,
        "stream": alone[1],
    }
    with pytest.raises(kind, match=phrase):
        hccl4py.all_reduce(**good | change)


MATRIX = np.array([[1, 2], [3, 0]], np.uint64)


@pytest.mark.parametrize(
    "matrix",
    [
        MATRIX.tolist(),
        (1, 2, 3, 0),
        MATRIX,
        MATRIX.ravel(),
        MATRIX.astype(np.int16),
        np.asfortranarray(MATRIX),
        MATRIX.astype(">i8"),
        list(MATRIX),
        MATRIX.ctypes.data,
        ctypes.c_void_p(MATRIX.ctypes.data),
        (ctypes.c_uint64 * 4)(1, 2, 3, 0),
    ],
    ids=lambda matrix: type(matrix).__name__,
)
def test_every_spelling_of_counts(matrix):
    def body(comm, stream, rank):
        x, out = np.arange(3, dtype=np.float32) + 10 * rank, np.full(4, -1, np.float32)
        hccl4py.all_to_all_vc(comm, x.ctypes.data, matrix, FP32, out.ctypes.data, FP32, stream)
        acl.synchronize_stream(stream, comm)
        return out.tolist()

    assert flat_threads(2, body) == [[0, 10, 11, 12], [1, 2, -1, -1]]


@pytest.mark.parametrize(
    ("counts", "kind"),
    [
        ([1], ValueError),
        ([1, 1, 1], ValueError),
        (np.array([1]), ValueError),
        (np.array([1, -1]), ValueError),
        ([1, 1.0], TypeError),
        (np.ones(2), TypeError),
        ("11", TypeError),
        (b"11", TypeError),
        ({1, 2}, TypeError),
    ],
)
def test_bad_counts(pair, counts, kind):
    with pytest.raises(kind, match="recv_counts"):
        hccl4py.all_gather_v(pair[0][0], A, 1, B, counts, [0, 1], FP32, pair[1][0])


def test_an_item_has_its_fields(alone):
    item = HcclSendRecvItem(types.HCCL_RECV, 1 << 63, 1 << 40, FP32, 3)
    item.count += 1
    item.buf = None
    assert (item.send_recv_type, item.buf, item.count, item.data_type, item.remote_rank) == (
        1,
        0,
        (1 << 40) + 1,
        4,
        3,
    )
    assert "1099511627777" in repr(item)
    with pytest.raises(TypeError, match=r"items\[0\]"):
        hccl4py.batch_send_recv(alone[0], [(0, A, 1, FP32, 0)], alone[1])


def test_a_root_info_round_trips_exactly(tmp_path):
    data = bytes(range(256)) * 16 + bytes(12)
    info = HcclRootInfo(data)
    (tmp_path / "info").write_bytes(bytes(info))
    assert bytes(pickle.loads(pickle.dumps(info))) == (tmp_path / "info").read_bytes() == data
    assert copy.copy(info) == info != HcclRootInfo()
    assert bytes(HcclRootInfo()) == bytes(4108)
    with pytest.raises(ValueError, match="4107"):
        HcclRootInfo(data[1:])
    with pytest.raises(TypeError, match="root_info"):
        hccl4py.init_rank_config(1, "text", 0)


def test_bad_root_infos_are_refused_without_waiting():
    used = bytes(hccl4py.get_root_info())
    hccl4py.destroy_comm(hccl4py.init_rank_config(1, used, 0))
    damaged = used[:20] + bytes([used[20] ^ 1]) + used[21:]
    for info, phrase in (
        (bytes(4108), "zeros"),
        (os.urandom(4108), "damaged"),
        (damaged, "damaged"),
        (used, "used up"),
    ):
        assert_error(failure_of(hccl4py.init_rank_config, 2, info, 0), PARA, "root_info", phrase)
    assert_error(failure_of(hccl4py.init_rank_config, 0, used, 0), PARA, "nranks")
    assert_error(failure_of(hccl4py.init_rank_config, 2, used, 2), PARA, "rank is 2")
    assert_error(failure_of(hccl4py.init_rank_config, 1025, used, 0), NOT_SUPPORT, "1024")


def test_config():
    config = hccl4py.config_init(hcclBufferSize=5, hcclCommName="é" * 63, hcclExecTimeOut=0)
    assert (
        config.hcclBufferSize,
        config.hcclDeterministic,
        config.hcclSymWinMaxMemSizePerRank,
    ) == (5, 0xFFFFFFFF, 16)
    assert hccl4py.HcclCommConfig().hcclExecTimeOut == -1
    assert pickle.loads(pickle.dumps(config)) == config != hccl4py.config_init()
    assert "hcclBufferSize=5" in repr(config)
    for field, value, kind in [
        ("hcclCommName", "é" * 64, ValueError),
        ("hcclRetryEnable", "x" * 50, ValueError),
        ("hcclUdi", "a\0b", ValueError),
        ("hcclUdi", 5, TypeError),
        ("hcclBufferSize", -1, ValueError),
        ("hcclBufferSize", 2**32, OverflowError),
        ("aclGraphZeroCopyEnable", 256, OverflowError),
        ("hcclExecTimeOut", 2**31, OverflowError),
        ("bufferSize", 1, TypeError),
    ]:
        with pytest.raises(kind, match=field):
            hccl4py.config_init(**{field: value})
    for field, value in (
        ("hcclBufferSize", 0),
        ("hcclDeterministic", 3),
        ("aclGraphZeroCopyEnable", 2),
    ):
        error = failure_of(
            hccl4py.init_rank_config, 1, bytes(4108), 0, hccl4py.config_init(**{field: value})
        )
        assert_error(error, PARA, field)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HCCL_EXEC_TIMEOUT", "abc"),
        ("HCCL_EXEC_TIMEOUT", "-1"),
        ("HCCL_CONNECT_TIMEOUT", "0"),
        ("HCCL_CONNECT_TIMEOUT", "7201"),
        ("HCCL_BUFFSIZE", "0"),
        ("HCCL_DETERMINISTIC", "1"),
        ("HCCL_IF_IP", "nonsense"),
        ("HCCL_SOCKET_IFNAME", "=nosuch"),
    ],
)
def test_junk_in_a_variable_is_refused(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert_error(
        failure_of(lambda: hccl4py.init_rank_config(1, hccl4py.get_root_info(), 0)),
        PARA,
        variable,
        value,
    )


def test_acl(monkeypatch):
    assert acl.device_count() == 8
    monkeypatch.setenv("HCCL4PY_HOST_DEVICES", "3")
    assert acl.device_count() == 3
    assert failure_of(acl.set_device, 8).acl_code == ACL_ERROR_RT_INVALID_DEVICEID
    assert failure_of(acl.malloc, 0).acl_code == ACL_ERROR_INVALID_PARAM
    address, back = acl.malloc(100), bytearray(5)
    assert address % 64 == 0
    acl.copy_to_device(address, b"hello")
    acl.copy_to_device(address, b"")
    acl.copy_to_host(back, address)
    assert back == b"hello"
    with pytest.raises(ValueError, match="destination is read-only"):
        acl.copy_to_host(b"12345", address)
    with pytest.raises(ValueError, match="source is not C-contiguous"):
        acl.copy_to_device(address, X[::2])
    assert failure_of(acl.free, address + 1).acl_code == ACL_ERROR_RT_PARAM_INVALID
    acl.free(address)
    with pytest.raises(HcclError, match="has been freed"):
        acl.free(address)


def test_allocated_memory_is_never_overrun_or_used_once_freed(pair):
    (comm, _), (stream, _) = pair
    small, neighbour, back = acl.malloc(16), acl.malloc(4), bytearray(4)
    acl.copy_to_device(neighbour, b"safe")
    for error in (
        failure_of(acl.copy_to_device, small, bytes(17)),
        failure_of(acl.copy_to_device, small + 8, bytes(1 << 20)),
        failure_of(acl.copy_to_host, bytearray(5000), small),
        failure_of(hccl4py.all_reduce, comm, small, small, 5, FP32, SUM, stream),
        failure_of(hccl4py.all_gather, comm, small, small, 4, FP32, stream),
    ):
        assert "runs past its allocation" in str(error)
    acl.copy_to_host(back, neighbour)
    assert back == b"safe"
    acl.free(small)
    acl.free(neighbour)
    error = failure_of(hccl4py.broadcast, comm, small, 1, FP32, 0, stream)
    assert_error(error, PARA, "not allocated")
