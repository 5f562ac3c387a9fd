"""How long the ranks may take to meet."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable

from .._enums import HcclResult
from .._errors import HcclError
from .variables import number


class Deadline:
    """The deadline of one init. `source` says in its warnings where the rank came from."""

    def __init__(self, timeout: float | None, source: str = "") -> None:
        # The shorter limit applies. The default of 120 s applies only if neither limit is given.
        limits = {
            "timeout": timeout,
            "HCCL_CONNECT_TIMEOUT": number("HCCL_CONNECT_TIMEOUT", 1, 7200),
        }
        given = [(seconds, name) for name, seconds in limits.items() if seconds]
        seconds, name = min(given, default=(120, "HCCL_CONNECT_TIMEOUT"))
        self.setting = f"{name}={seconds:g} s"
        self._source = f" ({source})" if source else ""
        self._start = self._progressed = time.monotonic()
        self._end = self._start + seconds
        warning = number("HCCL4PY_STALL_WARNING")
        self._next_warning = 60 if warning is None else warning

    def remaining(self) -> float:
        """Return the seconds left."""
        return self._end - time.monotonic()

    def note_progress(self) -> None:
        """Make the pauses short again."""
        self._progressed = time.monotonic()

    def pause(self, size: int) -> float:
        """Return the seconds until the next poll. The more ranks poll, the longer."""
        idle = time.monotonic() - self._progressed
        return min(max(idle / 16, size / 20_000), max(0.05, size / 2000))

    def is_warning_due(self) -> bool:
        """Return True after a long wait, and again at doubling intervals."""
        is_due = 0 < self._next_warning <= time.monotonic() - self._start
        self._next_warning *= 2 if is_due else 1
        return is_due

    def warn(self, state: str) -> None:
        """Say what the init is waiting for."""
        waited = time.monotonic() - self._start
        print(f"hccl4py: init has waited {waited:.0f} s; {state}{self._source}", file=sys.stderr)

    def error(self, state: str, missing: Iterable[int] = ()) -> HcclError:
        """Return the error for having waited in vain."""
        return HcclError(
            HcclResult.HCCL_E_TIMEOUT,
            explanation=f"init timed out ({self.setting}); {state}",
            peers=missing,
        )
