"""The forms in which a program may call a group's method, where torch has not converted them."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from torch._C import _distributed_c10d as c10d

_OPTIONS = ("opts", "op", "root", "timeout")


def in_full(
    arguments: tuple[Any, ...], keywords: dict[str, Any], operands: int, options_type: type
) -> tuple[Any, ...]:
    """Return the operands and an `options_type`, from a form such as reduce(tensor, root=1)."""
    # torch's names for the operands vary, but outputs precede inputs, and tensors their splits.
    named = sorted(keywords.keys() - _OPTIONS, key=lambda n: ("split" in n, "output" not in n))
    given = (*arguments[:operands], *(keywords[name] for name in named))
    if len(given) != operands:
        raise TypeError(f"the call takes {operands} tensors or lists, but was given {len(given)}")
    extras = (*arguments[operands:], *(keywords.get(name) for name in _OPTIONS))
    return (*given, _options_from(extras, options_type))


def _options_from(extras: tuple[Any, ...], options_type: type) -> Any:
    opts = options_type()
    for extra in extras:
        if isinstance(extra, options_type):
            return extra
        if isinstance(extra, c10d.ReduceOp.RedOpType):
            opts.reduceOp = c10d.ReduceOp(extra)
        elif isinstance(extra, c10d.ReduceOp):
            opts.reduceOp = extra
        elif isinstance(extra, timedelta | float):
            opts.timeout = extra
        elif extra is not None:
            opts.rootRank = extra
    return opts
