"""Collectives on Python numbers, which travel exactly or not at all."""

from __future__ import annotations

import cmath
import functools
import math
import operator
import struct
from typing import Any

from . import _methods
from ._core import Communicator, _Method
from ._enums import HcclResult
from ._errors import HcclError

_RECORD = struct.Struct("<c7s16s")  # The kind, the op, the value.
_PARTS = struct.Struct("<dd")


def all_gather(
    comm: Communicator, number: Any, method: _Method = _methods.ALL_GATHER_NUMBER
) -> list[Any]:
    """Return every rank's number."""
    return [each for each, _ in _decode(comm.all_gather(_encode(number), _as=method))]


def gather(comm: Communicator, number: Any, root: int) -> list[Any] | None:
    """Return every rank's number on the root."""
    numbers = all_gather(comm, number, _methods.GATHER_NUMBER.with_root(root))
    return numbers if comm.rank == root else None


def reduce(comm: Communicator, number: Any, op: str, root: int) -> Any:
    """Return the result on the root. Every rank finds it, so that all raise alike."""
    result = all_reduce(comm, number, op, _methods.REDUCE_NUMBER.with_root(root))
    return result if comm.rank == root else None


def broadcast(comm: Communicator, number: Any, root: int) -> Any:
    """Return the root's number."""
    record = bytearray(_encode(number if comm.rank == root else 0))
    comm.broadcast(record, root=root, _as=_methods.BROADCAST_NUMBER)
    return _decode(record)[0][0]


def all_reduce(
    comm: Communicator, number: Any, op: str, method: _Method = _methods.ALL_REDUCE_NUMBER
) -> Any:
    """Reduce by gathering: Atlas chips cannot reduce doubles, and ints should not wrap."""
    records = _decode(comm.all_gather(_encode(number, op), _as=method))
    numbers, ops = zip(*records, strict=True)
    if odd := [rank for rank, other in enumerate(ops) if other != ops[0]]:
        raise HcclError(
            HcclResult.HCCL_E_PARA,
            explanation="the ranks disagree: rank 0 reduced a number with "
            f"op={ops[0]}, but rank {odd[0]} with op={ops[odd[0]]}",
            rank=comm.rank,
            communicator=comm.name,
            peers=(0, odd[0]),
        )
    if op in ("max", "min"):
        if any(isinstance(each, complex) for each in numbers):
            raise TypeError(f"x is complex on some rank, which op={op!r} cannot reduce")
        if any(isinstance(each, float) and math.isnan(each) for each in numbers):
            return math.nan
        return (max if op == "max" else min)(numbers, key=lambda x: (x, math.copysign(1, x)))
    total = functools.reduce(operator.mul if op == "prod" else operator.add, numbers)
    if op != "avg":
        return total
    overflowed = not isinstance(total, int) and not cmath.isfinite(total)
    return sum(each / comm.size for each in numbers) if overflowed else total / comm.size


def _encode(given: Any, op: str = "") -> bytes:
    number = given.item() if hasattr(given, "item") else given
    is_duration = getattr(getattr(given, "dtype", None), "kind", "") == "m"
    if is_duration or not isinstance(number, int | float | complex):
        raise TypeError(
            f"x is a {type(given).__name__}, which no Python number holds exactly; "
            "convert it, or send it in an array"
        )
    if not isinstance(number, int):
        kind = b"c" if isinstance(number, complex) else b"f"
        return _RECORD.pack(kind, op.encode(), _PARTS.pack(number.real, number.imag))
    if not -(2**127) <= number < 2**127:
        raise OverflowError("x does not fit in 128 bits; send it as an object")
    kind = b"?" if isinstance(number, bool) else b"i"
    return _RECORD.pack(kind, op.encode(), number.to_bytes(16, "little", signed=True))


def _decode(records: Any) -> list[tuple[Any, str]]:
    return [
        (_value(kind, data), op.rstrip(b"\0").decode(errors="replace"))
        for kind, op, data in _RECORD.iter_unpack(records)
    ]


def _value(kind: bytes, data: bytes) -> Any:
    if kind in b"i?":
        whole = int.from_bytes(data, "little", signed=True)
        return bool(whole) if kind == b"?" else whole
    real, imaginary = _PARTS.unpack(data)
    return complex(real, imaginary) if kind == b"c" else real
