"""split and subgroup: communicators of some of a parent communicator's ranks.

The host engine makes the new communicator from its parent, for which the members twice exchange a
64-bit word. On a chip, and wherever the engine declines, the members meet through a root info.
"""

from __future__ import annotations

import contextlib
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from . import _core, _methods, _monitor, _objects
from ._errors import HcclError

if TYPE_CHECKING:
    from ._communicator import Communicator

Exchange = Callable[[int], Sequence[int] | None]


def split(
    comm: Communicator, color: object, key: int, config: _core.HcclCommConfig
) -> Communicator | None:
    """Return the communicator of the ranks that have this color."""
    choices = _objects.all_gather(comm, (color, key), _methods.SPLIT)
    keys = sorted(
        (k, rank) for rank, (c, k) in enumerate(choices) if c == color or rank == comm.rank
    )
    members = [rank for _, rank in keys]

    def exchange(word: int) -> list[int] | None:
        words = comm.all_gather(array("Q", [word]), _words(comm.size), _as=_methods.SPLIT)
        return None if 0 in words else [words[rank] for rank in members]

    if color is None and not _core.needs_device_memory() and exchange(1) and exchange(1):
        return None
    if color is not None and (part := _from_parent(comm, members, config, exchange)):
        return part
    invitation = comm._invite() if color is not None and members[0] == comm.rank else None
    with _discarded_on_failure(invitation, comm):
        invitations = _objects.all_gather(comm, invitation, _methods.SPLIT)
    return None if color is None else comm._part(members, config, invitations[members[0]])


def subgroup(comm: Communicator, members: list[int], config: _core.HcclCommConfig) -> Communicator:
    """Return the communicator of the members, who talk only through the first of them."""
    first, *others = members
    # The engine compares tags, so a tag made from `members` catches ranks whose lists differ.
    tag, method = zlib.crc32(str(members).encode()), _methods.SUBGROUP

    def ask_first(question: Any, answer: Any) -> Any:
        comm.send(question, first, tag=tag, _as=method)
        return comm.recv(answer, first, tag=tag, _as=method)

    def answer_others(answer: Any) -> None:
        comm.batch_send_recv([(answer, peer, tag) for peer in others], _as=method)

    def collect(own: int) -> array[int]:
        words = array("Q", [own] * len(members))
        places = [(memoryview(words)[i : i + 1], peer, tag) for i, peer in enumerate(others, 1)]
        comm.batch_send_recv(recvs=places, _as=method)
        return words

    def exchange(word: int) -> array[int] | None:
        if comm.rank == first:
            answer_others(words := collect(word))
        else:
            words = ask_first(array("Q", [word]), _words(len(members)))
        return None if 0 in words else words

    if part := _from_parent(comm, members, config, exchange):
        return part
    if comm.rank != first:
        blank = bytearray(_monitor.invitation_bytes())
        return comm._part(members, config, bytes(ask_first(_words(1), blank)))
    collect(0)  # A root info expires, so wait for all the members before making it.
    invitation = comm._invite()
    with _discarded_on_failure(invitation, comm):
        answer_others(invitation)
    return comm._part(members, config, invitation)


def _words(count: int) -> array[int]:
    return array("Q", bytes(8 * count))


def _from_parent(
    comm: Communicator, members: list[int], config: _core.HcclCommConfig, exchange: Exchange
) -> Communicator | None:
    if _core.needs_device_memory() or (handle := comm._split(members, config, exchange)) is None:
        return None
    return comm._child(handle, config.__getstate__()[0])


@contextlib.contextmanager
def _discarded_on_failure(invitation: bytes | None, comm: Communicator) -> Iterator[None]:
    """Use up the root info if the block fails. Its server would otherwise go on waiting."""
    try:
        yield
    except HcclError:
        if invitation is not None and not _core.needs_device_memory():
            with contextlib.suppress(HcclError):
                comm._of_job([0], 0, comm.device, None, None, invitation=invitation).close()
        raise
