"""What the root says of a bucket before it sends the bucket. JSON, so decoding runs no code."""

from __future__ import annotations

import json
import math
from typing import NamedTuple

from .._arrays import ITEM_SIZES

# Each kind of array, and the memory that it lies in.
PLACES = {"numpy": "host", "cpu": "host", "npu": "npu", "device": "device"}
_ALIGNMENT = 64
_MOST_AXES = 64


class Entry(NamedTuple):
    """One array. "cpu" and "npu" are torch's tensors, and "device" is a DeviceArray."""

    name: str
    kind: str
    dtype: str
    shape: tuple[int, ...]
    tied_to: str | None = None
    """The name of an earlier entry with the same memory. A tied entry takes no room in a bucket."""
    is_packed: bool = True
    """If false, the root sends the array from the program's own memory, with no copy."""

    @property
    def nbytes(self) -> int:
        """The array's length in the bucket, without padding."""
        return 0 if self.tied_to is not None else math.prod(self.shape) * ITEM_SIZES[self.dtype]


def padded(nbytes: int) -> int:
    """Return the room that an array takes in a bucket."""
    return nbytes + -nbytes % _ALIGNMENT


def encode(entries: list[Entry], host_bytes: int) -> bytes:
    """An empty `entries` ends the call. `host_bytes` is the host memory for all buckets, or 0."""
    return json.dumps([entries, host_bytes]).encode()


def decode(text: bytes) -> tuple[list[Entry], int]:
    """Undo `encode`. Raises ValueError."""
    try:
        rows, host_bytes = json.loads(text)
        entries = [
            Entry(name, kind, dtype, tuple(shape), *rest)
            for name, kind, dtype, shape, *rest in rows
        ]
        own = [entry for entry in entries if entry.tied_to is None]
        places = [PLACES[entry.kind] for entry in own]
        is_sound = (
            all(map(_is_sound, entries)) and type(host_bytes) is int and len(set(places)) <= 1
        )
    except (ValueError, TypeError, KeyError, RecursionError):
        is_sound = False
    if not is_sound:
        raise ValueError(f"the root's description of its arrays is malformed: {text[:80]!r}")
    return entries, host_bytes


def _is_sound(entry: Entry) -> bool:
    return (
        isinstance(entry.name, str)
        and isinstance(entry.tied_to, str | None)
        and entry.dtype in ITEM_SIZES
        and not (entry.kind == "device" and entry.is_packed and entry.tied_to is None)
        and len(entry.shape) <= _MOST_AXES
        and all(type(length) is int and 0 <= length < 2**63 for length in entry.shape)
    )
