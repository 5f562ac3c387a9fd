"""`hccl4py info`: which back end is used, why, and what it offers."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Callable
from pathlib import Path

from .. import _backend, _core, _devices
from .._bootstrap import addresses
from .._bootstrap.variables import first_set, text
from .._errors import HcclError
from .._words import printable

_VARIABLE_PREFIXES = ("HCCL", "ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME", "ASCEND_RT_VISIBLE")
_VERSION_FILES = (
    "share/info/hccl/version.info",
    "hccl/version.info",
    "ascend_toolkit_install.info",
    "*-linux/ascend_toolkit_install.info",
)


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


def _cann_version() -> str:
    """Return what the packages say of themselves, in the root that has the loaded library."""
    library = Path(_backend.mapped_path(("libhccl.so",)) or "/")
    for root in list(library.parents)[1:3]:  # lib64 may lie in a folder for the architecture.
        for name in _VERSION_FILES:
            for file in root.glob(name):
                fields = file.read_text(errors="replace")
                if found := re.search(r"^version=(\S+)", fields, re.IGNORECASE | re.MULTILINE):
                    return f"{printable(found[1])}, according to {file}"
    return "unknown, since there is no version file beside libhccl.so"


def _interface() -> str:
    if variable := first_set("HCCL_IF_IP", "HCCL_SOCKET_IFNAME"):
        return f"{_core.host_interface()}, chosen by {variable}"
    if _backend.load().is_engine:
        return (
            "between machines, the one on the route to rank 0; HCCL_SOCKET_IFNAME chooses another"
        )
    return f"{_core.host_interface()}, the first by name; HCCL_SOCKET_IFNAME chooses another"


def _ports(variable: str, default: str) -> str:
    ports = text(variable)
    return (
        f"{'any that is free' if ports == 'auto' else ports}, by {variable}" if ports else default
    )


def _host_ports() -> str:
    _core.host_interface()  # It refuses a malformed variable.
    if base := text("HCCL_IF_BASE_PORT"):
        default = f"{base} to {int(base) + 31}, by HCCL_IF_BASE_PORT"
    else:
        default = "any that is free" if _backend.load().is_engine else "60000 to 60031"
    return _ports("HCCL_HOST_SOCKET_PORT_RANGE", default)


def _init_port() -> str:
    if first_set("HCCL4PY_PORT", "MASTER_PORT"):
        return f"{addresses.init_port('MASTER_PORT')} on rank 0's machine, except under torchrun"
    return "MASTER_PORT + 1 on rank 0's machine, except under torchrun"


def _monitor(has_network: bool) -> str:
    if not _backend.load().monitors:
        return "off, by HCCL4PY_MONITOR"
    if not has_network:
        return "on, but only for jobs on one machine, since the network module was not built"
    return "on; between machines it uses ports that the kernel chooses"


def show() -> int:
    """Print all that can be found out, and return 1 if a job could not start."""
    failures = []

    def line(label: str, value: Callable[[], object]) -> bool:
        try:
            print(f"{label:16}{value()}")
        except HcclError as error:
            print(f"{label:16}unavailable: {error.explanation or error}")
            failures.append(label)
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
    if not loaded.is_engine:
        line("CANN", _cann_version)
    line("capability", _core.get_comm_config_capability)
    line("chip", describe_chip)
    line("devices", _core.device_count)
    line("missing symbols", lambda: ", ".join(loaded.missing_symbols) or "none")
    line("interface", _interface)
    line("host ports", _host_ports)
    line("init() port", _init_port)
    has_network = Path(_backend.ENGINE_PATH).with_name("libhccl4py_network.so").exists()
    if loaded.is_engine:
        absent = "not built, so jobs cannot span machines"
        line("network module", lambda: "built" if has_network else absent)
    else:
        line("NPU ports", lambda: _ports("HCCL_NPU_SOCKET_PORT_RANGE", "16666"))
        line("monitor", lambda: _monitor(has_network))
    return 1 if set(failures) - {"capability"} else 0  # Old releases lack that call.
