"""Passing what the user types to rank 0.

Rank 0 reads a pseudo-terminal, so it can prompt and ask for a password. The launcher reads the real
terminal only while in the foreground, and copies to that terminal the modes that rank 0 has set.
"""

from __future__ import annotations

import contextlib
import os
import select
import termios
from typing import Any

_END_OF_FILE = b"\x04"


class Keyboard(contextlib.ExitStack):
    """For a launcher whose standard input is a terminal."""

    def __init__(self) -> None:
        super().__init__()
        self._ours, self.rank_end = os.openpty()
        self.callback(os.close, self._ours)
        self.callback(os.close, self.rank_end)
        os.set_blocking(self._ours, False)
        self._passed_modes = self._first_modes = termios.tcgetattr(self.rank_end)
        self._users_modes: list[Any] | None = None
        self._unsent = b""
        self.callback(self.restore)

    def pass_on(self) -> None:
        """Pass on what has been typed. Never blocks."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._ours, 1 << 16)  # The echo, which the real terminal has shown already.
        if not _is_foreground():
            return
        if (modes := termios.tcgetattr(self.rank_end)) != self._passed_modes:
            self._users_modes = self._users_modes or termios.tcgetattr(0)
            termios.tcsetattr(0, termios.TCSANOW, modes)
            self._passed_modes = modes
            if modes == self._first_modes:
                self.restore()
        if not self._unsent and select.select([0], [], [], 0)[0]:
            self._unsent = os.read(0, 4096) or _END_OF_FILE
        with contextlib.suppress(BlockingIOError):
            self._unsent = self._unsent[os.write(self._ours, self._unsent) :]

    def restore(self) -> None:
        """Give the real terminal its own modes back, until the next pass_on."""
        if self._users_modes and _is_foreground():
            termios.tcsetattr(0, termios.TCSANOW, self._users_modes)
        self._users_modes, self._passed_modes = None, self._first_modes


def _is_foreground() -> bool:
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False
