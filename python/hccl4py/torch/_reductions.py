"""torch's reductions in terms of HCCL's four. On a chip they follow torch_npu."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._core import _Joined
from .._methods import TORCH_REDUCTIONS
from ._translation import Translation

_Name = Literal["sum", "prod", "max", "min", "avg"]
# By value, since hashing the enumeration takes a microsecond.
_NAMES: dict[int, _Name] = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MAX.value: "max",
    ReduceOp.MIN.value: "min",
    ReduceOp.AVG.value: "avg",
}
_BITWISE: dict[Any, str] = {ReduceOp.BAND: "_and", ReduceOp.BOR: "_or", ReduceOp.BXOR: "_xor"}
_WIDENED_ON_CHIPS = (torch.bool, torch.uint8)


def direct_name(call: Translation, op: Any, dtype: torch.dtype) -> _Name | None:
    """Return Communicator's name for the reduction, or None if torch's op needs other handling."""
    name = _NAMES.get(op.op.value)
    if dtype.is_floating_point or dtype.is_complex:
        return name
    if name == "avg" or (dtype in _WIDENED_ON_CHIPS and call.group.chip != ""):
        return None
    return "max" if name == "sum" and dtype is torch.bool else name


def reduce(
    call: Translation, method: str, x: Tensor | _Joined, out: Tensor, op: Any, **root: int
) -> None:
    """Run all_reduce, reduce or reduce_scatter. `out` may be `x`."""
    if name := direct_name(call, op, out.dtype):
        call.run(getattr(call.comm, method), x, out, op=name, **root)
    elif op.op in _BITWISE:
        if call.group.chip != "":
            raise call.refusal(f"a chip has no {op.op.name}")
        if out.is_floating_point() or out.is_complex():
            raise call.refusal(f"{op.op.name} takes integers or bool, not {out.dtype}")
        call.run(getattr(call.comm, method), x, out, op=_BITWISE[op.op], **root)
    elif op.op == ReduceOp.PREMUL_SUM:
        _reduce_scaled(call, method, x, out, op.factor, root)
    elif op.op == ReduceOp.AVG:
        _average_integers(call, method, x, out, root)
    else:
        _reduce_as_int32(call, method, x, out, op.op, root)


def _reduce_scaled(
    call: Translation, method: str, x: Any, out: Tensor, factor: Any, root: dict[str, int]
) -> None:
    if not (out.is_floating_point() or out.is_complex()):
        raise call.refusal(f"PREMUL_SUM takes floats, not {out.dtype}")
    if isinstance(factor, Tensor):
        factor = call.take(factor).reshape(()).clone()
    scaled = _converted(call, method, x, out, out.dtype, lambda copy: copy * factor)
    call.run(
        getattr(call.comm, method), scaled, out, **root, _as=TORCH_REDUCTIONS[method, "PREMUL_SUM"]
    )


def _average_integers(
    call: Translation, method: str, x: Any, out: Tensor, root: dict[str, int]
) -> None:
    """Average, truncating. A 64-bit sum may overflow, so quotients and remainders are summed."""
    chip, size = call.group.chip, call.group.size
    if out.dtype is torch.bool or chip not in ("", "950"):
        raise call.refusal(f"AVG does not take {out.dtype}{' on this chip' if chip != '' else ''}")
    if chip != "" and out.dtype in _WIDENED_ON_CHIPS and method == "reduce_scatter":
        raise call.refusal(f"a chip cannot reduce and scatter {out.dtype}")
    is_split, is_unsigned = out.dtype.itemsize == 8, out.dtype is torch.uint64
    lowest = torch.iinfo(torch.int64).min  # torch has few uint64 kernels, so shift to int64.

    def widen(copy: Tensor) -> Tensor:
        copy = copy.view(torch.int64) ^ lowest if is_unsigned else copy
        return torch.stack((copy // size, copy % size), dim=1) if is_split else copy

    def divide() -> Tensor:
        if not is_split:
            return total.div_(size, rounding_mode="trunc")
        floor = total[:, 0] + total[:, 1] // size
        if is_unsigned:
            return (floor ^ lowest).view(torch.uint64)
        return floor + ((floor < 0) & (total[:, 1] % size != 0))

    dtype, width = torch.int32 if out.dtype.itemsize == 1 else torch.int64, 1 + is_split
    wide = _converted(call, method, x, out, dtype, widen, width)
    total = wide.new_empty(out.numel(), width)
    name, epilogue = TORCH_REDUCTIONS[method, "AVG"], _writing(call, out, divide, root)
    call.run(getattr(call.comm, method), wide, total, **root, _as=name, _then=epilogue)


def _reduce_as_int32(
    call: Translation, method: str, x: Any, out: Tensor, kind: Any, root: dict[str, int]
) -> None:
    """Reduce in int32 a type that a chip does not reduce."""
    if kind.value not in _NAMES:
        raise call.refusal(f"{kind.name} is not a reduction")
    if method == "reduce_scatter":
        raise call.refusal(f"a chip cannot reduce and scatter {out.dtype}")
    wide = _converted(call, method, x, out, torch.int32, lambda copy: copy)
    epilogue = _writing(call, out, lambda: wide, root)
    call.run(getattr(call.comm, method), wide, wide, op=_NAMES[kind.value], **root, _then=epilogue)


def _converted(
    call: Translation,
    method: str,
    x: Any,
    out: Tensor,
    dtype: torch.dtype,
    convert: Callable[[Tensor], Tensor],
    width: int = 1,
) -> Tensor:
    """Return a tensor, `width` times as large, that gets `convert(x)` once earlier calls allow."""
    copy = out.new_empty(out.numel() * (call.group.size if method == "reduce_scatter" else 1))
    converted, rank = copy.new_empty(len(copy), width, dtype=dtype), call.group.rank
    epilogue = _writing(call, converted, lambda: convert(copy), {})
    call.run(call.comm.batch_send_recv, [(x, rank)], [(copy, rank)], _then=epilogue)
    return converted


def _writing(
    call: Translation, out: Tensor, result: Callable[[], Tensor], root: dict[str, int]
) -> object:
    """Return the epilogue that puts `result()` in `out`; None off the root."""

    def write() -> None:
        # Only inference mode can write both ordinary tensors and those that were made in that mode.
        with torch.inference_mode():
            out.copy_(result().view(out.shape))

    return (write, [out]) if root.get("root", call.group.rank) == call.group.rank else None
