"""The C SDK."""

import ctypes
import struct
import sys
from pathlib import Path

import pytest

import hccl4py
import tables
from harness import COMMAND, ROOT, TESTS, in_threads, output_of, results, run
from method_suite import every_method

# As in Huawei's Makefiles, which give neither an rpath nor -pthread.
FLAGS = ["-Wall", "-Wextra", "-Werror", "-fPIE", "-pie", "-Wl,-z,now"]


@pytest.fixture(scope="module")
def sdk():
    return Path(output_of(*COMMAND, "sdk").strip())


def build(sdk, source, program, standard, *libraries):
    output_of(
        "c++",
        f"-std={standard}",
        *FLAGS,
        source,
        "-o",
        program,
        f"-I{sdk}/include",
        f"-L{sdk}/lib64",
        *(f"-l{name}" for name in libraries),
    )
    return program


def test_each_header_stands_alone_in_c99_and_cpp11(sdk):
    headers = sorted(sdk.glob("include/*/*.h"))
    assert len(headers) == 9
    for compiler, language, standard in (("cc", "c", "c99"), ("c++", "c++", "c++11")):
        output_of(
            compiler,
            "-x",
            language,
            f"-std={standard}",
            "-Wall",
            "-Werror",
            "-Wno-unused-function",
            "-fsyntax-only",
            *headers,
        )
    output_of(
        "cc", "-xc", "-std=c99", "-pedantic-errors", "-fsyntax-only", sdk / "include/hccl/hccl.h"
    )
    assert not any(path.is_symlink() for path in sdk.rglob("*"))


def test_the_cpp_example(sdk, tmp_path):
    program = build(
        sdk,
        ROOT / "examples/all_reduce.cpp",
        tmp_path / "example",
        "c++14",
        "hccl",
        "ascendcl",
        "pthread",
    )
    for chip, devices in (("", 8), ("a3", 16)):
        assert output_of(program, LD_LIBRARY_PATH=f"{sdk}/lib64", HCCL4PY_CHIP=chip) == "".join(
            f"rank {rank}: {sum(range(devices + 1))}\n" for rank in range(devices)
        )


def test_the_habits_of_huaweis_programs(sdk, tmp_path):
    program = build(
        sdk,
        TESTS / "support/doubles/vendor_habits.cpp",
        tmp_path / "habits",
        "c++11",
        "hccl",
        "acl_rt",
        "msprofiler",
    )
    output_of(program, LD_LIBRARY_PATH=f"{sdk}/lib64")
    for chip in ("", "a2", "950"):
        table = tables.save(
            tmp_path, tables.version_2(2) if chip == "950" else tables.version_1([2])
        )
        variables = {"LD_LIBRARY_PATH": f"{sdk}/lib64", "HCCL4PY_CHIP": chip}
        assert (
            in_threads(
                2,
                lambda rank, table=table, variables=variables: output_of(
                    program, table, rank, **variables
                ),
            )
            == ["4\n4\n"] * 2
        )


@pytest.mark.parametrize("script", ["set_env.sh", "bin/setenv.bash"])
def test_a_refused_program_that_asks_for_no_reason_is_given_it(sdk, script):
    program = "import ctypes; print('retcode:', ctypes.CDLL('libhccl.so').HcclCommSuspend(None))"
    shell = '. "$1"; echo "$ASCEND_HOME_PATH"; "$2" -c "$3"'
    done = run("bash", "-c", shell, "-", sdk / script, sys.executable, program)
    assert done.stdout == f"{sdk}\nretcode: 5\n"
    assert "HcclCommSuspend failed: the host engine does not support" in done.stderr


def test_a_ctypes_client_with_an_old_config_shares_the_engine(sdk):
    library = ctypes.CDLL(f"{sdk}/lib64/libhccl.so")
    library.HcclGetErrorString.restype = ctypes.c_char_p
    assert library.HcclGetErrorString(9999)
    info, comm, part = ctypes.create_string_buffer(4108), ctypes.c_void_p(), ctypes.c_void_p()
    assert (
        library.HcclGetRootInfo(info)
        == library.HcclCommInitRootInfo(1, info, 0, ctypes.byref(comm))
        == 0
    )
    # 328 bytes that declare 312, and are followed by fields that have since moved.
    config = (
        struct.pack("<QIIQII128s", 312, 0xF0F0F0F0, 6, 0, 200, 0, b"old").ljust(312, b"\0")
        + b"\xff" * 12
        + bytes(4)
    )
    ranks = (ctypes.c_uint32 * 1)(0)
    assert (
        library.HcclCreateSubCommConfig(
            ctypes.byref(comm), 1, ranks, 1, 0, config, ctypes.byref(part)
        )
        == 0
    )
    assert hccl4py.get_comm_name(part) == "old"
    assert (
        library.HcclCreateSubCommConfig(
            ctypes.byref(comm), 1, ranks, 1, 0, bytes(328), ctypes.byref(part)
        )
        == 1
    )
    assert library.HcclCommInitRootInfoConfig(1, info, 0, None, ctypes.byref(part)) == 1
    value = ctypes.c_int()
    assert [
        library.HcclSetConfig(0, 3),
        library.HcclSetConfig(0, 1),
        library.HcclGetConfig(0, ctypes.byref(value)),
        value.value,
    ] == [1, 0, 0, 1]
    hccl4py.destroy_comm(part)
    hccl4py.destroy_comm(comm)
    made_here = hccl4py.init_rank_config(1, hccl4py.get_root_info(), 0)
    assert library.HcclCommDestroy(made_here) == 0


@pytest.mark.parametrize("chip", ["a2", "a3", "950"])
def test_selftest_passes_on_cann_pointed_at_the_sdk(sdk, chip):
    variables = {"HCCL4PY_BACKEND": "cann", "ASCEND_HOME_PATH": str(sdk), "HCCL4PY_CHIP": chip}
    text = output_of(*COMMAND, "selftest", "-n", 2, **variables)
    assert text.count("ok, ") == 28
    assert text.endswith("\nPASSED\n")
    for report in (text, output_of(*COMMAND, "info", **variables)):
        assert "hccl4py's own SDK" in report
        assert f"rehearsed on CPUs: HCCL4PY_CHIP={chip}" in report


def test_every_method_on_cann_pointed_at_the_sdk(sdk):
    variables = {"HCCL4PY_BACKEND": "cann", "ASCEND_HOME_PATH": str(sdk), "HCCL4PY_CHIP": "a3"}
    results(3, every_method, (0, 300), **variables)
