"""`hccl4py info`: which back end is used, why, and what it offers."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable

from .. import _backend, _core, _devices
from .._errors import HcclError

_VARIABLE_PREFIXES = ("HCCL", "ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME", "ASCEND_RT_VISIBLE")


def describe_backend() -> str:
    """Return the back end's name, with a warning if `cann` is not Huawei's."""
    loaded = _backend.load()
    if loaded.name == "cann" and loaded.is_engine:
        return "cann, but it is hccl4py's own SDK: this is the host engine, and no NPU is used"
    return loaded.name


def describe_chip() -> str:
    """Return the SoC's name, and what it means."""
    soc = _core.soc_name()
    chip = _devices.chip_of(soc)
    if chip == "":
        return f"{soc} (CPUs)"
    if _backend.load().is_engine:
        return f"{soc} (rehearsed on CPUs: HCCL4PY_CHIP={chip})"
    return f"{soc} ({chip or 'not a chip that hccl4py has a support matrix for'})"


def show() -> int:
    """Print all that can be found out, and return 1 if the back end does not load."""

    def line(label: str, value: Callable[[], object]) -> bool:
        try:
            print(f"{label:16}{value()}")
        except HcclError as error:
            print(f"{label:16}unavailable: {error.explanation or error}")
            return False
        return True

    line(
        "hccl4py",
        lambda: f"{_core.__version__}, Python {platform.python_version()}, {platform.machine()}",
    )
    for name, value in sorted(os.environ.items()):
        if name.startswith(_VARIABLE_PREFIXES):
            shown = "(hidden)" if name == "HCCL4PY_SECRET" else repr(value)
            print(f"{'environment':16}{name}={shown}")
    line("chosen", lambda: "{}, because {}".format(*_backend.choose()))
    if not line("back end", describe_backend):
        return 1
    loaded = _backend.load()
    names = ("libhccl.so", "libhcomm.so", "libascendcl.so", "libacl_rt.so", "libhccl4py_engine.so")
    for path in filter(None, (_backend.mapped_path((name,)) for name in names)):
        print(f"{'library':16}{path}")
    line("capability", _core.get_comm_config_capability)
    line("chip", describe_chip)
    line("devices", _core.device_count)
    line("missing symbols", lambda: ", ".join(loaded.missing_symbols) or "none")
    if loaded.is_engine:
        has_module = os.path.exists(
            os.path.join(os.path.dirname(_backend.ENGINE_PATH), "libhccl4py_network.so")
        )
        line(
            "network module",
            lambda: "built" if has_module else "not built, so jobs cannot span machines",
        )
    return 0
