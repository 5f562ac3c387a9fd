"""Every code arrives untouched, from a library that returns whichever it is told to."""

import functools
import multiprocessing
import pickle

import pytest

import fake_cann
import hccl4py
from codes import (
    ACL_ERROR_RT_FFTS_PLUS_TIMEOUT,
    ACL_ERROR_RT_STREAM_SYNC_TIMEOUT,
    INTERNAL,
    PTR,
    REMOTE,
    RUNTIME,
    TIMEOUT,
)
from fake_cann import HANDLE, OPERATOR_CALLS, STREAM, Controls, call_operator
from harness import assert_error, eventually, failure_of, fresh
from hccl4py import AclError, HcclError, acl, types

NAMES = """PARA PTR MEMORY INTERNAL NOT_SUPPORT NOT_FOUND UNAVAIL SYSCALL TIMEOUT OPEN_FILE_FAILURE
TCP_CONNECT ROCE_CONNECT TCP_TRANSFER ROCE_TRANSFER RUNTIME DRV PROFILING CCE NETWORK AGAIN REMOTE
SUSPENDING OPRETRY_FAIL OOM""".split()  # noqa: SIM905
CODES = {f"HCCL_E_{name}": code for code, name in enumerate(NAMES, 1)} | {"HCCL_E_IN_STATUS": 1041}
UNKNOWN = [25, 0x12345, 0xFFFFFFFE]


@pytest.fixture(scope="module")
def cann(tmp_path_factory):
    return fake_cann.build(tmp_path_factory.mktemp("cann"), fake_cann.LATEST)


def test_the_enums():
    assert {member.name: int(member) for member in types.HcclResult} == {"HCCL_SUCCESS": 0, **CODES}
    names = "INT8 INT16 INT32 FP16 FP32 INT64 UINT64 UINT8 UINT16 UINT32 FP64"
    names += " BFP16 INT128 - HIF8 FP8E4M3 FP8E5M2 FP8E8M0"
    expected = {
        f"HCCL_DATA_TYPE_{name}": value for value, name in enumerate(names.split()) if name != "-"
    }
    assert {member.name: int(member) for member in types.HcclDataType} == expected
    assert [member.name for member in types.HcclReduceOp] == [
        f"HCCL_REDUCE_{op}" for op in ("SUM", "PROD", "MAX", "MIN")
    ]
    assert list(types.HcclReduceOp) == [0, 1, 2, 3]
    assert (types.HCCL_SEND, types.HCCL_RECV) == (0, 1)
    for enum in (types.HcclResult, types.HcclDataType, types.HcclReduceOp, types.HcclSendRecvType):
        assert getattr(hccl4py, enum.__name__) is enum
        assert all(getattr(types, member.name) is member for member in enum)


def every_code_from_every_call():
    acl.set_device(0)
    controls, partial = Controls(), functools.partial
    config = hccl4py.config_init(hcclBufferSize=1)
    comm = hccl4py.init_rank_config(2, bytes(4108), 0)
    calls = {
        "HcclGetRootInfo": hccl4py.get_root_info,
        "HcclCommInitRootInfo": partial(hccl4py.init_rank_config, 2, bytes(4108), 0),
        "HcclCommInitRootInfoConfig": partial(hccl4py.init_rank_config, 2, bytes(4108), 0, config),
        "HcclCommInitClusterInfo": partial(hccl4py.init_cluster_config, "t.json", 0),
        "HcclCommInitClusterInfoConfig": partial(hccl4py.init_cluster_config, "t.json", 0, config),
        "HcclCreateSubCommConfig": partial(hccl4py.create_sub_comm_config, comm, [0, 1], 1, 0),
        "HcclCommInitAll": partial(hccl4py.init_all, [0, 1]),
        "HcclCommDestroy": partial(hccl4py.destroy_comm, comm),
        "HcclGetRankSize": partial(hccl4py.get_rank_size, 1),
        "HcclGetRankId": partial(hccl4py.get_rank_id, 1),
        "HcclGetCommName": partial(hccl4py.get_comm_name, comm),
        "HcclGetCommAsyncError": partial(hccl4py.get_comm_async_error, comm),
    } | {
        function: partial(call_operator, name, comm)
        for name, (function, *_) in OPERATOR_CALLS.items()
    }
    for name, code in [*CODES.items(), *(("unknown", code) for code in UNKNOWN)]:
        controls.set(result=code)
        for function, call in calls.items():
            error = failure_of(call)
            assert type(error) is HcclError
            assert type(error.result) is int
            assert str(error).startswith(f"HCCL error, HcclResult={code} ({name}")
            assert_error(error, code, f"in {function}", "EI9999: \ufffd words", "Next: ")
    assert "on rank 1" in str(failure_of(call_operator, "all_reduce"))
    assert comm.value == HANDLE, "a failed destroy must not clear the handle"
    controls.set(result=0)
    assert {call_operator(name) for name in OPERATOR_CALLS} == {hccl4py.destroy_comm(comm)} == {0}


def test_every_code_arrives_unchanged_from_every_call(cann):
    fresh(every_code_from_every_call, **cann)


def refused_before_the_library():
    acl.set_device(0)
    controls = Controls()
    comm = hccl4py.init_rank_config(2, bytes(4108), 0)
    hccl4py.destroy_comm(comm)
    controls.take_calls()
    for name in OPERATOR_CALLS:
        for stream in (None, 0):
            assert_error(failure_of(call_operator, name, stream=stream), PTR, "stream is null")
        assert_error(failure_of(call_operator, name, comm), PTR, "destroyed")
    assert_error(failure_of(hccl4py.all_reduce, HANDLE, 1, 1, 0, 4, 0, None), PTR)
    assert_error(failure_of(hccl4py.destroy_comm, comm), PTR)
    return controls.take_calls()


def test_a_null_stream_and_a_cleared_handle_never_reach_the_library(cann):
    assert fresh(refused_before_the_library, **cann) == []


def failed_synchronise():
    controls = Controls()
    with hccl4py.Communicator(2, bytes(4108), 1) as comm:
        x = comm.empty(4, "float32")
        assert hccl4py.get_comm_async_error(HANDLE) == 0
        controls.set(acl_result=ACL_ERROR_RT_FFTS_PLUS_TIMEOUT)
        error = failure_of(acl.synchronize_stream, STREAM, HANDLE)
        assert (type(error), error.result, error.acl_code) == (
            AclError,
            RUNTIME,
            ACL_ERROR_RT_FFTS_PLUS_TIMEOUT,
        )
        for code in [*CODES.values(), *UNKNOWN]:
            controls.set(async_error=code)
            assert hccl4py.get_comm_async_error(HANDLE) == code
            error = failure_of(acl.synchronize_stream, STREAM, HANDLE)
            assert (type(error), error.result) == (HcclError, code)
        assert type(failure_of(acl.synchronize_stream, STREAM)) is AclError
        controls.set(async_error=REMOTE)
        return failure_of(comm.all_reduce, x).result


def test_a_failed_synchronise_raises_the_communicators_code(cann):
    assert fresh(failed_synchronise, **cann) == REMOTE


def slow_init():
    controls = Controls()
    controls.set(init_blocks=True)
    assert_error(
        failure_of(hccl4py.Communicator, 2, bytes(4108), 0, timeout=0.05), TIMEOUT, "timeout"
    )
    controls.set(init_blocks=False)
    eventually(lambda: ("HcclCommDestroy", HANDLE) in controls.take_calls())


def test_the_binding_keeps_its_own_deadline_and_destroys_a_latecomer(cann):
    fresh(slow_init, **cann)


def throw(error):
    raise error


def test_exceptions_cross_a_process_boundary_whole():
    errors = [
        HcclError(types.HCCL_E_TCP_CONNECT, "HcclSend", "no route", 3),
        HcclError(777),
        AclError(ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, "aclrtFree", "words"),
    ]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for error in errors:
            arrived = failure_of(pool.apply, throw, (error,))
            for copy in (arrived, pickle.loads(pickle.dumps(error))):
                assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    assert "HCCL_E_TCP_CONNECT" in str(errors[0])
    assert (
        HcclError(types.HCCL_E_INTERNAL).result == int(types.HcclResult.HCCL_E_INTERNAL) == INTERNAL
    )
