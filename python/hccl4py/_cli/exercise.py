"""One operator on device memory, with data whose result is known. For selftest and bench.

It needs no NumPy. Values are small integers, so every type holds them, and every reduction of them,
exactly; they differ by rank, block and position.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence

from .. import _core
from .._enums import HcclDataType, HcclReduceOp, HcclSendRecvType

REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_v")
OPERATORS = (
    *REDUCTIONS,
    "broadcast",
    "scatter",
    "all_gather",
    "all_gather_v",
    "all_to_all",
    "all_to_all_v",
    "all_to_all_vc",
    "send",
    "recv",
    "batch_send_recv",
)
TYPES = {member.name.removeprefix("HCCL_DATA_TYPE_").lower(): member for member in HcclDataType}
OPS = {member.name.removeprefix("HCCL_REDUCE_").lower(): member for member in HcclReduceOp}

_PERIOD = 61
_GUARD = b"\xa5" * 64
_FLOAT_FORMATS = {"fp16": "<e", "fp32": "<f", "fp64": "<d"}
_COMBINE: dict[str, Callable[[list[int]], int]] = {
    "sum": sum,
    "prod": math.prod,
    "max": max,
    "min": min,
}


def element_bytes(type_name: str) -> int:
    """Return the size of an element."""
    return _core.data_type_bytes(TYPES[type_name])


def blocks_in(operator: str, size: int) -> int:
    """Return how many blocks the operator's larger buffer holds."""
    return (
        size
        if operator.startswith(("reduce_scatter", "scatter", "all_gather", "all_to_all"))
        else 1
    )


def _encode(value: int, type_name: str) -> bytes:
    if type_name == "bfp16":
        return struct.pack("<f", value)[2:]
    if type_name in _FLOAT_FORMATS:
        return struct.pack(_FLOAT_FORMATS[type_name], value)
    return value.to_bytes(element_bytes(type_name), "little")


class Exercise(contextlib.ExitStack):
    """This rank's part. Its `steps` queue the operator; after a synchronise, `is_right()` checks.

    A block has `count` elements; with `uneven`, those of the V forms have up to two more.
    """

    def __init__(
        self,
        operator: str,
        comm: _core.HcclComm,
        stream: int,
        count: int,
        type_name: str,
        op: str = "sum",
        root: int = 0,
        uneven: bool = False,
    ) -> None:
        super().__init__()
        self._operator, self._comm, self._stream = operator, comm, stream
        self._count, self._type_name, self._op, self._root = count, type_name, op, root
        self._rank, self._size = _core.get_rank_id(comm), _core.get_rank_size(comm)
        self._is_uneven = uneven and operator.endswith(("_v", "_vc"))
        sent, self._expected = self._contents()
        with contextlib.ExitStack() as allocated:
            self._send = self._upload(allocated, sent)
            self._recv = self._upload(allocated, self._first_output(sent))
            self.steps = self._bind()
            self.enter_context(allocated.pop_all())

    def is_right(self) -> bool:
        """Return whether the output is the expected one, and the bytes after it are untouched."""
        if not self._expected:
            return True
        found = bytearray(len(self._expected) + len(_GUARD))
        _core.copy_to_host(found, self._recv)
        return found.startswith(self._expected) and found.endswith(_GUARD)

    def _first_output(self, sent: bytes) -> bytes:
        if self._operator == "broadcast" and self._rank == self._root:
            return sent
        # Off the root nothing is expected of a reduce, but HCCL still wants a whole buffer.
        return b"\xff" * len(sent if self._operator == "reduce" else self._expected)

    @staticmethod
    def _upload(owner: contextlib.ExitStack, data: bytes) -> int:
        address = _core.malloc(len(data) + len(_GUARD))
        owner.callback(_core.free, address)
        _core.copy_to_device(address, data)
        _core.copy_to_device(address + len(data), _GUARD)
        return address

    def _length(self, *ends: int) -> int:
        return self._count + (
            sum((i + 1) * end for i, end in enumerate(ends)) % 3 if self._is_uneven else 0
        )

    def _value(self, rank: int, block: int, position: int) -> int:
        value = (position * 7 + rank * 13 + block * 29 + position * rank) % _PERIOD
        if self._operator not in REDUCTIONS or self._op in ("max", "min"):
            return value
        # At most six ranks contribute to a position, so that INT8 cannot overflow.
        value *= (position + rank) % -(-self._size // 6) == 0
        return value % 21 if self._op == "sum" else 1 + value % 2

    def _block(self, ranks: Sequence[int], block: int, length: int) -> bytes:
        """Return the reduction of these ranks' data for a block; of one rank's, that data."""
        values = (
            _COMBINE[self._op]([self._value(rank, block, i) for rank in ranks])
            for i in range(_PERIOD)
        )
        period = [_encode(value, self._type_name) for value in values]
        return b"".join(period) * (length // _PERIOD) + b"".join(period[: length % _PERIOD])

    def _contents(self) -> tuple[bytes, bytes]:
        """Return what this rank sends, and what it should receive."""
        me, root, count, everyone = self._rank, self._root, self._count, range(self._size)
        block, length, join = self._block, self._length, b"".join
        match self._operator:
            case "all_reduce":
                return block([me], 0, count), block(everyone, 0, count)
            case "reduce":
                return block([me], 0, count), block(everyone, 0, count * (me == root))
            case "reduce_scatter" | "reduce_scatter_v":
                return join(block([me], i, length(i)) for i in everyone), block(
                    everyone, me, length(me)
                )
            case "broadcast":
                return block([me], 0, count), block([root], 0, count)
            case "scatter":
                return join(block([me], i, count) for i in everyone), block([root], me, count)
            case "all_gather" | "all_gather_v":
                return block([me], 0, length(me)), join(block([i], 0, length(i)) for i in everyone)
            case "all_to_all" | "all_to_all_v" | "all_to_all_vc":
                sent = join(block([me], i, length(me, i)) for i in everyone)
                return sent, join(block([i], me, length(i, me)) for i in everyone)
            case _:
                return block([me], 0, count), block([(me - 1) % self._size], 0, count)

    def _bind(self) -> list[Callable[[], object]]:
        send, recv, count, root, me = self._send, self._recv, self._count, self._root, self._rank
        kind, op, everyone = TYPES[self._type_name], OPS[self._op], range(self._size)
        after, before = (me + 1) % self._size, (me - 1) % self._size

        def call(operator: str, *arguments: object) -> Callable[[], object]:
            return functools.partial(getattr(_core, operator), self._comm, *arguments, self._stream)

        def packed(counts: list[int]) -> tuple[list[int], list[int]]:
            return counts, [0, *itertools.accumulate(counts[:-1])]

        if self._operator in ("send", "recv"):
            # A ring of plain transfers would deadlock if every rank sent first.
            steps = [
                call("send", send, count, kind, after),
                call("recv", recv, count, kind, before),
            ]
            return steps if me % 2 == (self._operator == "recv") else steps[::-1]
        lengths = packed([self._length(i) for i in everyone])
        matrix = [[self._length(i, j) for j in everyone] for i in everyone]
        items = [
            _core.HcclSendRecvItem(HcclSendRecvType.HCCL_SEND, send, count, kind, after),
            _core.HcclSendRecvItem(HcclSendRecvType.HCCL_RECV, recv, count, kind, before),
        ]
        arguments: dict[str, tuple[object, ...]] = {
            "all_reduce": (send, recv, count, kind, op),
            "reduce": (send, recv, count, kind, op, root),
            "reduce_scatter": (send, recv, count, kind, op),
            "reduce_scatter_v": (send, *lengths, recv, self._length(me), kind, op),
            "broadcast": (recv, count, kind, root),
            "scatter": (send, recv, count, kind, root),
            "all_gather": (send, recv, count, kind),
            "all_gather_v": (send, self._length(me), recv, *lengths, kind),
            "all_to_all": (send, count, kind, recv, count, kind),
            "all_to_all_v": (
                send,
                *packed(matrix[me]),
                kind,
                recv,
                *packed([row[me] for row in matrix]),
                kind,
            ),
            "all_to_all_vc": (send, matrix, kind, recv, kind),
            "batch_send_recv": (items,),
        }
        return [call(self._operator, *arguments[self._operator])]
