"""A process's ancestors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path


def lineage(pid: int) -> Iterator[int]:
    """Yield the process, then its parent, and so on for as long as they can be seen."""
    with contextlib.suppress(FileNotFoundError, PermissionError, ProcessLookupError):
        while pid:
            yield pid
            # The command's name, in brackets, precedes the parent's pid and may hold any character.
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
