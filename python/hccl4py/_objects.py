"""Python objects and numbers, sent as bytes."""

from __future__ import annotations

import functools
import math
import operator
import pickle
import struct
from array import array
from typing import Any

from ._core import Communicator
from ._enums import HcclResult
from ._errors import HcclError

_UNPICKLABLE = -1


def _dump(obj: object) -> tuple[bytes, Exception | None]:
    """Return the failure in place of raising it: the other ranks have to be told first."""
    try:
        return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), None
    except Exception as error:
        return b"", error


def _unpicklable_on(rank: int) -> Exception:
    return pickle.PicklingError(f"the object of rank {rank} does not pickle; see that rank's error")


def broadcast(comm: Communicator, obj: object, root: int) -> Any:
    """Return the root's object."""
    payload, failure = _dump(obj) if comm.rank == root else (b"", None)
    length = array("q", [_UNPICKLABLE if failure else len(payload)])
    comm.broadcast(length, root=root)
    if length[0] == _UNPICKLABLE:
        raise failure or _unpicklable_on(root)
    if comm.rank == root:
        comm.broadcast(payload, root=root)
        return obj
    return pickle.loads(comm.broadcast(bytearray(length[0]), root=root))


def all_gather(comm: Communicator, obj: object) -> list[Any]:
    """Return every rank's object."""
    payload, failure = _dump(obj)
    lengths = comm.all_gather(array("q", [_UNPICKLABLE if failure else len(payload)]))
    if _UNPICKLABLE in lengths:
        raise failure or _unpicklable_on(lengths.index(_UNPICKLABLE))
    # Padded, because not every chip and release has all_gather_v. A pickle knows its own end.
    longest = max(lengths)
    joined = memoryview(comm.all_gather(payload.ljust(longest, b"\0")))
    return [pickle.loads(joined[rank * longest :]) for rank in range(comm.size)]


_NUMBER = struct.Struct("<c7s16s")


def all_reduce_number(comm: Communicator, number: Any, op: str) -> Any:
    """Reduce by gathering: Atlas chips cannot reduce doubles, and ints should not wrap."""
    if hasattr(number, "item"):
        number = number.item()
    if isinstance(number, int):
        if not -(2**127) <= number < 2**127:
            raise OverflowError("x does not fit in 128 bits; use all_gather_object")
        kind, data = (
            b"?" if isinstance(number, bool) else b"i",
            number.to_bytes(16, "little", signed=True),
        )
    else:
        kind, data = (
            b"c" if isinstance(number, complex) else b"f",
            struct.pack("<dd", number.real, number.imag),
        )
    records = list(_NUMBER.iter_unpack(comm.all_gather(_NUMBER.pack(kind, op.encode(), data))))
    ops = [name.rstrip(b"\0").decode(errors="replace") for _, name, _ in records]
    if odd := [rank for rank, other in enumerate(ops) if other != ops[0]]:
        raise HcclError(
            HcclResult.HCCL_E_PARA,
            explanation="the ranks disagree: rank 0 called all_reduce on a number with "
            f"op={ops[0]}, but rank {odd[0]} with op={ops[odd[0]]}",
            rank=comm.rank,
        )
    numbers = [_decode(kind, data) for kind, _, data in records]
    if op in ("max", "min"):
        if any(isinstance(each, float) and math.isnan(each) for each in numbers):
            return math.nan
        return (max if op == "max" else min)(numbers, key=lambda x: (x, math.copysign(1, x)))
    total = functools.reduce(operator.mul if op == "prod" else operator.add, numbers)
    return total / comm.size if op == "avg" else total


def _decode(kind: bytes, data: bytes) -> Any:
    if kind in b"i?":
        whole = int.from_bytes(data, "little", signed=True)
        return bool(whole) if kind == b"?" else whole
    real, imaginary = struct.unpack("<dd", data)
    return complex(real, imaginary) if kind == b"c" else real
