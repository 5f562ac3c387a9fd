"""Builds doubles/blind_chip.cpp as a CANN root, and talks to it once loaded."""

import ctypes
import os

from harness import ROOT, TESTS, output_of


def build(root):
    """Return the environment that selects it, but for BLIND_CHIP_FOLDER."""
    library = root / "lib64/libhccl.so"
    library.parent.mkdir(parents=True)
    source = TESTS / "support/doubles/blind_chip.cpp"
    flags = "-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", f"-I{ROOT}/include"
    output_of("c++", *flags, source, "-o", library)
    library.with_name("libascendcl.so").symlink_to(library.name)
    return {"HCCL4PY_LIB_PATH": str(library), "HCCL4PY_BACKEND": "", "HCCL_EXEC_TIMEOUT": "0"}


def number(name):
    """Return `launches` or `is_busy`, whose .value can be read and written."""
    return ctypes.c_uint32.in_dll(ctypes.CDLL(os.environ["HCCL4PY_LIB_PATH"]), f"blind_chip_{name}")
