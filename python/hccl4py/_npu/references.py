"""The table of references: CPU forms of the operators for which torch has none.

Each has its operator's parameters, takes and returns CPU tensors, and follows Huawei's page for
that operator. An argument that a reference does not cover is refused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

REFERENCES: dict[str, Callable[..., Any]] = {}
# Some operators take a dtype by its number. torch_npu numbers its own types from 256.
NUMBERED_TYPES: dict[Any, torch.dtype] = {
    **{0: torch.uint8, 1: torch.int8, 2: torch.int16, 3: torch.int32, 4: torch.int64},
    **{5: torch.float16, 6: torch.float32, 7: torch.float64, 15: torch.bfloat16},
    **{8: torch.complex32, 9: torch.complex64, 10: torch.complex128, 11: torch.bool},
}


def reference(*operators: str) -> Callable[[_Function], _Function]:
    """Return a decorator that enters a function in the table."""

    def enter(function: _Function) -> _Function:
        REFERENCES.update(dict.fromkeys(operators, function))
        return function

    return enter


def refuse_any(operator: str, **is_given: object) -> None:
    """Raise for the first of these arguments that is neither None, False nor 0."""
    for name, value in is_given.items():
        if value is not None and not (isinstance(value, int | float) and value == 0):
            raise NotImplementedError(
                f"rehearsal's CPU form of {operator} does not cover this {name}; supply one that "
                f'does with @hccl4py.npu_kernel("npu::{operator}")'
            )
