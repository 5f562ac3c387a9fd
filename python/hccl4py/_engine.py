"""The host engine's own calls that the command line and init() need, on either back end."""

from __future__ import annotations

import ctypes
import functools
import os

from . import _backend
from ._errors import HcclError, make_error


class TableFacts(ctypes.Structure):
    """Hccl4pyTableFacts."""

    _fields_ = [(name, ctypes.c_uint32) for name in ("ranks", "servers", "device", "local_rank")]


@functools.cache
def _engine() -> ctypes.CDLL:
    engine = _backend.open_engine()
    engine.aclGetRecentErrMsg.restype = ctypes.c_char_p
    return engine


def _call(function: str, *arguments: object) -> None:
    if result := getattr(_engine(), function)(*arguments):
        raise make_error(result, "", _engine().aclGetRecentErrMsg() or b"", None, None)


def read_table(path: str, chip: str = "", rank: int = 0) -> TableFacts:
    """Judge a rank table as an init would, and return its sizes and the place of `rank`."""
    facts = TableFacts()
    _call("Hccl4pyReadRankTable", os.fsencode(path), os.fsencode(chip), rank, ctypes.byref(facts))
    return facts


def supports(chip: str, operator: str, data_type: int, reduce_op: int) -> bool:
    """Return whether the chip ("" for the plain engine) takes this type in this operator."""
    try:
        _call("Hccl4pyCheckSupport", chip.encode(), operator.encode(), data_type, reduce_op)
    except HcclError:
        return False
    return True


def set_default_address(ip: str) -> None:
    """Let later communicators span machines through this local address."""
    _call("Hccl4pySetDefaultAddress", ip.encode())


def chip_of(soc_name: str) -> str | None:
    """Return the HCCL4PY_CHIP name for a SoC: "" for the plain engine, None for another chip."""
    if soc_name == "Hccl4pyHost":
        return ""
    if "Ascend950" in soc_name:
        return "950"
    if soc_name.startswith("Ascend910_93"):
        return "a3"
    # Without a suffix, Ascend910B is a chip of the first generation.
    return "a2" if soc_name.startswith("Ascend910B") and soc_name != "Ascend910B" else None
