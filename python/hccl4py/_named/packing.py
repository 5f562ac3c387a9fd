"""The root's part: from its items to buckets."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import _tensors
from .._arrays import DeviceArray
from .buckets import Buffers
from .description import ITEM_SIZES, PLACES, Entry, offset_after

Item = tuple[Entry, Any]


@dataclass
class Bucket:
    """`data` is a buffer of ours if it `is_packed`, and else the program's own array."""

    entries: list[Entry] = field(default_factory=list)
    place: str = ""
    nbytes: int = 0
    data: Any = None
    is_packed: bool = True


class Packer:
    """If a receiver `is_streaming`, it keeps no earlier bucket to which an array could be tied."""

    def __init__(
        self, buffers: Buffers, device: int, bucket_bytes: int, is_streaming: bool
    ) -> None:
        self._buffers = buffers
        self._device = device
        self._bucket_bytes = bucket_bytes
        self._is_streaming = is_streaming
        self.host_bytes = 0
        """Of all the items, if they are known at once."""

    def buckets(self, items: Any) -> Iterator[Bucket]:
        """An item is copied or sent before the next is asked for, so its memory may be reused."""
        pairs = items.items() if hasattr(items, "items") else items
        if not isinstance(pairs, list | tuple | type({}.items())):
            yield from self._pack(_tie_parameters(_described(pairs)), self._bucket_bytes)
            return
        described = _tie_equal_views(list(_described(pairs)))
        if self._is_streaming:
            places = {entry.name: place for place, (entry, _) in enumerate(described)}
            described.sort(key=lambda item: places[_original(item[0])])
        self.host_bytes = sum(e.nbytes for e, _ in described if PLACES[e.kind] == "host")
        total = sum(offset_after(entry.nbytes) for entry, _ in described)
        yield from self._pack(described, min(self._bucket_bytes, total))

    def _pack(self, items: Iterable[Item], capacity: int) -> Iterator[Bucket]:
        bucket = Bucket()
        names: set[str] = set()
        for entry, array in items:
            if entry.tied_to is not None:
                if not self._is_streaming or entry.tied_to in names:
                    bucket.entries.append(entry)
                    continue
                entry = entry._replace(tied_to=None)
            place, nbytes = PLACES[entry.kind], entry.nbytes
            offset = offset_after(bucket.nbytes)
            if bucket.place and (
                place != bucket.place or not bucket.is_packed or offset + nbytes > capacity
            ):
                yield bucket
                bucket, names, offset = Bucket(), set(), 0
            if not bucket.place:
                bucket.place = place
                whole = (
                    self._as_it_lies(entry, array)
                    if nbytes >= self._bucket_bytes or place == "device"
                    else None
                )
                bucket.is_packed = whole is None
                bucket.data = (
                    self._buffers.allocate(place, max(capacity, nbytes)) if whole is None else whole
                )
            if bucket.is_packed and nbytes:
                _copy(self._buffers.view(bucket.data, offset, entry), array)
            bucket.entries.append(entry)
            bucket.nbytes = offset + nbytes
            names.add(entry.name)
            if not (bucket.is_packed or isinstance(items, list)):
                yield bucket
                bucket, names = Bucket(), set()
        if bucket.entries:
            yield bucket

    def _as_it_lies(self, entry: Entry, array: Any) -> Any:
        """Return the array's own bytes, or None if they have to be packed."""
        if entry.kind == "device":
            if array.device != self._device:
                raise ValueError(f"{entry.name!r} is not on this communicator's device")
            return array
        if entry.kind == "numpy":
            return array.reshape(-1).view("uint8") if array.flags.c_contiguous else None
        is_here = entry.kind == "cpu" or (
            array.device.index == self._device and _tensors.has_plain_format(array)
        )
        if not (is_here and array.is_contiguous()) or array.is_conj() or array.is_neg():
            return None
        _tensors.describe(array := array.detach(), repr(entry.name))
        return array.view(-1).view(sys.modules["torch"].uint8)


def _copy(destination: Any, array: Any) -> None:
    if hasattr(destination, "copy_"):
        destination.copy_(array.detach())
    else:
        destination[...] = array


def _original(entry: Entry) -> str:
    return entry.name if entry.tied_to is None else entry.tied_to


def _described(pairs: Iterable[Any]) -> Iterator[Item]:
    names = set()
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(f"each item must be a pair of a str and an array, not {pair!r:.80}")
        if pair[0] in names:
            raise ValueError(f"two items are named {pair[0]!r}")
        names.add(pair[0])
        yield _describe(*pair)


def _describe(name: str, array: Any) -> Item:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(array, torch.Tensor):
        kind, dtype = array.device.type, str(array.dtype).removeprefix("torch.")
        is_usual = type(array) in (torch.Tensor, torch.nn.Parameter) and not array.is_nested
        if not (is_usual and kind in ("cpu", "npu") and array.layout == torch.strided):
            _tensors.describe(array.detach(), repr(name))
    elif isinstance(array, DeviceArray):
        kind, dtype = "device", array.dtype
    elif numpy and isinstance(getattr(array, "dtype", None), numpy.dtype):
        array = numpy.asarray(array)
        kind, dtype = "numpy", str(array.dtype)
    else:
        raise TypeError(
            f"{name!r} is a {type(array).__name__}, but must be a torch tensor, a NumPy array or "
            "a DeviceArray"
        )
    if dtype not in ITEM_SIZES:
        raise TypeError(f"{name!r} has the type {dtype}, but needs one of {', '.join(ITEM_SIZES)}")
    return Entry(name, kind, dtype, tuple(array.shape)), array


def _tie_equal_views(items: list[Item]) -> list[Item]:
    """All are alive at once, so equal addresses mean the same memory."""
    first: dict[Hashable, str] = {}
    for place, (entry, array) in enumerate(items):
        if entry.kind == "device":
            memory: Hashable = array.address
        elif entry.kind == "numpy":
            memory = array.ctypes.data, array.strides
        else:
            memory = array.data_ptr(), array.stride(), array.is_conj(), array.is_neg()
        original = first.setdefault((memory, *entry[1:]), entry.name)
        if original != entry.name and entry.nbytes:
            items[place] = entry._replace(tied_to=original), array
    return items


def _tie_parameters(items: Iterator[Item]) -> Iterator[Item]:
    """A generator may refill one buffer, so only the same Parameter is sure to be tied."""
    seen: dict[int, tuple[weakref.ref[Any], str]] = {}
    for entry, array in items:
        if entry.kind in ("cpu", "npu") and isinstance(array, sys.modules["torch"].nn.Parameter):
            if id(array) in seen and seen[id(array)][0]() is array:
                entry = entry._replace(tied_to=seen[id(array)][1])
            else:
                seen[id(array)] = weakref.ref(array), entry.name
        yield entry, array
