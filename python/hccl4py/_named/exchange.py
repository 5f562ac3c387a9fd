"""The calls of broadcast_named.

For each bucket the root broadcasts a description, the ranks agree that none has failed, and the
bucket is broadcast. Meanwhile the root packs the next bucket, and the other ranks deliver the
previous bucket. A failure is kept until the next agreement, so that every rank raises after the
same call.
"""

from __future__ import annotations

import struct
import traceback
import types
from collections.abc import Callable
from typing import Any

from .. import _core, _methods
from . import description
from .buckets import Buffers, check_available
from .description import PLACES, Entry, padded
from .packing import Bucket, Item, Packer

Pairs = list[tuple[str, Any]]

_MOST_DESCRIPTION_BYTES = 1 << 28
# A rank's flags; its failure's place in _KINDS, from 1, or 0 for none; and that failure's text.
_VOTE = struct.Struct("BB254s")
_STREAMS, _IS_FAR = 1, 2
_KINDS = MemoryError, TypeError, ValueError, RuntimeError


class _Exchange:
    """One rank's state. `with exchange` catches and keeps an exception for the next agreement."""

    def __init__(self, comm: _core.Communicator, root: int) -> None:
        self.comm = comm
        self.root = root
        self.buffers = Buffers(comm, root)
        self.failure: Exception | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> bool:
        if not isinstance(error, Exception):
            if error is not None:
                self.comm.abort()  # As Ctrl-C does in any call.
            return False
        self.failure = error if self.failure is None else self.failure
        return True

    def share(self, text: bytes = b"") -> bytes:
        """Return the root's text."""
        self.buffers.broadcast(field := bytearray(len(text).to_bytes(8, "little")))
        length = int.from_bytes(field, "little")
        if length > _MOST_DESCRIPTION_BYTES:
            raise ValueError(f"the root's description of its arrays has {length:,} bytes")
        self.buffers.broadcast(shared := bytearray(text or length))
        return bytes(shared)

    def agree(self, flags: int = 0) -> int:
        """Raise if any rank has failed, or else return the union of the ranks' flags."""
        own = _VOTE.pack(flags, 0, b"") if self.failure is None else _vote_for(self.failure)
        method = _methods.BROADCAST_NAMED.with_root(self.root)
        try:
            votes = self.comm.all_gather(own, _as=method)
            if self.failure is not None:
                raise self.failure
        finally:
            self.failure = None  # Its traceback holds the buckets.
        for rank, (theirs, kind, text) in enumerate(_VOTE.iter_unpack(votes)):
            if kind:
                cause = text.rstrip(b"\0").decode(errors="replace")
                error = _KINDS[min(kind, len(_KINDS)) - 1]
                raise error(f"broadcast_named failed on rank {rank}: {cause}")
            flags |= theirs
        return flags


def _vote_for(failure: Exception) -> bytes:
    kind = next((i for i, each in enumerate(_KINDS, 1) if isinstance(failure, each)), len(_KINDS))
    text = "".join(traceback.format_exception_only(failure)).strip()
    return _VOTE.pack(0, kind, text.encode(errors="replace"))


def broadcast(
    comm: _core.Communicator,
    items: Any,
    root: int,
    on_bucket: Callable[[Pairs], object] | None,
    bucket_bytes: int | None,
) -> dict[str, Any] | None:
    """Do what Communicator.broadcast_named says."""
    exchange, is_root = _Exchange(comm, root), comm.rank == root
    with exchange:
        if is_root == (items is None):
            raise TypeError("items must be the named arrays on the root, and None on the others")
        if not (on_bucket is None or callable(on_bucket)):
            raise TypeError(f"on_bucket must be a function, not {type(on_bucket).__name__}")
        if not (bucket_bytes is None or (hasattr(bucket_bytes, "__index__") and bucket_bytes > 0)):
            raise ValueError(f"bucket_bytes is {bucket_bytes!r}, but must be a positive integer")
    is_far = comm.local_rank != comm.rank or _core.needs_device_memory()
    flags = exchange.agree(_STREAMS * (on_bucket is not None and not is_root) | _IS_FAR * is_far)
    if not is_root:
        return _receive(exchange, on_bucket)
    # Through shared memory a bucket had best stay in the cache. Elsewhere each call costs more.
    bucket_bytes = bucket_bytes or (64 if flags & _IS_FAR else 8) << 20
    _send(exchange, Packer(comm, exchange.buffers, bucket_bytes, bool(flags & _STREAMS)), items)
    return None


def _send(exchange: _Exchange, packer: Packer, items: Any) -> None:
    buckets = packer.buckets(items)
    while True:
        bucket = Bucket()
        with exchange:
            bucket = next(buckets, bucket)
        exchange.buffers.finish()
        exchange.share(description.encode(bucket.entries, packer.host_bytes))
        packer.host_bytes = 0
        exchange.agree()
        if not bucket.entries:
            return
        # The program may change its own memory as soon as it is asked for the next item.
        (exchange.buffers.broadcast if bucket.unpacked else exchange.buffers.start)(bucket.spans())


def _receive(
    exchange: _Exchange, on_bucket: Callable[[Pairs], object] | None
) -> dict[str, Any] | None:
    kept: dict[str, Any] = {}
    arrived: Pairs = []
    arriving: list[Item] = []

    def hand_over() -> None:
        if on_bucket is not None and arrived and exchange.failure is None:
            with exchange:
                _check_has_run(on_bucket(arrived))

    while True:
        exchange.buffers.finish()
        with exchange:
            arrived = _collect(arriving, {} if on_bucket else kept)
        arriving = []
        text = exchange.share()
        with exchange:
            entries, host_bytes = description.decode(text)
            check_available(0 if on_bucket else host_bytes)
            spans, arriving = _allocate(exchange.buffers, entries, kept)
        if not arriving:
            hand_over()
        exchange.agree()
        if not arriving:
            return None if on_bucket else kept
        exchange.buffers.start(spans)
        hand_over()
        arrived, spans = [], []


def _check_has_run(result: object) -> None:
    if isinstance(result, types.CoroutineType | types.GeneratorType):
        result.close()
        raise TypeError("on_bucket must do its work when called, and so cannot be async or yield")


def _allocate(
    buffers: Buffers, entries: list[Entry], earlier: dict[str, Any]
) -> tuple[list[Any], list[Item]]:
    """Return the spans that receive a bucket, and the arrays that lie in them."""
    place = next((PLACES[entry.kind] for entry in entries if entry.tied_to is None), "host")
    # The offsets of the next packed array and of the next unpacked array.
    packed, apart = 0, sum(padded(entry.nbytes) for entry in entries if entry.is_packed)
    nbytes = sum(padded(entry.nbytes) for entry in entries) if place == "host" else apart
    buffer = buffers.allocate(place, nbytes) if entries else None
    spans = [buffer[:apart]] if buffer is not None and apart else []
    items: list[Item] = []
    names = set()
    for entry in entries:
        is_known = [name in names or name in earlier for name in (entry.name, entry.tied_to)]
        if is_known != [False, entry.tied_to is not None]:
            raise ValueError(f"the root's description of {entry.name!r} is malformed")
        names.add(entry.name)
        if entry.tied_to is not None:
            array = None
        elif entry.is_packed:
            array = buffers.view(buffer, packed, entry)
            packed += padded(entry.nbytes)
        else:
            array, span = buffers.apart(buffer, apart, entry)
            spans.append(span)
            apart += padded(entry.nbytes)
        items.append((entry, array))
    return spans, items


def _collect(items: list[Item], known: dict[str, Any]) -> Pairs:
    """Return the arrays of a bucket that has arrived, and add them to `known`."""
    for entry, array in items:
        if entry.tied_to is not None:
            array = known[entry.tied_to]
        elif entry.kind == "npu" and entry.is_packed:
            array = array.clone()  # Views would share a storage, which torch.save refuses.
        known[entry.name] = array
    return [(entry.name, known[entry.name]) for entry, _ in items]
