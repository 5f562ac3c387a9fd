"""With HCCL4PY_CHIP set, the engine refuses what the chip would, and what it would get wrong."""

import contextlib
import ctypes
import itertools
import re
import signal
import sys

import numpy as np
import pytest

import hccl4py
import operator_suite as suite
import reference
import tables
from codes import ACL_ERROR_RT_CONTEXT_NULL, NOT_SUPPORT, PARA, RUNTIME, UNAVAIL
from harness import (
    COMMAND,
    assert_error,
    failure_of,
    flat_rank,
    flat_threads,
    fresh,
    in_threads,
    output_of,
    run,
)
from hccl4py import HcclError, acl, types

CHIPS = ["a2", "a3", "950"]
FP32, SUM = types.HCCL_DATA_TYPE_FP32, types.HCCL_REDUCE_SUM


def documented(chip, operator, type_name, op):
    """Huawei's operator pages, in their own terms."""
    reducible = {"INT8", "INT16", "INT32", "INT64", "FP16", "FP32", "BFP16"}
    if operator not in suite.REDUCTIONS:
        return type_name != "INT128" and (
            chip == "950" or "F8" not in type_name.replace("FP8", "F8")
        )
    if op == "prod" and type_name in ("INT16", "BFP16"):
        return False
    if operator != "reduce_scatter_v":
        return type_name in reducible or (chip == "950" and type_name in ("UINT64", "FP64"))
    if chip == "950":
        return type_name in reducible
    return op != "prod" and type_name in reducible and (chip, type_name) != ("a2", "INT64")


def support_matrix(chip):
    def body(comm, stream, _rank):
        for operator, kind in itertools.product(suite.OPERATORS, types.HcclDataType):
            for op in range(4 if operator in suite.REDUCTIONS else 1):
                case = suite.Case(operator, 5, int(kind), op, device=True)
                name = kind.name.removeprefix("HCCL_DATA_TYPE_")
                if documented(chip, operator, name, reference.OPS[op]):
                    suite.run(comm, stream, [case])
                elif kind in reference.NUMBERS or operator not in suite.REDUCTIONS:
                    assert_error(
                        failure_of(suite.run, comm, stream, [case]),
                        NOT_SUPPORT,
                        name,
                        "Atlas" if chip != "950" else "950",
                    )

    flat_threads(2, body)
    return acl.soc_name()


@pytest.mark.parametrize(
    ("chip", "soc"), [("a2", "Ascend910B3"), ("A3", "Ascend910_9392"), ("950", "Ascend950PR_9599")]
)
def test_the_support_matrix(chip, soc):
    assert fresh(support_matrix, chip.lower(), HCCL4PY_CHIP=chip) == soc


@contextlib.contextmanager
def alone():
    acl.set_device(0)
    with flat_rank(1, hccl4py.get_root_info(), 0) as handles:
        yield handles


def memory_rules():
    assert_error(failure_of(hccl4py.get_root_info), RUNTIME, "no device")
    assert (
        failure_of(acl.create_stream).acl_code
        == failure_of(acl.malloc, 8).acl_code
        == ACL_ERROR_RT_CONTEXT_NULL
    )
    with alone() as (comm, stream):
        a, b, host = acl.malloc(64), acl.malloc(64), np.zeros(16, np.float32)

        def refusal(send, recv, count=16):
            return failure_of(hccl4py.all_reduce, comm, send, recv, count, FP32, SUM, stream)

        assert_error(refusal(host.ctypes.data, b), PARA, "send_data", "not device memory")
        assert_error(
            refusal(a, b + 4), PARA, "recv_data runs past its allocation", "64 bytes", "60"
        )
        assert_error(refusal(a + 2, b, 1), PARA, "send_data", "not aligned")
        hccl4py.all_gather(comm, a + 1, b + 3, 1, FP32, stream)
        acl.synchronize_stream(stream)
        assert_error(in_threads(1, lambda _: refusal(a, b))[0], RUNTIME, "no device")
        acl.set_device(1)
        elsewhere = acl.malloc(64)
        assert_error(refusal(a, b), PARA, "this thread on device 1")
        acl.set_device(0)
        assert_error(refusal(a, elsewhere), PARA, "memory of device 1")
        assert "runs past" in str(failure_of(acl.copy_to_device, a, bytes(65)))
        acl.free(b)
        assert_error(refusal(a, b), PARA, "recv_data")
        assert "not allocated" in str(failure_of(acl.copy_to_host, host, b))
    with hccl4py.init() as comm:
        with pytest.raises(TypeError, match="cannot read device memory"):
            np.asarray(comm.empty(1, "int8"))
        with pytest.raises(ValueError, match="staging"):
            comm.all_reduce(host, stream=acl.create_stream())
        assert_error(failure_of(comm.all_reduce, np.ones(1)), NOT_SUPPORT, "FP64")
        return comm.all_reduce(host + 1).sum()


def test_the_rules_for_memory_and_devices():
    assert fresh(memory_rules, HCCL4PY_CHIP="a2") == 16


def test_host_code_cannot_read_a_device_address():
    code = (
        "import ctypes, hccl4py.acl as acl; acl.set_device(0); ctypes.string_at(acl.malloc(8), 8)"
    )
    assert run(sys.executable, "-c", code).returncode == 0
    assert run(sys.executable, "-c", code, HCCL4PY_CHIP="a3").returncode == -signal.SIGSEGV


def unsynchronised_use():
    runtime = ctypes.CDLL(f"{output_of(*COMMAND, 'sdk').strip()}/lib64/libascendcl.so")
    pointer, status = ctypes.c_void_p, ctypes.c_int()
    with alone() as (comm, stream):
        a, b, c, host = acl.malloc(64), acl.malloc(64), acl.malloc(64), bytearray(64)
        other, event = acl.create_stream(), pointer()
        assert runtime.aclrtCreateEvent(ctypes.byref(event)) == 0

        def through_another_stream():
            runtime.aclrtStreamWaitEvent(pointer(other), event)
            acl.synchronize_stream(other)

        covers = [
            lambda: acl.synchronize_stream(stream),
            lambda: runtime.aclrtSynchronizeEvent(event),
            lambda: runtime.aclrtQueryEventStatus(event, ctypes.byref(status)),
            lambda: runtime.aclrtStreamQuery(pointer(stream), ctypes.byref(status)),
            runtime.aclrtSynchronizeDevice,
            through_another_stream,
        ]
        for cover in covers:
            hccl4py.all_reduce(comm, a, b, 8, FP32, SUM, stream)
            runtime.aclrtRecordEvent(event, pointer(stream))
            acl.synchronize_stream(other)
            for call, *arguments in [
                (acl.copy_to_host, host, b),
                (acl.copy_to_device, a, host),
                (acl.free, a),
                (acl.free, b),
            ]:
                assert_error(
                    failure_of(call, *arguments), RUNTIME, "queued all_reduce", "synchronise"
                )
            acl.copy_to_device(b + 32, bytes(32))
            cover()
            acl.copy_to_host(host, b)
            acl.copy_to_device(a, host)

        hccl4py.all_reduce(comm, a, b, 8, FP32, SUM, stream)
        size = ctypes.c_size_t(32)
        assert runtime.aclrtMemcpyAsync(pointer(c), size, pointer(b), size, 3, pointer(other)) != 0
        runtime.aclGetRecentErrMsg.restype = ctypes.c_char_p
        explanation = runtime.aclGetRecentErrMsg().decode()
        acl.synchronize_stream(other)
        acl.copy_to_host(host, c)
        assert host == b"\xff" * 64
        return explanation


def test_memory_in_use_is_off_limits_until_the_program_knows_that_the_work_is_over():
    assert re.search(
        r"race: aclrtMemcpyAsync on stream \d+ reads src, which a queued all_reduce on .* writes",
        fresh(unsynchronised_use, HCCL4PY_CHIP="950"),
    )


def communicator_rules(chip, path):
    acl.set_device(1)
    assert_error(failure_of(hccl4py.init_cluster_config, path, 0), UNAVAIL, "device_id 0")
    acl.set_device(0)
    world = hccl4py.init_cluster_config(path, 0)
    assert_error(
        failure_of(hccl4py.init_cluster_config, path, 0), 1 if chip == "950" else 7, "already"
    )
    part = hccl4py.create_sub_comm_config(world, [0], 1, 0)
    assert_error(
        failure_of(hccl4py.create_sub_comm_config, world, [0], 1, 0), PARA, "hccl_world_group_sub_1"
    )
    assert_error(
        failure_of(hccl4py.create_sub_comm_config, part, [0], 2, 0),
        4 if chip == "950" else 5,
        "again",
    )
    assert_error(
        failure_of(hccl4py.send, world, acl.malloc(4), 1, FP32, 0, acl.create_stream()),
        5 if chip == "950" else 1,
    )
    root_info = hccl4py.get_root_info()

    def share_a_device(rank):
        acl.set_device(2)
        return failure_of(hccl4py.init_rank_config, 2, root_info, rank)

    for error in in_threads(2, share_a_device):
        assert_error(error, PARA, "both on device 2")
    return hccl4py.get_comm_config_capability()


@pytest.mark.parametrize("chip", CHIPS)
def test_the_rules_for_communicators(chip, tmp_path):
    path = tables.save(tmp_path, tables.version_2(1) if chip == "950" else tables.version_1([1]))
    assert fresh(communicator_rules, chip, path, HCCL4PY_CHIP=chip) == (10 if chip == "950" else 12)


def test_too_many_ranks_for_the_chips():
    variables = {
        "RANK": "2",
        "WORLD_SIZE": "3",
        "LOCAL_RANK": "2",
        "HCCL4PY_HOST_DEVICES": "2",
        "HCCL4PY_CHIP": "a2",
    }
    error = fresh(failure_of, hccl4py.init, **variables)
    assert isinstance(error, HcclError)
    assert_error(error, PARA, "LOCAL_RANK is 2", "2 devices")


def refused_forms():
    hccl4py.acl.set_device(0)
    comm = hccl4py.init_rank_config(1, hccl4py.get_root_info(), 0)
    stream, a, b = acl.create_stream(), acl.malloc(64), acl.malloc(64)
    items = [hccl4py.HcclSendRecvItem(kind, (a, b)[kind], 1, 4, 0) for kind in (0, 0, 1, 1)]
    errors = [
        failure_of(hccl4py.all_to_all_v, comm, a, [2], [0], 3, b, [1], [0], 4, stream),
        failure_of(hccl4py.all_gather_v, comm, a, 1, a, [1], [0], 4, stream),
        failure_of(hccl4py.batch_send_recv, comm, items, stream),
    ]
    acl.set_device(1)
    return [*errors, failure_of(hccl4py.destroy_comm, comm), failure_of(acl.destroy_stream, stream)]


def test_forms_that_ascend_950_forbids_or_gets_wrong():
    phrases = "differ in size", "same buffer", "reorder", "on device 0", "belongs to device 0"
    for error, result, phrase in zip(
        fresh(refused_forms, HCCL4PY_CHIP="950"), (1, 1, 1, 1, 15), phrases, strict=True
    ):
        assert_error(error, result, phrase)
