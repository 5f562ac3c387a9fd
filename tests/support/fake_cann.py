"""Builds a CANN root from doubles/fake_cann.c, for each release, and talks to it once loaded."""

import ctypes
import os
from typing import NamedTuple

import hccl4py
from harness import TESTS, output_of

HANDLE = 0xFEDC000012345678


class Release(NamedTuple):
    name: str
    capability: int | None
    has_v: bool = True
    has_hcomm: bool = True
    runtime: str = "acl_rt"
    has_own_barrier: bool = False


RELEASES = [
    Release("8.0.RC2, config 1", None, False, False, "ascendcl"),
    Release("8.0.RC3, config 2", 3, False, False, "ascendcl"),
    Release("8.1, config 4", 4, True, False, "ascendcl"),
    Release("8.2, config 5", 5, True, False, "ascendcl"),
    Release("8.3, config 6", 7, True, False, "ascendcl"),
    Release("8.5 pre-release, config 7", 8, runtime="ascendcl"),
    Release("8.5.0, config 8", 11, runtime="ascendcl"),
    Release("9.0, config 9 and 10", 12),
    Release("9.1 on 950, config 10", 10, has_own_barrier=True),
    Release("9.2, config 11", 12, has_own_barrier=True),
]
LATEST = RELEASES[-1]


def build(root, release):
    """Return the environment that selects it."""
    directory = root / "lib64"
    directory.mkdir(parents=True)
    flags = [f"-DCAPABILITY={release.capability}"] * (release.capability is not None)
    flags += ["-DHAS_V"] * release.has_v + ["-DHAS_VC"] * release.has_hcomm
    flags += ["-DHAS_CALLBACKS"] * (release == LATEST)

    def compile_library(name, parts, *needs):
        output_of(
            "cc",
            "-shared",
            "-fPIC",
            "-Wall",
            "-Werror",
            *flags,
            *(f"-D{part}" for part in parts),
            TESTS / "support/doubles/fake_cann.c",
            "-o",
            directory / f"lib{name}.so",
            f"-Wl,-soname,lib{name}.so,--no-as-needed,-rpath,$ORIGIN",
            f"-L{directory}",
            *(f"-l{need}" for need in needs),
        )

    compile_library(release.runtime, ["RUNTIME"])
    if release.has_hcomm:
        compile_library("hcomm", ["COMMUNICATORS", "BARRIER"], release.runtime)
        compile_library(
            "hccl", ["OPERATORS", *["BARRIER"] * release.has_own_barrier], "hcomm", release.runtime
        )
    else:
        compile_library("hccl", ["OPERATORS", "COMMUNICATORS", "BARRIER"], release.runtime)
    return {"ASCEND_HOME_PATH": str(root), "HCCL4PY_BACKEND": ""}


class Controls:
    """The stand-in's knobs and records."""

    def __init__(self, root=None):
        self._library = ctypes.CDLL(f"{root or os.environ['ASCEND_HOME_PATH']}/lib64/libhccl.so")

    def set(self, **knobs):
        for name, value in knobs.items():
            ctypes.c_uint32.in_dll(self._library, f"fake_{name}").value = value

    def take_calls(self):
        log = (ctypes.c_char * (1 << 16)).in_dll(self._library, "fake_log")
        lines, log.value = log.value.decode().splitlines(), b""
        return [(name, *map(int, values)) for name, *values in map(str.split, lines)]

    def config(self):
        return (ctypes.c_char * 4096).in_dll(self._library, "fake_config").raw


# Each argument differs from the others, and fills its whole width.
SEND, RECV, STREAM = 0xFFFF800000001000, 0x8000000000002000, 0xABCD000000003000
BIG, BIGGER, ROOT = (1 << 40) + 1, (1 << 63) + 2, 0xFFFFFFF3
COUNTS, DISPLS = [BIG + 10, BIGGER + 11], [BIG + 12, BIGGER + 13]
OPERATOR_CALLS = {
    "all_reduce": ("HcclAllReduce", SEND, RECV, BIG, 11, 3),
    "reduce": ("HcclReduce", SEND, RECV, BIG, 11, 3, ROOT),
    "broadcast": ("HcclBroadcast", SEND, BIG, 11, ROOT),
    "all_gather": ("HcclAllGather", SEND, RECV, BIG, 11),
    "all_gather_v": ("HcclAllGatherV", SEND, BIG, RECV, COUNTS, DISPLS, 11),
    "scatter": ("HcclScatter", SEND, RECV, BIG, 11, ROOT),
    "reduce_scatter": ("HcclReduceScatter", SEND, RECV, BIG, 11, 3),
    "reduce_scatter_v": ("HcclReduceScatterV", SEND, COUNTS, DISPLS, RECV, BIG, 11, 3),
    "all_to_all": ("HcclAlltoAll", SEND, BIG, 11, RECV, BIGGER, 10),
    "all_to_all_v": ("HcclAlltoAllV", SEND, COUNTS, DISPLS, 11, RECV, [5, 6], [7, 8], 10),
    "all_to_all_vc": ("HcclAlltoAllVC", SEND, [COUNTS, DISPLS], 11, RECV, 10),
    "send": ("HcclSend", SEND, BIG, 11, ROOT),
    "recv": ("HcclRecv", RECV, BIG, 11, ROOT),
    "batch_send_recv": ("HcclBatchSendRecv", [(0, SEND, BIG, 11, ROOT), (1, RECV, BIGGER, 10, 9)]),
    "barrier": ("HcclBarrier",),
}


def call_operator(name, comm=HANDLE, stream=STREAM):
    _, *arguments = OPERATOR_CALLS[name]
    if name == "batch_send_recv":
        arguments = [[hccl4py.HcclSendRecvItem(*item) for item in arguments[0]]]
    return getattr(hccl4py, name)(comm, *arguments, stream)
