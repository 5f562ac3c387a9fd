"""Loading the real torch_npu on the stand-in libraries, in place of CANN's."""

from __future__ import annotations

import ctypes
import importlib.metadata
import os
import sys
from collections.abc import Callable

from .._backend import NPU_ROOT

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
# Each comes after those that it needs.
_LIBRARIES = "acl_rt ascendcl hccl hcomm acl_op_compiler acl_tdt_channel ge_runner graph opapi"


def environment(chip: str) -> dict[str, str]:
    """Return the variables that make a process and its children rehearse a chip."""
    inherited = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    return {
        "HCCL4PY_REHEARSE": "1",
        "HCCL4PY_CHIP": chip,
        "HCCL4PY_BACKEND": "host",
        "ASCEND_HOME_PATH": NPU_ROOT,
        "ASCEND_TOOLKIT_HOME": NPU_ROOT,
        "ASCEND_OPP_PATH": os.path.join(NPU_ROOT, "opp"),
        "ASCEND_CUSTOM_OPP_PATH": "",
        "LD_LIBRARY_PATH": ":".join(dict.fromkeys(filter(None, [f"{NPU_ROOT}/lib64", *inherited]))),
        # torch_npu would launch from a thread of its own, in another order than our kernels'.
        "TASK_QUEUE_ENABLE": "0",
    }


def load_torch_npu(load: Callable[[], None]) -> None:
    """Import torch_npu by calling `load`, and then replace its kernels."""
    # A launch script may have sourced CANN's set_env.sh after the variables were set. So they are
    # set again, and the stand-ins are loaded first: a loaded library wins over any search path.
    os.environ.update(environment(os.environ.get("HCCL4PY_CHIP") or "a2"))
    _check_torch()
    libraries = {name: ctypes.CDLL(f"{NPU_ROOT}/lib64/lib{name}.so") for name in _LIBRARIES.split()}
    load()

    from . import below_dispatcher, registration

    below_dispatcher.install(libraries["ascendcl"], libraries["opapi"])
    registration.install()


def _check_torch() -> None:
    """Exit unless torch suits torch_npu. SystemExit passes torch's autoloader with no traceback."""
    # Otherwise torch would load torch_npu, which is being imported already.
    autoload, os.environ[_AUTOLOAD] = os.environ.get(_AUTOLOAD, "1"), "0"
    import torch

    os.environ[_AUTOLOAD] = autoload
    release = importlib.metadata.version("torch_npu")
    wanted = release.split(".")[:2]
    is_recent = tuple(map(int, wanted)) >= (2, 13)
    is_for_cpu = not (torch.version.cuda or torch.version.hip)
    if is_recent and is_for_cpu and torch.__version__.split(".")[:2] == wanted:
        return
    version = ".".join(release.split(".")[:3]) if is_recent else "2.13.0"
    sys.exit(
        f"hccl4py: rehearsal needs torch-npu 2.13 or later, and a CPU build of the same release of "
        f"torch, but this Python has torch-npu {release} and torch {torch.__version__}. Run:\n"
        f"  pip install torch=={version} --index-url https://download.pytorch.org/whl/cpu\n"
        f"  pip install torch-npu=={release if is_recent else version} pyyaml"
    )
