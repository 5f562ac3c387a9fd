"""Applies HCCL4PY_AS_GLOO and HCCL4PY_REHEARSE to a program that never imports hccl4py.

Python runs hccl4py_startup.pth at start-up, which imports this module only if either variable is
on. The module is outside the package, so that a process that uses no torch loads nothing else.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Load = Callable[[], None]


def is_on(variable: str) -> bool:
    """Return whether the variable is 1. Raises ValueError unless it is 1, 0 or unset."""
    value = os.environ.get(variable, "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"{variable} is {value!r}, but must be 0 or 1")
    return value == "1"


def _load_torch(load: Load) -> None:
    load()
    if is_on("HCCL4PY_AS_GLOO"):
        importlib.import_module("hccl4py.torch")


def _load_torch_npu(load: Load) -> None:
    if is_on("HCCL4PY_REHEARSE"):
        importlib.import_module("hccl4py._npu.loading").load_torch_npu(load)
    else:
        load()


_LOADERS = {"torch": _load_torch, "torch_npu": _load_torch_npu}


class _Finder:
    """Lets the other finders locate the modules in _LOADERS, and wraps each module's execution."""

    def __init__(self) -> None:
        self._sought: set[str] = set()

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in _LOADERS or name in self._sought:
            return None
        self._sought.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._sought.remove(name)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_wrapped(module: ModuleType) -> None:
                _LOADERS[name](lambda: run(module))

            loader.exec_module = run_wrapped
        return spec


def watch_imports() -> None:
    """Install the import hook, unless it is installed already."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
