"""The calls of broadcast_named.

For each bucket the root broadcasts a description, the ranks agree that none has failed, and the
bucket is broadcast. Meanwhile the root packs the next bucket, and the others hand over the last.
A failure waits for the next agreement, so that every rank raises after the same call.
"""

from __future__ import annotations

import operator
import struct
from array import array
from collections.abc import Callable
from typing import Any

from .. import _core, _methods
from . import description
from .buckets import Buffers, check_available
from .description import PLACES, Entry, padded
from .packing import Bucket, Packer

Pairs = list[tuple[str, Any]]

_MOST_DESCRIPTION_BYTES = 1 << 28
# Whether the rank has on_bucket; its failure's place in _KINDS, from 1; and that failure's text.
_VOTE = struct.Struct("?B254s")
_KINDS = MemoryError, TypeError, ValueError, RuntimeError


class _Exchange:
    """As a context, it keeps an exception for the next agreement."""

    def __init__(self, comm: _core.Communicator, root: int) -> None:
        self.comm = comm
        self.root = root
        self.buffers = Buffers(comm, root)
        self.failure: Exception | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.failure = self.failure or error
        return True

    def share(self, text: bytes = b"") -> bytes:
        """Return the root's text."""
        self.buffers.broadcast(length := array("q", [len(text)]))
        if not 0 <= length[0] <= _MOST_DESCRIPTION_BYTES:
            raise ValueError(f"the root's description of its arrays has {length[0]:,} bytes")
        self.buffers.broadcast(shared := bytearray(text or length[0]))
        return bytes(shared)

    def agree(self, is_streaming: bool = False) -> bool:
        """Raise if any rank has failed, or else return whether any is streaming."""
        failure, self.failure = self.failure, None
        kind = next(
            (i for i, each in enumerate(_KINDS, 1) if isinstance(failure, each)), len(_KINDS)
        )
        text = f"{type(failure).__name__}: {failure}".encode(errors="replace")
        own = _VOTE.pack(is_streaming, 0 if failure is None else kind, text)
        method = _methods.BROADCAST_NAMED.with_root(self.root)
        votes = list(_VOTE.iter_unpack(self.comm.all_gather(own, _as=method)))
        if failure is not None:
            raise failure
        for rank, (_, kind, text) in enumerate(votes):
            if kind:
                cause = text.rstrip(b"\0").decode(errors="replace")
                raise _KINDS[min(kind, len(_KINDS)) - 1](
                    f"broadcast_named failed on rank {rank}: {cause}"
                )
        return any(vote[0] for vote in votes)


def broadcast(
    comm: _core.Communicator,
    items: Any,
    root: int,
    on_bucket: Callable[[Pairs], object] | None,
    bucket_bytes: int,
) -> dict[str, Any] | None:
    """Do what Communicator.broadcast_named says."""
    exchange, is_root = _Exchange(comm, root), comm.rank == root
    with exchange:
        if is_root == (items is None):
            raise TypeError("items must be the named arrays on the root, and None on the others")
        if not (on_bucket is None or callable(on_bucket)):
            raise TypeError(f"on_bucket must be a function, not {type(on_bucket).__name__}")
        if operator.index(bucket_bytes) < 1:
            raise ValueError(f"bucket_bytes is {bucket_bytes}, but must be positive")
    is_streaming = exchange.agree(on_bucket is not None and not is_root)
    if is_root:
        _send(exchange, Packer(exchange.buffers, comm.device, bucket_bytes, is_streaming), items)
        return None
    return _receive(exchange, on_bucket)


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

    def hand_over() -> None:
        if on_bucket is not None and arrived and exchange.failure is None:
            with exchange:
                on_bucket(arrived)

    while True:
        exchange.buffers.finish()
        text = exchange.share()
        spans: list[Any] = []
        arriving: Pairs = []
        with exchange:
            entries, host_bytes = description.decode(text)
            check_available(0 if on_bucket else host_bytes)
            spans, arriving = _allocate(exchange.buffers, entries, {} if on_bucket else kept)
        if not arriving:
            hand_over()
        exchange.agree()
        if not arriving:
            return None if on_bucket else kept
        exchange.buffers.start(spans)
        hand_over()
        arrived = arriving


def _allocate(
    buffers: Buffers, entries: list[Entry], known: dict[str, Any]
) -> tuple[list[Any], Pairs]:
    """Return the spans that receive a bucket, and its arrays, which are also added to `known`."""
    if not entries:
        return [], []
    sizes = [entry.nbytes for entry in entries]
    place = next((PLACES[entry.kind] for entry in entries if entry.tied_to is None), "host")
    buffer = buffers.allocate(place, sum(map(padded, sizes)))
    # Where the next packed array goes, and the next of the others.
    packed, apart = 0, sum(padded(n) for e, n in zip(entries, sizes, strict=True) if e.is_packed)
    spans = [buffer[:apart]] if apart else []
    for entry, nbytes in zip(entries, sizes, strict=True):
        if entry.name in known or (entry.tied_to is not None and entry.tied_to not in known):
            raise ValueError(f"the root's description of {entry.name!r} is malformed")
        if entry.tied_to is not None:
            known[entry.name] = known[entry.tied_to]
        elif entry.is_packed:
            known[entry.name] = buffers.view(buffer, packed, entry)
            packed += padded(nbytes)
        else:
            known[entry.name] = array = buffers.view(buffer, apart, entry)
            spans.append(array if place == "device" else buffer[apart : apart + nbytes])
            apart += padded(nbytes)
    return spans, [(entry.name, known[entry.name]) for entry in entries]
