"""Has HCCL4PY_AS_GLOO reach a program that never imports hccl4py.

Python runs hccl4py_as_gloo.pth as it starts, which imports this module only if the variable is set.
The module is outside the package, so that a process that uses no torch loads nothing else.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def is_asked_for() -> bool:
    """Return whether the variable is on. Raises ValueError for a value that is neither."""
    value = os.environ.get("HCCL4PY_AS_GLOO", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"HCCL4PY_AS_GLOO is {value!r}, but must be 0 or 1")
    return value == "1"


class _Finder:
    """Lets the other finders find torch, and has its import end with that of our back end."""

    is_searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            load_torch = loader.exec_module

            def load_both(module: ModuleType) -> None:
                load_torch(module)
                importlib.import_module("hccl4py.torch")

            loader.exec_module = load_both
        return spec


def wait_for_torch() -> None:
    """Have our back end imported with torch. It may be repeated."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
