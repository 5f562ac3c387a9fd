"""What Huawei's newest source adds to its docs, and advice that fits a chip."""

import ctypes
import os
from array import array

import numpy as np
import pytest

import fake_cann
import hccl4py
from codes import INTERNAL, NOT_SUPPORT, PARA, PTR, REMOTE, TIMEOUT, UNAVAIL
from harness import (
    assert_error,
    comm_threads,
    eventually,
    failure_of,
    floats,
    fresh,
    in_threads,
    on,
    resources,
    two_ranks,
)
from hccl4py import acl, types
from hosts import spread_results

FP32 = types.HCCL_DATA_TYPE_FP32


@on("950")
def test_a_scatter_needs_an_input_on_every_rank():
    def body(comm):
        if comm.rank:
            flat = comm.handle, None, acl.malloc(4), 1, FP32, 0, acl.create_stream()
            assert_error(failure_of(hccl4py.scatter, *flat), PTR, "on every rank")
        return comm.scatter(None if comm.rank else array("f", [5, 6]), floats(1))[0]

    assert comm_threads(2, body) == [5, 6]


@on("a2", "950")
def test_a_groups_transfers_need_one_stream():
    with two_ranks() as (comm, _):
        acl.set_device(0)
        hccl4py.group_start()
        hccl4py.send(comm.handle, acl.malloc(4), 1, FP32, 1, acl.create_stream())
        error = failure_of(
            hccl4py.recv, comm.handle, acl.malloc(4), 1, FP32, 1, acl.create_stream()
        )
        hccl4py.group_end()
    assert_error(error, NOT_SUPPORT, "on one stream")


@on("a2", "a3")
def test_an_init_that_fails_in_a_group_raises_though_the_chip_returns_success():
    acl.set_device(0)
    hccl4py.group_start()
    hccl4py.init_rank(2, bytes(4108), 0)
    assert_error(failure_of(hccl4py.group_end), INTERNAL, "made no communicator", "all zeros")


def wide_sums():
    with hccl4py.init() as comm:
        assert comm.all_reduce(0.25) == 0.5
        assert comm.all_gather(np.ones(1)).size == 2
        return [failure_of(comm.all_reduce, np.ones(1, kind)) for kind in ("f8", "i8", "u8")]


def test_ascend_950_reduces_wide_types_within_one_server_only(hosts):
    for error in spread_results(hosts, (0, 1), wide_sums, HCCL4PY_CHIP="950")[0]:
        assert_error(error, NOT_SUPPORT, "64", "within one server only")


def phases_seen():
    phases = []
    hccl4py.comm_reg_comm_state_callback("mine", lambda _, phase: phases.append(phase))
    hccl4py.init().close()
    return phases


def test_only_ascend_950_calls_a_state_callback(capfd):
    assert [fresh(phases_seen, HCCL4PY_CHIP=chip) for chip in ("a3", "950")] == [[], [0, 1]]
    assert capfd.readouterr().err.count("never calls it") == 1


def test_a_scalable_init_works_and_leaves_no_server():
    acl.set_device(0)
    threads = resources()[0]
    roots = [hccl4py.get_root_info_scalable() for _ in range(2)]
    config = hccl4py.config_init(hcclUdi="label", hcclChannelScqDepth=64)

    def body(rank):
        handle = hccl4py.init_rank_scalable(3, roots, rank, config)
        assert hccl4py.config_get_info(handle, types.HCCL_CONFIG_TYPE_UDI) == "label"
        with hccl4py.Communicator.from_handle(handle) as comm:
            total = comm.all_reduce(rank)
        hccl4py.destroy_comm(handle)
        return total

    assert in_threads(3, body) == [3] * 3
    eventually(lambda: resources()[0] <= threads)
    assert_error(failure_of(hccl4py.init_rank_scalable, 1, roots, 0), PARA, "2 root infos")


@on("a2")
def test_the_variables_of_links_within_a_server():
    refused = [(None, "0"), ("0", None), ("1", "1"), ("2", "0")]
    for pair in [*refused, ("1", "0"), ("0", "1"), ("0", "0"), (None, "1"), ("1", None)]:
        for link, value in zip(("PCIE", "ROCE"), pair, strict=True):
            os.environ[f"HCCL_INTRA_{link}_ENABLE"] = value or ""
        if pair in refused:
            assert_error(failure_of(hccl4py.init), PARA, "HCCL_INTRA_PCIE_ENABLE")
        else:
            hccl4py.init().close()


def test_the_time_out_of_a_call_may_have_two_decimals(monkeypatch):
    monkeypatch.setenv("HCCL_EXEC_TIMEOUT", "0.25")
    with two_ranks() as (comm, _):
        assert_error(failure_of(comm.barrier), TIMEOUT, "HCCL_EXEC_TIMEOUT=0.25 s")
    monkeypatch.setenv("HCCL_EXEC_TIMEOUT", "0.125")
    assert_error(failure_of(hccl4py.init), PARA, "two decimals")


class Exported(ctypes.Structure):
    """A DLManagedTensorVersioned of four float32."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("unused", ctypes.c_uint64 * 3),
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("axes", ctypes.c_int32),
        ("type", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("rest", ctypes.c_uint64 * 2),
    )

    def __init__(self, major, device_type, address):
        shape = ctypes.pointer(ctypes.c_int64(4))
        super().__init__((major, 0), (), address, (device_type, 0), 1, (2, 32, 1, 0), shape)


class Producer:
    def __init__(self, *facts):
        self.tensor = Exported(*facts)

    def __dlpack__(self, **_):
        shape = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        new = ctypes.PYFUNCTYPE(*shape)(("PyCapsule_New", ctypes.pythonapi))
        return new(ctypes.addressof(self.tensor), b"dltensor_versioned", None)


@on("a2")
def test_dlpacks_own_type_for_ascend_and_its_version():
    with hccl4py.init() as comm:
        x, out, stream = comm.empty(4, "f"), comm.empty(4, "f"), acl.create_stream()
        x.copy_from(floats(4) * 7)
        comm.all_reduce(Producer(1, 21, x.address), out, stream=stream).wait()
        assert list(out.to_numpy()) == [7] * 4
        with pytest.raises(ValueError, match="DLPack version 2"):
            comm.all_reduce(Producer(2, 21, x.address), stream=stream)


@on("a2", PADDLE_TRAINER_ID="0", PADDLE_TRAINERS_NUM="1", PADDLE_LOCAL_RANK="0")
def test_paddle_chooses_the_npu():
    os.environ["FLAGS_selected_npus"] = "5"  # noqa: SIM112
    with hccl4py.init() as comm:
        assert comm.device == 5


def test_a_setting_that_comes_too_late_is_refused(monkeypatch):
    hccl4py.init().close()
    monkeypatch.setenv("HCCL4PY_CHIP", "a2")
    assert_error(failure_of(hccl4py.init), PARA, "HCCL4PY_CHIP is a2", "before the first call")
    monkeypatch.setenv("HCCL4PY_BACKEND", "cann")
    assert_error(failure_of(hccl4py.init), UNAVAIL, "already loaded host")


@on("", "a2")
def test_shrink_is_advised_only_where_it_works():
    with two_ranks() as (comm, peer):
        peer.close()
        error = failure_of(comm.barrier)
    assert error.result == REMOTE
    assert ("shrink()" in str(error)) == ("HCCL4PY_CHIP" not in os.environ)


def test_an_explanation_that_names_its_remedy_gets_no_more_advice():
    with two_ranks() as (comm, _):
        comm.close()
        errors = [failure_of(comm.barrier), failure_of(hccl4py.init_rank, 0, bytes(4108), 0)]
    assert not any("Next:" in str(error) for error in errors)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("Communication_Error_Bind_IP_Port(EI0019): 60000 is bound", "PORT_RANGE=auto"),
        ("EJ0003: [PID: 7] Failed to bind the IP port", "HCCL_NPU_SOCKET_PORT_RANGE=auto"),
        ("EI0014: bad device_ip\nEI0002: and so a time-out", "check-table --chip"),
        ("EI9999: Inner Error!", "see the CANN log"),
    ],
)
def test_a_code_of_canns_gets_its_cure(words, advice):
    assert advice in str(hccl4py.HcclError(INTERNAL, "HcclAllReduce", words)).partition("Next:")[2]


def backend_and_chip():
    return hccl4py.backend(), acl.soc_name()


def test_what_programs_for_the_ctypes_package_need(tmp_path):
    from hccl4py.comm import init_rank_config
    from hccl4py.ops import all_to_all_vc

    assert (init_rank_config, all_to_all_vc) == (hccl4py.init_rank_config, hccl4py.all_to_all_vc)
    assert set(hccl4py.ops.__all__) == fake_cann.OPERATOR_CALLS.keys() - {"barrier"}
    assert len(hccl4py.comm.__all__) == 5
    fake_cann.build(tmp_path, fake_cann.LATEST)
    for path in ("lib64/libhccl.so", "lib64"):
        variables = {"HCCL4PY_LIB_PATH": str(tmp_path / path), "HCCL4PY_BACKEND": ""}
        assert fresh(backend_and_chip, **variables) == ("cann", "Ascend910B4")
    error = fresh(failure_of, hccl4py.backend, **variables | {"HCCL4PY_LIB_PATH": "absent.so"})
    assert_error(error, UNAVAIL, "HCCL4PY_LIB_PATH is set", "absent.so")
