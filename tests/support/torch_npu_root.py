"""A CANN root on which Huawei's torch_npu loads, and runs on the host engine in rehearsal."""

import os
import re
from pathlib import Path

from codes import ACL_ERROR_RT_FEATURE_NOT_SUPPORT
from harness import ROOT, TESTS, output_of
from hccl4py import _backend

# Once installed, torch_npu loads with every `import torch`, so it has a folder of its own.
PACKAGES = ROOT / "build/torch_npu"


def symbols(flag, *libraries):
    return set(re.findall(r" (\w+)$", output_of("nm", "-D", flag, *libraries), re.MULTILINE))


def build(root):
    """Return the environment that selects it."""
    sdk = Path(_backend.SDK_PATH, "lib64")
    for name in ("lib64", "runtime", "compiler", "opp"):
        (root / name).mkdir()
    (root / "lib64/libhccl.so").symlink_to(sdk / "libhccl.so")

    def library(name, source, *flags):
        output_of("cc", "-shared", "-fPIC", source, "-o", root / f"lib64/lib{name}.so", *flags)

    answers = TESTS / "support/doubles/beside_torch_npu.c"
    library("ascendcl", answers, f"-L{sdk}", "-Wl,--no-as-needed", "-lacl_rt")
    # It binds these when it loads, and they are for kernels and profiling.
    needed = symbols("-u", *(PACKAGES / "torch_npu").rglob("*.so"))
    needed -= symbols("--defined-only", *sdk.iterdir(), root / "lib64/libascendcl.so")
    unused = sorted(filter(re.compile("acl(?!nn)|rt[A-Z]|Msprof").match, needed))
    (root / "unused.c").write_text(
        "".join(
            f"int {name}() {{ return {ACL_ERROR_RT_FEATURE_NOT_SUPPORT}; }}\n" for name in unused
        )
    )
    for name in ("ge_runner", "graph", "acl_tdt_channel"):
        library(name, root / "unused.c")
    library("acl_op_compiler", answers)
    return {
        "ASCEND_HOME_PATH": str(root),
        "ASCEND_OPP_PATH": str(root / "opp"),
        "LD_LIBRARY_PATH": f"{root}/lib64:{sdk}",
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PACKAGES)])),
        "HCCL4PY_BACKEND": "",
        "HCCL4PY_CHIP": "a2",
    }
