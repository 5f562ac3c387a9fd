"""Python objects, sent as pickles: first their lengths, and then their bytes."""

from __future__ import annotations

import itertools
import pickle
import threading
from array import array
from collections.abc import Mapping, Sequence, Set, Sized
from typing import Any

from . import _methods
from ._core import Communicator, Work, _Method

# In place of a length. The failure is raised only after the other ranks have been told.
_UNPICKLABLE = -1
_NOT_ONE_FOR_EACH = -2
_MOST_PADDING_BYTES = 1 << 16


def _dump(obj: object) -> tuple[bytes, int, Exception | None]:
    try:
        payload = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        return b"", _UNPICKLABLE, error
    return payload, len(payload), None


def _check_pickled(lengths: Sequence[int], failure: Exception | None, first_rank: int = 0) -> None:
    if failure is not None:
        raise failure
    if _UNPICKLABLE in lengths:
        rank = first_rank + lengths.index(_UNPICKLABLE)
        raise pickle.PicklingError(
            f"the object of rank {rank} does not pickle; see that rank's error"
        )


def _load_all(joined: bytearray, strides: Sequence[int]) -> list[Any]:
    """A pickle knows its own end."""
    view = memoryview(joined)
    return [pickle.loads(view[start:]) for start in itertools.accumulate(strides[:-1], initial=0)]


def broadcast(comm: Communicator, obj: object, root: int) -> Any:
    """Return the root's object."""
    method, is_root = _methods.BROADCAST_OBJECT, comm.rank == root
    payload, length, failure = _dump(obj) if is_root else (b"", 0, None)
    lengths = array("q", [length])
    comm.broadcast(lengths, root=root, _as=method)
    _check_pickled(lengths, failure, root)
    received = comm.broadcast(payload if is_root else bytearray(lengths[0]), root=root, _as=method)
    return obj if is_root else pickle.loads(received)


def all_gather(
    comm: Communicator, obj: object, method: _Method = _methods.ALL_GATHER_OBJECT
) -> list[Any]:
    """Return every rank's object."""
    payload, length, failure = _dump(obj)
    lengths = comm.all_gather(array("q", [length]), _as=method)
    _check_pickled(lengths, failure)
    # Not every chip and release has all_gather_v. Pickles of like sizes are padded, and others are
    # exchanged pair by pair, so that one large object costs no more than its own size.
    longest, total = max(lengths), sum(lengths)
    if longest * comm.size <= 2 * total + _MOST_PADDING_BYTES:
        joined: Any = comm.all_gather(payload.ljust(longest, b"\0"), _as=method)
        return _load_all(joined, [longest] * comm.size)
    joined = bytearray(total)
    comm.all_to_all_v(
        payload, joined, [length] * comm.size, lengths, send_displs=[0] * comm.size, _as=method
    )
    return _load_all(joined, lengths)


def gather(comm: Communicator, obj: object, root: int) -> list[Any] | None:
    """Return every rank's object on the root."""
    method = _methods.GATHER_OBJECT
    payload, length, failure = _dump(obj)
    lengths = comm.all_gather(array("q", [length]), _as=method.with_root(comm._to_root(root)))
    _check_pickled(lengths, failure)
    joined = comm.gather_v(payload, None, lengths, root=root, _as=method)
    return None if joined is None else _load_all(joined, lengths)


def _has_one_for_each(objs: Any, size: int) -> bool:
    is_sequence = isinstance(objs, Sized) and not isinstance(objs, Mapping | Set | str)
    return is_sequence and len(objs) == size


def scatter(comm: Communicator, objs: Any, root: int) -> Any:
    """Return this rank's object of the root's."""
    method = _methods.SCATTER_OBJECT
    joined = lengths = failure = None
    if comm.rank == root and not _has_one_for_each(objs, comm.size):
        lengths = array("q", [_NOT_ONE_FOR_EACH] * comm.size)
    elif comm.rank == root:
        payloads, sizes, failures = zip(*map(_dump, objs), strict=True)
        failure = next((each for each in failures if each is not None), None)
        lengths = array("q", sizes if failure is None else [_UNPICKLABLE] * comm.size)
        joined = b"".join(payloads)
    own = comm.scatter(lengths, array("q", [0]), root=root, _as=method)
    if own[0] == _NOT_ONE_FOR_EACH:
        raise ValueError(
            f"objs must be a sequence of {comm.size} objects on the root, one for each rank"
        )
    _check_pickled(own, failure, root)
    return pickle.loads(comm.scatter_v(joined, bytearray(own[0]), lengths, root=root, _as=method))


def _turn(comm: Communicator, direction: str, peer: int) -> threading.RLock:
    """An object is two transfers, which another thread's must not come between."""
    locks: dict[tuple[str, int], threading.RLock] = vars(comm).setdefault("_object_locks", {})
    return locks.setdefault((direction, peer), threading.RLock())


def send(comm: Communicator, obj: object, peer: int) -> None:
    """Send an object."""
    payload = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    with _turn(comm, "send", peer):
        comm.send(array("q", [len(payload)]), peer, _as=_methods.SEND_OR_RECV_OBJECT)
        comm.send(payload, peer, _as=_methods.SEND_OR_RECV_OBJECT)


def recv(comm: Communicator, peer: int) -> Any:
    """Return the peer's next object."""
    with _turn(comm, "recv", peer):
        (length,) = comm.recv(array("q", [0]), peer, _as=_methods.SEND_OR_RECV_OBJECT)
        payload = comm.recv(bytearray(length), peer, _as=_methods.SEND_OR_RECV_OBJECT)
    return pickle.loads(payload)


def start_recv(comm: Communicator, peer: int) -> Work[Any]:
    """Return a Work for the peer's next object."""
    with _turn(comm, "recv", peer):
        work = comm._recv_sized(bytearray(), peer, async_op=True, _as=_methods.SEND_OR_RECV_OBJECT)
    work._convert_with(pickle.loads)
    return work
