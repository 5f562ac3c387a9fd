"""torch's reductions in terms of HCCL's four. On a chip they follow torch_npu."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._core import as_part
from ._calls import Translation

_Name = Literal["sum", "prod", "max", "min", "avg"]
# By value, since hashing the enumeration takes a microsecond.
_NAMES: dict[int, _Name] = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MAX.value: "max",
    ReduceOp.MIN.value: "min",
    ReduceOp.AVG.value: "avg",
}
_BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
_FETCHES = {"all_reduce": "all_gather", "reduce": "gather", "reduce_scatter": "all_to_all"}
_WIDENED_ON_CHIPS = (torch.bool, torch.uint8)


def direct_name(call: Translation, op: Any, dtype: torch.dtype) -> _Name | None:
    """Return Communicator's name for the reduction, if that does all of it."""
    name = _NAMES.get(op.op.value)
    if dtype.is_floating_point or dtype.is_complex:
        return name
    if name == "avg" or (dtype in _WIDENED_ON_CHIPS and call.group.chip != ""):
        return None
    return "max" if name == "sum" and dtype is torch.bool else name


def reduce(call: Translation, method: str, x: Tensor, out: Tensor, op: Any, **root: int) -> None:
    """Run all_reduce, reduce or reduce_scatter. `out` may be `x`."""
    operator = getattr(call.comm, method)
    if name := direct_name(call, op, x.dtype):
        call.run(operator, x, out, op=name, **root)
        return
    has_result = root.get("root", call.group.rank) == call.group.rank
    if op.op in _BITWISE:
        result = _reduce_bits(call, method, x, out.numel(), op.op, root)
    elif op.op == ReduceOp.PREMUL_SUM:
        if not (x.is_floating_point() or x.is_complex()):
            raise call.refusal(f"PREMUL_SUM takes floats, not {x.dtype}")
        factor = op.factor
        scaled = call.read(x) * (
            call.take(factor).reshape(()) if isinstance(factor, Tensor) else factor
        )
        call.run(operator, as_part(scaled.to(x.dtype), f"{method} PREMUL_SUM"), out, **root)
        return
    else:
        result = _reduce_integers(call, method, x, out.numel(), op.op, root)
    if has_result:
        call.then(lambda: out.copy_(result().view(out.shape)))


def _reduce_bits(
    call: Translation, method: str, x: Tensor, count: int, kind: Any, root: dict[str, int]
) -> Callable[[], Tensor]:
    """HCCL has no such reductions, so every rank's part is fetched and combined here."""
    if call.group.chip != "":
        raise call.refusal(f"a chip has no {kind.name}")
    if x.is_floating_point() or x.is_complex():
        raise call.refusal(f"{kind.name} takes integers or bool, not {x.dtype}")
    parts = x.new_empty((call.group.size, count))
    call.run(
        getattr(call.comm, _FETCHES[method]), as_part(x, f"{method} {kind.name}"), parts, **root
    )
    return lambda: functools.reduce(_BITWISE[kind], parts.unbind())


def _reduce_integers(
    call: Translation, method: str, x: Tensor, count: int, kind: Any, root: dict[str, int]
) -> Callable[[], Tensor]:
    """An average, which truncates; or a type that a chip reduces only as int32."""
    chip, is_average = call.group.chip, kind == ReduceOp.AVG
    if kind.value not in _NAMES:
        raise call.refusal(f"{kind.name} is not a reduction")
    if is_average and (x.dtype is torch.bool or chip not in ("", "950")):
        raise call.refusal(f"AVG does not take {x.dtype}{' on this chip' if chip != '' else ''}")
    widens = chip != "" and x.dtype in _WIDENED_ON_CHIPS
    if widens and method == "reduce_scatter":
        raise call.refusal(f"a chip cannot reduce and scatter {x.dtype}")
    if widens or (is_average and chip == "" and x.dtype.itemsize < 4):
        x = call.read(x).to(torch.int32)
    total = x.new_empty(count)
    operator = getattr(call.comm, method)
    if is_average:
        call.run(operator, as_part(x, f"{method} AVG"), total, op="sum", **root)
        return lambda: total.div_(call.group.size, rounding_mode="trunc")
    call.run(operator, x, total, op=_NAMES[kind.value], **root)
    return lambda: total
