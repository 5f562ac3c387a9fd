"""Importing the slow parts of the package at their first use."""

from __future__ import annotations

import _thread
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Held during a late import, and a fork waits for it. A child that inherited a half-imported module
# would wait for ever for the thread that was importing it.
importing = _thread.RLock()
os.register_at_fork(
    before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release
)


class LazyModule:
    """Stands for a module of this package, and imports it when one of its names is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        with importing:
            module = __import__(self._name, globals(), level=1, fromlist=[attribute])
        value = vars(self)[attribute] = getattr(module, attribute)
        return value
