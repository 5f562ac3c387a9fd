"""Python objects, as a frame and then any parts; src/binding/comm/objects.h defines both."""

from __future__ import annotations

import pickle
import struct
import threading
from array import array
from collections.abc import Callable, Mapping, Sequence, Set, Sized
from typing import Any

from . import _methods
from ._core import (
    FRAME_BYTES,
    Communicator,
    Work,
    _Joined,
    _Method,
    empty_bytes,
    needs_device_memory,
    pack_object,
    unpack_frames,
)

_SIZES_BYTES = 16
_SIZES = struct.Struct(f"<qq{FRAME_BYTES - _SIZES_BYTES}x")  # The table's and the pickle's size.
# Codes sent in place of a pickle's size. A rank raises only after telling the other ranks.
_UNPICKLABLE = -1
_NOT_ONE_FOR_EACH = -2
_SOME_HAVE_PARTS = -3

Parts = Sequence[Any]


def _pack(obj: object) -> tuple[bytes, Parts, Exception | None]:
    try:
        return *pack_object(obj), None
    except Exception as error:
        return _SIZES.pack(0, _UNPICKLABLE), (), error


def _check_pickled(frames: Any, failure: Exception | None, first_rank: int = 0) -> None:
    if failure is not None:
        raise failure
    for rank, (_, size) in enumerate(_SIZES.iter_unpack(frames), first_rank):
        if size == _UNPICKLABLE:
            raise pickle.PicklingError(
                f"the object of rank {rank} does not pickle; see that rank's error"
            )


def _part(parts: Parts, index: int) -> Any:
    return parts[index] if index < len(parts) else b""


def _by_rank(blocks: list[Any]) -> Any:
    return _Joined(blocks, is_by_rank=True)


def _load(frames: Any, index: int, own_pickle: bytearray, buffers: Parts) -> Any:
    start = index * FRAME_BYTES
    return pickle.loads(
        own_pickle or frames[start + _SIZES_BYTES : start + FRAME_BYTES], buffers=buffers
    )


def _receive_parts(
    frames: Any, wanted: Sequence[int], move: Callable[[int, list[bytearray]], object]
) -> list[Any]:
    """Return the objects of the `wanted` frames. All ranks must have the same frames.

    `move(index, outs)` makes the call that carries that part of every object. `outs` has an array
    for each frame, which is empty if the part is not wanted.
    """
    heads = [*_SIZES.iter_unpack(frames)]

    def carry(index: int, sizes: list[int]) -> list[bytearray]:
        move(index, outs := [*map(empty_bytes, sizes)])
        return outs

    count = max(heads)[0] // 8
    sizes = [head if each in wanted else (0, 0) for each, head in enumerate(heads)]
    tables = [array("q", table) for table in carry(0, [size for size, _ in sizes])] if count else []
    pickles = carry(1, [size for _, size in sizes])
    buffers = [carry(2 + i, [_part(table, i) or 0 for table in tables]) for i in range(count)]
    return [
        _load(frames, each, pickles[each], [outs[each] for outs in buffers] if count else ())
        for each in wanted
    ]


def broadcast(comm: Communicator, obj: object, root: int) -> Any:
    """Return the root's object."""
    method, is_root = _methods.BROADCAST_OBJECT, comm.rank == root
    frame, parts, failure = _pack(obj) if is_root else (bytearray(FRAME_BYTES), (), None)
    comm.broadcast(frame, root=root, _as=method)
    if is_root and failure is None:
        for part in filter(None, parts):
            comm.broadcast(part, root=root, _as=method)
        return obj
    if small := unpack_frames(frame):
        return small[0]
    _check_pickled(frame, failure, root)
    return _receive_parts(
        frame, [0], lambda _, outs: comm.broadcast(outs[0], root=root, _as=method)
    )[0]


def all_gather(
    comm: Communicator, obj: object, method: _Method = _methods.ALL_GATHER_OBJECT
) -> list[Any]:
    """Return every rank's object."""
    frame, parts, failure = _pack(obj)
    frames: Any = comm.all_gather(frame, bytearray(FRAME_BYTES * comm.size), _as=method)
    return unpack_frames(frames) or _all_gather_parts(comm, frames, parts, failure, method)


def _all_gather_parts(
    comm: Communicator, frames: Any, parts: Parts, failure: Exception | None, method: _Method
) -> list[Any]:
    def move(index: int, outs: list[bytearray]) -> None:
        x, out, counts = _part(parts, index), _by_rank(outs), [*map(len, outs)]
        if needs_device_memory():  # Not every chip and release has all_gather_v.
            sent, displs = [len(x)] * comm.size, [0] * comm.size
            comm.all_to_all_v(x, out, sent, counts, send_displs=displs, _as=method)
        else:
            comm.all_gather_v(x, out, counts, _as=method)

    _check_pickled(frames, failure)
    return _receive_parts(frames, range(comm.size), move)


def gather(comm: Communicator, obj: object, root: int) -> list[Any] | None:
    """Return every rank's object on the root."""
    method, is_root = _methods.GATHER_OBJECT, comm._to_root(root) == comm.rank
    frame, parts, failure = _pack(obj)
    frames: Any = comm.all_gather(
        frame, bytearray(FRAME_BYTES * comm.size), _as=method.with_root(root)
    )
    if not any(size for _, size in _SIZES.iter_unpack(frames)):
        return unpack_frames(frames) if is_root else None
    _check_pickled(frames, failure)

    def move(index: int, outs: list[bytearray]) -> None:
        out, counts = (_by_rank(outs), [*map(len, outs)]) if is_root else (None, None)
        comm.gather_v(_part(parts, index), out, counts, root=root, _as=method)

    return _receive_parts(frames, range(comm.size * is_root), move) or None


def _has_one_for_each(objs: Any, size: int) -> bool:
    is_sequence = isinstance(objs, Sized) and not isinstance(objs, Mapping | Set | str)
    return is_sequence and len(objs) == size


def scatter(comm: Communicator, objs: Any, root: int) -> Any:
    """Return this rank's entry of the root's `objs`."""
    method, is_root = _methods.SCATTER_OBJECT, comm.rank == root
    frames = sent = failure = None
    if is_root and not _has_one_for_each(objs, comm.size):
        sent = _SIZES.pack(0, _NOT_ONE_FOR_EACH) * comm.size
    elif is_root:
        each_frame, each_parts, failures = zip(*map(_pack, objs), strict=True)
        failure = next((each for each in failures if each is not None), None)
        frames = sent = b"".join(each_frame)
        if failure is not None or any(each_parts):
            sent = _SIZES.pack(0, _SOME_HAVE_PARTS if failure is None else _UNPICKLABLE) * comm.size
    own = comm.scatter(sent, bytearray(FRAME_BYTES), root=root, _as=method)
    if small := unpack_frames(own):
        return small[0]
    if _SIZES.unpack(own)[1] == _NOT_ONE_FOR_EACH:
        raise ValueError(
            f"objs must be a sequence of {comm.size} objects on the root, one for each rank"
        )
    _check_pickled(own, failure, root)

    def move(index: int, outs: list[bytearray]) -> None:
        blocks = [_part(parts, index) for parts in each_parts] if is_root else None
        x, counts = (_by_rank(blocks), [*map(len, blocks)]) if blocks else (None, None)
        comm.scatter_v(x, outs[comm.rank], counts, root=root, _as=method)

    every = comm.broadcast(frames or bytearray(FRAME_BYTES * comm.size), root=root, _as=method)
    return _receive_parts(every, [comm.rank], move)[0]


class Turns(dict[tuple[str, int], Any]):
    """A lock for each direction and peer, so that two threads' objects do not interleave."""

    def __missing__(self, key: tuple[str, int]) -> Any:
        return self.setdefault(key, threading.RLock())


def send(comm: Communicator, turns: Turns, obj: object, peer: int) -> None:
    """Send an object."""
    frame, parts = pack_object(obj)
    with turns["send", peer]:
        comm.send(frame, peer, _as=_methods.SEND_OR_RECV_OBJECT)
        for part in parts:
            if part:
                comm.send(part, peer, _as=_methods.SEND_OR_RECV_OBJECT)


def recv(comm: Communicator, turns: Turns, peer: int) -> Any:
    """Return the peer's next object."""
    method = _methods.SEND_OR_RECV_OBJECT
    with turns["recv", peer]:
        frame = comm.recv(bytearray(FRAME_BYTES), peer, _as=method)
        table_bytes, pickle_bytes = _SIZES.unpack(frame)
        if not pickle_bytes:
            return pickle.loads(frame[_SIZES_BYTES:])
        table = comm.recv(empty_bytes(table_bytes), peer, _as=method) if table_bytes else b""
        sizes = pickle_bytes, *array("q", table)
        parts = [comm.recv(empty_bytes(size), peer, _as=method) for size in sizes]
    return pickle.loads(parts[0], buffers=parts[1:])


def start_recv(comm: Communicator, turns: Turns, peer: int) -> Work[Any]:
    """Return a Work for the peer's next object."""
    method, frame = _methods.SEND_OR_RECV_OBJECT, bytearray(FRAME_BYTES)
    with turns["recv", peer]:
        first = comm.recv(frame, peer, async_op=True, _as=method)
        sizes = memoryview(frame)[:_SIZES_BYTES]
        work = comm._recv_parts([sizes], peer, async_op=True, _as=method)._joined(first)
    work._convert_with(lambda parts: _load(frame, 0, parts[2], parts[3:]))
    return work
