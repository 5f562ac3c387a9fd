"""The root's part: from its items to buckets."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import _core, _tensors
from .._arrays import ITEM_SIZES, DeviceArray
from .buckets import Buffers
from .description import PLACES, Entry, padded

Item = tuple[Entry, Any]

# From this size, a separate broadcast costs less than a copy into the bucket.
_LEAST_UNPACKED_BYTES = 256 << 10
_MOST_RESERVED_BYTES = 1 << 30  # For items whose sizes are yet to be seen.


@dataclass
class Bucket:
    """Arrays that travel together. The spans in `unpacked` are the program's own memory."""

    entries: list[Entry] = field(default_factory=list)
    place: str = ""
    nbytes: int = 0
    buffer: Any = None
    packed_bytes: int = 0
    unpacked: list[Any] = field(default_factory=list)

    def spans(self) -> list[Any]:
        """Return what is to be broadcast."""
        return ([self.buffer[: self.packed_bytes]] if self.packed_bytes else []) + self.unpacked


class Packer:
    """Packs items. If `is_streaming`, a receiver keeps no bucket, so tied arrays must share one."""

    def __init__(
        self, comm: _core.Communicator, buffers: Buffers, bucket_bytes: int, is_streaming: bool
    ) -> None:
        self._buffers = buffers
        self._comm = comm
        self._bucket_bytes = bucket_bytes
        self._is_streaming = is_streaming
        self.host_bytes = 0
        """The host memory that all the items need; 0 if the items come one at a time."""

    def buckets(self, items: Any) -> Iterator[Bucket]:
        """An item is copied or sent before the next is asked for, so its memory may be reused."""
        pairs = items.items() if hasattr(items, "items") else items
        if not isinstance(pairs, Iterable):
            raise TypeError(f"items is a {type(items).__name__}; for a model, pass state_dict()")
        if not isinstance(pairs, list | tuple | type({}.items())):
            # An iterator may refill one buffer, so equal addresses do not mean equal arrays.
            capacity = min(self._bucket_bytes, _MOST_RESERVED_BYTES)
            yield from self._pack(_described(pairs), capacity, is_lazy=True)
            return
        described = _tie_equal_views(list(_described(pairs)))
        if self._is_streaming:
            places = {entry.name: place for place, (entry, _) in enumerate(described)}
            described.sort(key=lambda item: places[_original(item[0])])
        sizes = [(PLACES[entry.kind], padded(entry.nbytes)) for entry, _ in described]
        self.host_bytes = sum(nbytes for place, nbytes in sizes if place == "host")
        capacity = min(self._bucket_bytes, sum(nbytes for _, nbytes in sizes))
        yield from self._pack(described, capacity, is_lazy=False)

    def _pack(self, items: Iterable[Item], capacity: int, is_lazy: bool) -> Iterator[Bucket]:
        least_unpacked = max(_LEAST_UNPACKED_BYTES, capacity if is_lazy else 0)
        bucket = Bucket()
        for entry, array in items:
            if entry.tied_to is not None:
                bucket.entries.append(entry)
                continue
            place, nbytes = PLACES[entry.kind], entry.nbytes
            if bucket.place and (
                place != bucket.place or bucket.nbytes + padded(nbytes) > capacity
            ):
                yield bucket
                bucket = Bucket()
            bucket.place = place
            bucket.nbytes += padded(nbytes)
            may_stay = nbytes >= least_unpacked or place == "device"
            if may_stay and (span := self._as_it_lies(entry, array)) is not None:
                bucket.entries.append(entry._replace(is_packed=False))
                bucket.unpacked.append(span)
                if is_lazy:
                    yield bucket
                    bucket = Bucket()
                continue
            if nbytes:
                if bucket.buffer is None:
                    bucket.buffer = self._buffers.allocate(place, max(capacity, padded(nbytes)))
                self._copy(self._buffers.view(bucket.buffer, bucket.packed_bytes, entry), array)
                self._buffers.advance()
            bucket.entries.append(entry)
            bucket.packed_bytes += padded(nbytes)
        if bucket.entries:
            yield bucket

    def _copy(self, destination: Any, array: Any) -> None:
        is_tensor = hasattr(destination, "copy_")
        self._comm._await_receives_into(array := array.detach() if is_tensor else array)
        if is_tensor:
            destination.copy_(array)
        else:
            destination[...] = array

    def _as_it_lies(self, entry: Entry, array: Any) -> Any:
        """Return the array's own bytes, or None if they have to be packed."""
        if entry.kind == "device":
            if array.device != self._comm.device:
                raise ValueError(f"{entry.name!r} is not on this communicator's device")
            return array
        if entry.kind == "numpy":
            return array.reshape(-1).view("uint8") if array.flags.c_contiguous else None
        is_here = entry.kind == "cpu" or (
            array.device.index == self._comm.device and _tensors.has_plain_format(array)
        )
        if not (is_here and array.is_contiguous()) or array.is_conj() or array.is_neg():
            return None
        return array.detach().view(-1).view(sys.modules["torch"].uint8)


def _original(entry: Entry) -> str:
    return entry.name if entry.tied_to is None else entry.tied_to


def _described(pairs: Iterable[Any]) -> Iterator[Item]:
    names = set()
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(f"each item must be a pair of a str and an array, not {pair!r:.60}")
        if pair[0] in names:
            raise ValueError(f"two items are named {pair[0]!r}")
        names.add(pair[0])
        yield _describe(*pair)


def _describe(name: str, array: Any) -> Item:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(array, torch.Tensor):
        if hasattr(array, "full_tensor"):
            raise TypeError(f"{name!r} is a DTensor; pass its full_tensor(), from a generator")
        kind, dtype = array.device.type, str(array.dtype).removeprefix("torch.")
        is_usual = type(array) in (torch.Tensor, torch.nn.Parameter) and not array.is_nested
        is_usual = is_usual and kind in ("cpu", "npu") and array.layout == torch.strided
        # FSDP frees storages under their tensors.
        if not is_usual or array.untyped_storage().nbytes() < array.nbytes:
            _tensors.describe(array.detach(), repr(name))
    elif isinstance(array, DeviceArray):
        kind, dtype = "device", array.dtype
    elif numpy and isinstance(getattr(array, "dtype", None), numpy.dtype):
        if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            raise TypeError(f"{name!r} is a masked array; send its data and its mask apart")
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
    """Tie identical views. All the arrays are alive, so equal addresses mean the same memory."""
    first: dict[Hashable, str] = {}
    for place, (entry, array) in enumerate(items):
        if entry.kind == "device":
            memory: Hashable = array.address
        elif entry.kind == "numpy":
            memory = array.ctypes.data, array.strides
        else:
            memory = array.device, array.data_ptr(), array.stride(), array.is_conj(), array.is_neg()
        original = first.setdefault((memory, *entry[1:]), entry.name)
        if original != entry.name and entry.nbytes:
            items[place] = entry._replace(tied_to=original), array
    return items
