"""CPU kernels for torch_npu, in rehearsal. Importing this package imports no torch."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

supplied: dict[str, Callable[..., Any]] = {}
"""The program's own references, by operator."""


def npu_kernel(operator: str) -> Callable[[_Function], _Function]:
    """Return a decorator that supplies the CPU form of an operator such as "npu::npu_fast_gelu".

    In rehearsal the function gets the operator's arguments, with CPU tensors in place of NPU ones,
    and returns its results likewise. An overload is named as "npu::name.overload". Outside
    rehearsal the function is not used. Raises ValueError for a name of another form.
    """
    if not isinstance(operator, str) or not re.fullmatch(r"\w+::\w+(\.\w+)?", operator):
        raise ValueError(
            f'the operator is {operator!r}, but must be a name such as "npu::npu_mish"'
        )

    def supply(function: _Function) -> _Function:
        supplied[operator] = function
        if (registration := sys.modules.get(f"{__name__}.registration")) is not None:
            registration.serve(operator)
        return function

    return supply
