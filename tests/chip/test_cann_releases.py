"""The cann back end, against stand-ins for each release of Huawei's libraries."""

import contextlib
import ctypes
import os
import struct
import sys
import threading

import pytest

import fake_cann
import hccl4py
from codes import ACL_ERROR_REPEAT_INITIALIZE, NOT_SUPPORT, TIMEOUT, UNAVAIL
from fake_cann import HANDLE, LATEST, OPERATOR_CALLS, RELEASES, STREAM, Controls, call_operator
from harness import COMMAND, assert_error, failure_of, fresh, output_of, run
from hccl4py import acl

UNSET = 0xFFFFFFFF
# Name: offset, format, value when not set, a value to try, and the least capability that keeps it.
FIELDS = {
    "hcclBufferSize": (24, "I", UNSET, 77, 0),
    "hcclDeterministic": (28, "I", UNSET, 1, 0),
    "hcclCommName": (32, "128s", b"", "n" * 127, 3),
    "hcclUdi": (160, "128s", b"", "u" * 127, 3),
    "hcclOpExpansionMode": (288, "I", 0, 3, 4),
    "hcclRdmaTrafficClass": (292, "I", UNSET, 132, 5),
    "hcclRdmaServiceLevel": (296, "I", UNSET, 4, 5),
    "hcclWorldRankID": (300, "I", 0, 0xFFFFFFF1, 6),
    "hcclJobID": (304, "Q", 0, (1 << 63) + 5, 7),
    "aclGraphZeroCopyEnable": (312, "B", 0, 1, 8),
    "hcclExecTimeOut": (316, "i", -1, 0, 9),
    "hcclAlgo": (320, "1600s", b"", "a" * 1599, 10),
    "hcclRetryEnable": (1920, "50s", b"", "e" * 49, 11),
    "hcclRetryParams": (1970, "128s", b"", "p" * 127, 11),
    "hcclBufferName": (2098, "128s", b"", "b" * 127, 12),
    "hcclQos": (2228, "I", UNSET, 6, 10),
    "hcclSymWinMaxMemSizePerRank": (2232, "Q", 16, (1 << 40) + 3, 10),
    "hcclChannelSqDepth": (2240, "I", UNSET, 64, 10),
    "hcclChannelScqDepth": (2244, "I", 0, 128, 10),  # Padding, in the versions without it.
}


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.name)
def installed(request, tmp_path_factory):
    return request.param, fake_cann.build(tmp_path_factory.mktemp("cann"), request.param)


def flatten(values):
    return [
        leaf
        for value in values
        for leaf in (flatten(value) if isinstance(value, list | tuple) else [value])
    ]


def every_call(release):
    controls = Controls()
    assert hccl4py.backend() == "cann"
    acl.set_device(1)
    acl.set_device(1)
    assert controls.take_calls() == [("aclInit", 0), ("aclrtSetDevice", 1), ("aclrtSetDevice", 1)]

    absent = {"all_gather_v", "reduce_scatter_v"} if not release.has_v else set()
    absent |= {"all_to_all_vc"} if not release.has_hcomm else set()
    for name, (function, *arguments) in OPERATOR_CALLS.items():
        if name in absent:
            assert_error(failure_of(call_operator, name), NOT_SUPPORT, f"no symbol {function}")
            continue
        call_operator(name)
        count = [2] * (name == "batch_send_recv")
        assert controls.take_calls() == [(function, *flatten(arguments), *count, HANDLE, STREAM)]

    info = hccl4py.get_root_info()
    assert bytes(info) == bytes(i * 7 % 256 for i in range(4108))
    comm = hccl4py.init_rank_config(0xFFFFFFF0, info, 0xFFFFFFEE)
    hccl4py.init_cluster_config("é.json", 0xFFFFFFEE)
    assert [each.value for each in (comm, *hccl4py.init_all([5, 3]))] == [HANDLE] * 3
    assert hccl4py.get_comm_name(comm) == "n" * 128
    assert (
        hccl4py.get_rank_size(comm),
        hccl4py.get_rank_id(comm),
        hccl4py.get_error_string(4),
    ) == (2, 1, "internal error")
    hccl4py.destroy_comm(comm)
    assert controls.take_calls() == [
        ("HcclGetRootInfo", 0),
        ("HcclCommInitRootInfo", 0xFFFFFFF0, 4107 * 7 % 256, 0xFFFFFFEE),
        ("HcclCommInitClusterInfo", 7, 0xFFFFFFEE),
        ("HcclCommInitAll", 2, 5, 3),
        ("HcclGetCommName", HANDLE),
        ("HcclCommDestroy", HANDLE),
    ]

    if release.capability is None:
        assert_error(
            failure_of(hccl4py.get_comm_config_capability),
            NOT_SUPPORT,
            "HcclGetCommConfigCapability",
        )
        assert_error(
            failure_of(hccl4py.create_sub_comm_config, HANDLE, [1, 0], 1, 0),
            NOT_SUPPORT,
            "HcclCreateSubCommConfig",
        )
    else:
        hccl4py.create_sub_comm_config(HANDLE, [0xFFFFFFF1, 4], 1 << 63, 1)
        assert controls.take_calls() == [
            ("HcclCreateSubCommConfig", HANDLE, 2, 0xFFFFFFF1, 4, 1 << 63, 1)
        ]

    host = ctypes.create_string_buffer(9)
    assert acl.malloc(1 << 40) == acl.create_stream() == HANDLE
    acl.copy_to_device(HANDLE, host)
    acl.copy_to_host(host, HANDLE)
    acl.synchronize_stream(STREAM)
    acl.free(HANDLE)
    at = ctypes.addressof(host)
    assert controls.take_calls() == [
        ("aclrtMalloc", 1 << 40, 0),
        ("aclrtCreateStream", 0),
        ("aclrtMemcpy", HANDLE, 9, at, 9, 1),
        ("aclrtMemcpy", at, 9, HANDLE, 9, 2),
        ("aclrtSynchronizeStreamWithTimeout", STREAM, 1),
        ("aclrtFree", HANDLE),
    ]

    for float8 in range(14, 18):
        if (release.capability or 0) >= 9:
            hccl4py.send(HANDLE, 1, 1, float8, 0, STREAM)
        else:
            assert_error(
                failure_of(hccl4py.send, HANDLE, 1, 1, float8, 0, STREAM),
                NOT_SUPPORT,
                "8-bit float",
            )
            items = [hccl4py.HcclSendRecvItem(0, 1, 1, float8, 0)] * 2
            assert_error(
                failure_of(hccl4py.batch_send_recv, HANDLE, items, STREAM),
                NOT_SUPPORT,
                "8-bit float",
            )
    return len(controls.take_calls())


def test_every_argument_arrives_in_its_place_and_width(installed):
    release, environment = installed
    assert fresh(every_call, release, **environment) == (4 if (release.capability or 0) >= 9 else 0)


def management_calls():
    controls = Controls()
    hccl4py.backend()
    address, size = fake_cann.SEND, fake_cann.BIGGER
    for name, arguments, recorded, result in [
        ("set_config", (0xFFFFFFF0, 2), None, 0),
        ("get_config", (1,), None, -7),
        ("group_start", (), (0,), 0),
        ("group_status_get", (), (0,), True),
        ("group_end", (), (0,), 0),
        ("comm_suspend", (HANDLE,), None, 0),
        ("comm_resume", (HANDLE,), None, 0),
        ("comm_get_status", ("é",), (2,), 254),
        ("comm_working_dev_nic_set", (HANDLE, [9, 4], [True, False]), (HANDLE, 9, 4, 1, 0, 2), 0),
        ("config_get_info", (HANDLE, 0), (HANDLE, 0, 4), 0x61616161),
        ("config_get_info", (HANDLE, 1), (HANDLE, 1, 1600), "a" * 1600),
        ("config_get_info", (HANDLE, 4), (HANDLE, 4, 128), "a" * 128),
        ("group_enqueue_op", (HANDLE, address, STREAM, size), None, 0),
        ("comm_set_memory_range", (HANDLE, address, size, size + 1, size + 2), None, 0),
        ("comm_unset_memory_range", (HANDLE, address), None, 0),
        ("comm_activate_comm_memory", (HANDLE, address, size, size + 1, STREAM, size + 2), None, 0),
        ("comm_deactivate_comm_memory", (HANDLE, address), None, 0),
        ("comm_sym_win_register", (HANDLE, address, size, 0xFFFFFFF1), None, HANDLE),
        ("comm_sym_win_deregister", (STREAM,), None, 0),
        ("comm_sym_win_get", (HANDLE, address, size), None, (HANDLE, size)),
    ]:
        assert getattr(hccl4py, name)(*arguments) == result, name
        symbol = "Hccl" + name.title().replace("_", "")
        assert controls.take_calls() == [(symbol, *(recorded or arguments))]
    assert hccl4py.comm_get_handle_with_name("abc").value == HANDLE
    acl.set_device(0)
    hccl4py.init_rank_scalable(7, [bytes(4108), hccl4py.get_root_info_scalable()], 5, None, 3)
    assert controls.take_calls()[-1] == ("HcclCommInitRootInfoScalable", 7, 2, 9, 5, 3)
    heard = []
    hccl4py.comm_reg_comm_state_callback("mine", lambda *event: heard.append(event))
    return heard


def test_the_rest_of_hccl_comm_h_arrives_in_its_place_and_width(tmp_path):
    assert fresh(management_calls, **fake_cann.build(tmp_path / "new", LATEST)) == [(HANDLE, 3)]
    older = fake_cann.build(tmp_path / "old", fake_cann.RELEASES[-2])
    assert fresh(hccl4py.comm_get_status, "name", **older) == 254


def retry_an_init():
    controls = Controls()
    controls.set(init_blocks=True)
    assert_error(failure_of(hccl4py.Communicator, 2, bytes(4108), 0, timeout=0.05), TIMEOUT)
    threading.Timer(0.5, controls.set, kwargs={"init_blocks": False}).start()
    hccl4py.Communicator(2, bytes(4108), 0).close()


def test_a_retried_init_does_not_overlap_the_abandoned_one(tmp_path):
    fresh(retry_an_init, **fake_cann.build(tmp_path, LATEST))


def expected_image(capability, values, real_defaults):
    image = bytearray(4096)
    if (capability or 0) <= 4:
        values = real_defaults | values
    for name, (offset, layout, unset, *_) in FIELDS.items():
        value = values.get(name, unset)
        struct.pack_into(
            f"<{layout}", image, offset, value.encode() if isinstance(value, str) else value
        )
    size, version = (32, 1) if capability is None else (328, 6) if capability <= 8 else (2248, 11)
    version += "hcclChannelScqDepth" in values
    if size == 328:
        if image[312]:
            image[324], version = 1, 7
        image[312:324] = b"\xff" * 12
    struct.pack_into("<QIIQ", image, 0, size, 0xF0F0F0F0, version, 0)
    return bytes(image)


def every_field(capability):
    controls = Controls()
    acl.set_device(0)
    kept = []
    for variables, real_defaults in [
        ({}, {"hcclBufferSize": 200, "hcclDeterministic": 0}),
        (
            {"HCCL_BUFFSIZE": "512", "HCCL_DETERMINISTIC": "True"},
            {"hcclBufferSize": 512, "hcclDeterministic": 1},
        ),
    ]:
        os.environ.update(variables)
        kept.clear()
        for name, (offset, _, _, value, least) in FIELDS.items():
            config = hccl4py.config_init(**{name: value})
            if (capability or 0) < least or (capability == 11 and offset > 2104):
                assert_error(
                    failure_of(hccl4py.init_rank_config, 2, bytes(4108), 0, config),
                    NOT_SUPPORT,
                    name,
                )
                continue
            hccl4py.init_rank_config(2, bytes(4108), 1, config)
            assert controls.take_calls()[-1] == ("HcclCommInitRootInfoConfig", 2, 0, 1, 0)
            assert controls.config() == expected_image(capability, {name: value}, real_defaults), (
                name
            )
            kept.append(name)
    if capability is not None:
        values = {name: FIELDS[name][3] for name in kept}
        hccl4py.init_cluster_config("t.json", 0, hccl4py.config_init(**values))
        assert controls.config() == expected_image(capability, values, real_defaults)
        hccl4py.create_sub_comm_config(HANDLE, [0, 1], 1, 0)
        assert controls.config() == expected_image(capability, {}, real_defaults)
    return len(kept)


def test_each_config_image_is_right_byte_for_byte(installed):
    release, environment = installed
    kept = {None: 2, 3: 4, 4: 5, 5: 7, 7: 9, 8: 10, 10: 16, 11: 14, 12: 19}[release.capability]
    assert fresh(every_field, release.capability, **environment) == kept


def exec_limits():
    controls, limits = Controls(), []
    config = hccl4py.config_init(hcclBufferSize=5)
    for variable, timeout in [
        ("", 1000),
        ("", 1100),
        ("", 2000),
        ("0", 1100),
        ("5000", 1100),
        ("60", 1100),
    ]:
        os.environ["HCCL_EXEC_TIMEOUT"] = variable
        with hccl4py.Communicator(2, bytes(4108), 0, timeout=timeout, config=config):
            limits += struct.unpack_from("i", controls.config(), FIELDS["hcclExecTimeOut"][0])
    return limits


def test_a_long_timeout_raises_the_librarys_limit_and_never_lowers_it(tmp_path):
    assert fresh(exec_limits, **fake_cann.build(tmp_path, LATEST)) == [-1, 1836, 2010, -1, -1, 1110]


def beside_another_user(loaded_root):
    controls = Controls(loaded_root)
    controls.set(init_result=ACL_ERROR_REPEAT_INITIALIZE)
    with hccl4py.Communicator(2, bytes(4108), 0):
        pass
    return [name for name, *_ in controls.take_calls() if not name.startswith("aclrt")]


def test_it_shares_the_loaded_copy_and_leaves_its_runtime_running(tmp_path):
    fake_cann.build(tmp_path / "loaded", LATEST)
    environment = fake_cann.build(tmp_path / "other", LATEST)
    assert fresh(beside_another_user, tmp_path / "loaded", **environment) == [
        "aclInit",
        "HcclCommInitRootInfo",
        "HcclGetCommName",
        "HcclCommDestroy",
    ]


def chosen(**variables):
    return fresh(try_backend, **{"HCCL4PY_BACKEND": "", **variables})


def try_backend():
    with contextlib.suppress(hccl4py.HcclError):
        return hccl4py.backend()
    # It must not fall back later.
    error = failure_of(hccl4py.backend)
    assert failure_of(hccl4py.get_root_info).result == error.result
    return error


def test_the_choice_of_back_end(tmp_path):
    fake_cann.build(tmp_path, LATEST)
    assert chosen(ASCEND_HOME_PATH=str(tmp_path)) == "cann"
    assert chosen(ASCEND_TOOLKIT_HOME=str(tmp_path)) == "cann"
    assert chosen(LD_LIBRARY_PATH=str(tmp_path / "lib64")) == "cann"
    assert chosen(ASCEND_HOME_PATH=str(tmp_path), HCCL4PY_BACKEND="host") == "host"
    assert_error(chosen(HCCL4PY_BACKEND="gpu"), UNAVAIL, "HCCL4PY_BACKEND", "'gpu'")
    assert_error(chosen(HCCL4PY_BACKEND="host", HCCL4PY_CHIP="a4"), UNAVAIL, "HCCL4PY_CHIP", "a4")


def test_a_broken_install_names_the_cause_and_the_remedies(tmp_path):
    environment = fake_cann.build(tmp_path, LATEST)
    (tmp_path / "lib64/libhcomm.so").unlink()
    remedies = ("set_env.sh", "package of operators", "HCCL4PY_BACKEND=host")
    assert_error(
        chosen(**environment), UNAVAIL, "libhcomm.so", "ASCEND_HOME_PATH is set", *remedies
    )
    assert_error(chosen(LD_LIBRARY_PATH=str(tmp_path / "lib64")), UNAVAIL, "libhcomm.so", *remedies)
    assert_error(chosen(ASCEND_HOME_PATH=str(tmp_path / "typo")), UNAVAIL, "typo/lib64", *remedies)
    info = run(*COMMAND, "info", **environment)
    assert info.returncode == 1
    assert "because ASCEND_HOME_PATH is set" in info.stdout
    assert "libhcomm.so" in info.stdout


def test_the_choice_does_not_depend_on_the_loaders_language():
    code = """if True:
        import ctypes, hccl4py._backend as backend
        def refuse(name):
            raise OSError(f"{name}: 无法打开共享对象文件")
        ctypes.CDLL = refuse
        print(backend.choose()[0])
    """
    assert run(sys.executable, "-c", code, HCCL4PY_BACKEND="").stdout == "host\n"


def test_an_npu_without_cann_is_an_error():
    code = "import os, hccl4py; os.listdir = lambda path: ['null', 'davinci3']; hccl4py.backend()"
    done = run(sys.executable, "-c", code, HCCL4PY_BACKEND="")
    assert "HcclResult=7" in done.stderr
    assert "/dev/davinci3" in done.stderr


def test_info_describes_an_old_release(tmp_path):
    text = output_of(*COMMAND, "info", **fake_cann.build(tmp_path, RELEASES[1]))
    lines = {line[:16].strip(): line[16:] for line in text.splitlines()}
    assert (lines["back end"], lines["capability"], lines["chip"], lines["devices"]) == (
        "cann",
        "3",
        "Ascend910B4 (a2)",
        "2",
    )
    assert "HcclAllGatherV, HcclReduceScatterV, HcclAlltoAllVC" in lines["missing symbols"]
    assert f"{tmp_path}/lib64/libhccl.so" in text
