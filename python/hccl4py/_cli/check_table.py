"""`hccl4py check-table`: a rank table's faults, without starting a job."""

from __future__ import annotations

import contextlib
import os
import sys

from .. import _backend, _core, _devices
from .._enums import HcclResult
from .._errors import HcclError
from .arguments import CHIPS


def run(path: str, chip: str | None) -> int:
    """Print the verdict, and return the status to exit with."""
    chip = chip or _chip_in_use()
    try:
        ranks, servers, _, _ = _core.read_rank_table(path, chip, 0)
    except HcclError as error:
        name = HcclResult(error.result).name
        print(f"HcclResult={error.result} ({name}): {error.explanation}", file=sys.stderr)
        return 1
    reader = f"chip {chip}" if chip else "the host engine"
    print(f"valid for {reader}: {ranks} rank(s) on {servers} server(s)")
    for each in () if chip else CHIPS:
        try:
            _core.read_rank_table(path, each, 0)
            print(f"valid for chip {each} too")
        except HcclError as error:
            print(f"chip {each} would refuse it: {error.explanation}")
    return 0


def _chip_in_use() -> str:
    """Return the chip that is rehearsed, or else this machine's; "" if there is neither."""
    if rehearsed := os.environ.get("HCCL4PY_CHIP", "").strip():
        return rehearsed
    with contextlib.suppress(HcclError):  # Tables are also written where CANN does not load.
        if _backend.choose()[0] == "cann":
            return _devices.chip_of(_core.soc_name()) or ""
    return ""
