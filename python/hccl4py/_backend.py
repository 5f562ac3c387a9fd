"""Choosing the back end and opening its libraries. Both happen once, on first use."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Literal

from . import _core, _devices
from ._enums import HcclResult
from ._errors import HcclError

if TYPE_CHECKING:
    from ctypes import CDLL

# The compiled parts lie beside the extension module, which an editable install keeps elsewhere.
_COMPILED = os.path.dirname(_core.__file__)
ENGINE_PATH = os.path.join(_COMPILED, "libhccl4py_engine.so")
SDK_PATH = os.path.join(_COMPILED, "sdk")
NPU_ROOT = os.path.join(_COMPILED, "npu_root")

_HCCL_NAMES = ("libhccl.so",)
_ACL_NAMES = ("libascendcl.so", "libacl_rt.so")
_REMEDIES = (
    "To use the NPUs, source CANN's set_env.sh (for example /usr/local/Ascend/cann/set_env.sh), "
    "and check that ASCEND_HOME_PATH is CANN's root and that the driver's libraries are on "
    "LD_LIBRARY_PATH. From CANN 8.5, libhccl.so comes with the chip's package of operators (ops), "
    "which is installed apart from the toolkit. To run on the CPU, set HCCL4PY_BACKEND=host"
)


class Loaded:
    """The back end in use."""

    def __init__(self, name: Literal["cann", "host"], reason: str, libraries: list[CDLL]) -> None:
        self.name = name
        self.reason = reason
        self.libraries = libraries
        self.missing_symbols = _core.attach_library([library._handle for library in libraries])
        self.is_engine = hasattr(libraries[0], "Hccl4pyGetChip")
        self.monitors = _wants_monitor() and not self.is_engine


_loaded: Loaded | None = None
# Held while the back end, or a module that is slow to import, is being loaded. A fork waits for the
# lock, since the child would otherwise wait for ever for the thread that was loading.
loading = threading.RLock()
os.register_at_fork(
    before=loading.acquire, after_in_parent=loading.release, after_in_child=loading.release
)


def backend() -> Literal["cann", "host"]:
    """Return "cann" or "host", choosing and loading the back end if no call has yet.

    Raises HcclError (UNAVAIL) if the back end does not load. CANN never falls back to the CPU.
    """
    return load().name


def load() -> Loaded:
    """Return the back end, loading it the first time."""
    global _loaded
    if _loaded is not None:
        return _loaded
    with loading:
        if _loaded is None:
            name, reason = choose()
            _loaded = Loaded(
                name, reason, _open_cann(reason) if name == "cann" else [open_engine()]
            )
        return _loaded


def choose() -> tuple[Literal["cann", "host"], str]:
    """Return which back end applies, and why."""
    forced = os.environ.get("HCCL4PY_BACKEND", "").strip()
    if forced.lower() == "cann":
        return "cann", "HCCL4PY_BACKEND=cann"
    if forced.lower() == "host":
        return "host", "HCCL4PY_BACKEND=host"
    if forced:
        raise _unavailable(f"HCCL4PY_BACKEND is {forced!r}, but must be cann or host")
    if variable := "HCCL4PY_LIB_PATH" if _chosen_library() else _root_variable():
        return "cann", f"{variable} is set"
    if chosen := _by_loader_path():
        return chosen
    if found := _devices.npus():
        return "cann", f"there is an NPU (/dev/davinci{found[0]})"
    return "host", "neither CANN nor an NPU was found"


def check_unchanged() -> None:
    """Raise HcclError if HCCL4PY_BACKEND names another back end than the loaded one."""
    forced = os.environ.get("HCCL4PY_BACKEND", "").strip().lower()
    if forced in ("cann", "host") and forced != (loaded := load()).name:
        raise _unavailable(
            f"HCCL4PY_BACKEND is {forced}, but this process has already loaded {loaded.name}; set "
            "it before the first call of hccl4py, or use hccl4py.spawn"
        )


def open_engine() -> CDLL:
    """Return the host engine's library, whichever back end is in use."""
    import ctypes

    try:
        return ctypes.CDLL(ENGINE_PATH)
    except OSError as error:
        raise _unavailable(f"the host engine did not load ({error}); reinstall hccl4py") from None


def mapped_path(names: tuple[str, ...]) -> str | None:
    """Return the path of a library that this process has loaded under one of these names."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = [line.split(maxsplit=5)[-1].rstrip("\n") for line in maps]
    return next((path for name in names for path in paths if path.endswith(f"/{name}")), None)


def _unavailable(explanation: str) -> HcclError:
    return HcclError(HcclResult.HCCL_E_UNAVAIL, explanation=explanation)


def _wants_monitor() -> bool:
    if (value := os.environ.get("HCCL4PY_MONITOR", "").strip()) not in ("", "0", "1"):
        raise _unavailable(f"HCCL4PY_MONITOR is {value!r}, but must be 0 or 1")
    return value != "0"


def _chosen_library() -> str:
    path = os.environ.get("HCCL4PY_LIB_PATH", "").strip()
    path = path and os.path.abspath(os.path.expanduser(path))
    return os.path.join(path, _HCCL_NAMES[0]) if os.path.isdir(path) else path


def _root_variable() -> str | None:
    return next((v for v in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME") if os.environ.get(v)), None)


def _by_loader_path() -> tuple[Literal["cann", "host"], str] | None:
    import ctypes

    name = _HCCL_NAMES[0]
    try:
        if hasattr(ctypes.CDLL(name), "Hccl4pyGetChip"):
            return "host", f"the {name} that the loader finds is hccl4py's own SDK"
    except OSError:
        if not _is_installed(name):
            return None
    return "cann", f"{name} is on the loader path"


def _is_installed(name: str) -> bool:
    """Return whether the library's file exists, to tell a broken library from an absent one."""
    directories = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/lib64", "/usr/lib"]
    if any(os.path.exists(os.path.join(each, name)) for each in directories if each):
        return True
    if not os.path.exists("/etc/ld.so.cache"):
        return False
    with open("/etc/ld.so.cache", "rb") as cache:
        return f"/{name}\0".encode() in cache.read()


def _open_cann(reason: str) -> list[CDLL]:
    import ctypes

    variable = _root_variable()
    folder = os.path.abspath(os.path.join(os.environ[variable], "lib64")) if variable else ""
    try:
        if chosen := _chosen_library():
            os.stat(chosen)
            beside = os.path.dirname(chosen)
            if any(os.path.exists(os.path.join(beside, name)) for name in _ACL_NAMES):
                folder = beside
        # libhccl.so needs the runtime, and brings libhcomm.so with it where there is one.
        runtime = _open_first(_ACL_NAMES, folder)
        return [ctypes.CDLL(chosen) if chosen else _open_first(_HCCL_NAMES, folder), runtime]
    except OSError as error:
        message = (
            f"the back end is cann, because {reason}, but it did not load: {error}. {_REMEDIES}"
        )
        raise _unavailable(message) from None


def _open_first(names: tuple[str, ...], directory: str) -> CDLL:
    import ctypes

    # Reuse the copy that torch_npu or pyACL has loaded: a second would not share its streams.
    if path := mapped_path(names):
        return ctypes.CDLL(path)
    complaints = []
    for name in names:
        try:
            return ctypes.CDLL(os.path.join(directory, name))
        except OSError as error:
            complaints.append(str(error))
    raise OSError("; ".join(complaints))
