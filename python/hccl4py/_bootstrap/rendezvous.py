"""Getting a root info from the first rank to the others, through a key-value store.

The store is torchrun's, a torch process group's, the program's or Ray's. It may hold keys from
earlier attempts, so each attempt of the first rank is a round with a random name:

    "state"            the round; in the end also its root info, or its failure
    "ROUND/RANK"       present while that rank waits in the round
    "ROUND/objection"  why a rank cannot join. The first rank fails the round on seeing this key.

A rank joins whichever round is open. The root info is made only when all ranks have joined, since
an init on a chip can neither be cancelled nor say who is missing. A round ends by one
compare-and-set, so all its ranks see the same end.

Anyone who can reach the store can read it. So if the root info can be used from other machines, and
any rank distrusts the store, the root info is encrypted and authenticated with the secret. The
first rank decides that for all, since the ranks may have been launched in different ways.
"""

from __future__ import annotations

import hashlib
import hmac
import json
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from .. import _backend, _core, _monitor
from .._enums import HcclResult
from .._errors import HcclError
from .._words import name_ranks
from .deadline import Deadline
from .machines import Entry, Outcome, choose_address, local_ranks, peer_of_first
from .variables import bad_environment, text

_STATE = "state"


class Store(Protocol):
    """The part of torch.distributed.Store that is needed."""

    def check(self, keys: list[str], /) -> bool: ...
    def compare_set(self, key: str, expected: str, value: str, /) -> bytes: ...
    def delete_key(self, key: str, /) -> object: ...


class Secret(NamedTuple):
    """What protects the root info in the store."""

    value: bytes
    advice: str

    def proof(self, message: str) -> str:
        """Return the message's HMAC under the secret."""
        return hmac.digest(self.value, message.encode(), "sha256").hex()

    def mask(self, data: bytes, nonce: str) -> bytes:
        """Encrypt or decrypt."""
        pad = hashlib.shake_256(self.proof(f"mask {nonce}").encode()).digest(len(data))
        return (int.from_bytes(data, "big") ^ int.from_bytes(pad, "big")).to_bytes(len(data), "big")


def own_secret() -> Secret:
    """Return HCCL4PY_SECRET, or else the user's key file, which is made if need be."""
    return Secret(*_core.secret())


class _Member(NamedTuple):
    """What a rank tells the first rank."""

    entry: Entry
    nonce: str
    """Rank 0 signs the nonce with the round's end, so that an old end cannot be replayed."""
    is_wary: bool
    """Whether the rank distrusts the store."""
    proof: str = ""
    """Shows that the rank has the secret; "" unless the rank expects an encrypted root info."""


class Rendezvous:
    """One rank's side of the rendezvous. `ranks` are the members' ranks in the job.

    `host` serves the store. `interface`, if given, is the network interface to use between
    machines, in place of the route's. If the store `is_trusted`, access to the store is enough,
    and the key file is not needed.
    """

    def __init__(
        self,
        store: Store,
        host: str,
        rank: int,
        ranks: Sequence[int],
        deadline: Deadline,
        interface: str = "",
        is_trusted: bool = False,
        secret: Callable[[], Secret] = own_secret,
    ) -> None:
        self._store = store
        self._rank = rank
        self._ranks = ranks
        self._deadline = deadline
        self._interface = interface
        self._secret = secret
        self._is_wary = bool(text("HCCL4PY_SECRET")) or not is_trusted
        self._own = Entry.own(host)
        self._nonce = os.urandom(8).hex()
        self._key = ""
        """The key that this rank has made in its round, and deletes on leaving."""

    def lead(self) -> Outcome:
        """Do the first rank's part."""
        own = {"size": len(self._ranks), "machine": self._own.machine, "is_wary": self._is_wary}
        opened = json.dumps({"round": self._nonce, **own})
        while self._store.compare_set(_STATE, self._read(_STATE), opened) != opened.encode():
            pass  # A rank has just ended an old round.
        try:
            members = self._collect(opened)
            entries = [member.entry for member in members]
            choose_address(self._own, peer := peer_of_first(entries), self._interface)
            places = {"peer": peer, "local_ranks": local_ranks(entries)}
            ending = self._seal(_monitor.invite(_core.get_root_info()), places, members)
        except HcclError as error:
            self._end(opened, for_peers(error))
            raise
        return self._outcome(self._end(opened, ending))

    def follow(self) -> Outcome:
        """Do the part of any other rank."""
        joined = None
        try:
            while True:
                stored = self._read(_STATE)
                state = json.loads(stored or '{"round": "", "result": 0}')
                is_open = not ("root_info" in state or "result" in state)
                is_joined = state["round"] == joined
                if is_joined and not is_open:
                    return self._outcome(state)
                if is_open and not is_joined:
                    self._join(state)
                    joined = state["round"]
                elif self._deadline.remaining() <= 0:
                    error = self._time_out(self._missing(state["round"]) if is_joined else [0])
                    if not is_joined:
                        raise error
                    if (state := self._end(stored, for_peers(error))).get("round") == joined:
                        return self._outcome(state)
                else:
                    if not is_joined and self._rank == 1 and self._deadline.is_warning_due():
                        self._deadline.warn(self._name([0]))
                    time.sleep(self._deadline.pause(len(self._ranks)))
        finally:
            self._leave()

    def forget(self) -> None:
        """On the first rank, once the communicator has been made: leave nothing in the store."""
        self._store.delete_key(_STATE)

    def _seal(
        self, root_info: bytes, places: dict[str, Any], members: list[_Member]
    ) -> dict[str, Any]:
        if not (any(member.is_wary for member in members) and _is_exposed(root_info)):
            return {**places, "root_info": root_info.hex()}
        secret = self._secret()
        for rank, member in enumerate(members):
            if member.proof and member.proof != secret.proof(f"join {self._nonce}"):
                cause = f"rank {self._ranks[rank]} and rank {self._ranks[0]} have different secrets"
                return {**for_peers(bad_environment(cause)), "blames_secret": True}
        masked = secret.mask(root_info, self._nonce).hex()
        ending = {**places, "root_info": masked, "nonces": [member.nonce for member in members]}
        return {**ending, "proof": secret.proof(_signed_part({**ending, "round": self._nonce}))}

    def _unseal(self, state: dict[str, Any]) -> bytes:
        root_info = bytes.fromhex(state["root_info"])
        if "proof" not in state and not (self._is_wary and _is_exposed(root_info)):
            return root_info
        secret = self._secret()
        if not hmac.compare_digest(state.get("proof", ""), secret.proof(_signed_part(state))):
            raise bad_environment(f"this rank and rank 0 have different secrets. {secret.advice}")
        if self._nonce not in state["nonces"]:
            raise bad_environment("the store holds the root info of another job, or an earlier one")
        return secret.mask(root_info, state["round"])

    def _collect(self, opened: str) -> list[_Member]:
        entries = {0: _Member(self._own, self._nonce, self._is_wary)}
        keys = {rank: f"{self._nonce}/{rank}" for rank in range(1, len(self._ranks))}
        while True:
            for rank in keys.keys() - entries.keys():
                if entry := self._read(keys[rank]):
                    place, *trust = json.loads(entry)
                    entries[rank] = _Member(Entry(*place), *trust)
                    self._deadline.note_progress()
            # A rank that times out ends the round and then deletes its key. So the keys are checked
            # before the state, or that rank's time-out could be reported as its death.
            have_stayed = self._store.check([keys[rank] for rank in entries if rank])
            if (state := self._read(_STATE)) != opened:
                raise error_in(json.loads(state or "{}"))
            if objection := self._read(f"{self._nonce}/objection"):
                raise bad_environment(objection)
            gone = [] if have_stayed else [r for r in self._missing(self._nonce) if r in entries]
            if gone:
                raise HcclError(
                    HcclResult.HCCL_E_REMOTE,
                    explanation=f"rank {self._ranks[gone[0]]} died or gave up during init",
                    peers=gone,
                )
            missing = sorted(keys.keys() - entries.keys())
            if not missing:
                return [entries[rank] for rank in sorted(entries)]
            if self._deadline.remaining() <= 0:
                raise self._time_out(missing)
            if self._deadline.is_warning_due():
                self._deadline.warn(self._name(missing))
            time.sleep(self._deadline.pause(len(self._ranks)))

    def _join(self, state: dict[str, Any]) -> None:
        self._leave()
        is_sealed = state["machine"] != self._own.machine and (self._is_wary or state["is_wary"])
        proof = self._secret().proof(f"join {state['round']}") if is_sealed else ""
        key = f"{state['round']}/{self._rank}"
        entry = json.dumps(_Member(self._own, self._nonce, self._is_wary, proof))
        objection = ""
        if state["size"] != len(self._ranks):
            objection = (
                f"the ranks disagree on their number: {state['size']} on rank 0, "
                f"but {len(self._ranks)} on rank {self._rank}"
            )
        elif self._store.compare_set(key, "", entry) != entry.encode():
            objection = _repeated(self._rank).explanation
        if objection:
            self._store.compare_set(key := f"{state['round']}/objection", "", objection)
        self._key = key
        self._deadline.note_progress()

    def _leave(self) -> None:
        if self._key:
            self._store.delete_key(self._key)
        self._key = ""

    def _end(self, opened: str, ending: dict[str, Any]) -> dict[str, Any]:
        """End the round unless another rank has, and return the state."""
        ended = json.dumps(json.loads(opened) | ending)
        return dict(json.loads(self._store.compare_set(_STATE, opened, ended)))

    def _outcome(self, state: dict[str, Any]) -> Outcome:
        if "root_info" not in state:
            error = error_in(state)
            if state.get("blames_secret"):
                error.explanation += f". {self._secret().advice}"
            raise error
        if self._key.endswith("/objection"):  # The objection came too late to fail the round.
            raise _repeated(self._rank)
        root_info = self._unseal(state)
        choose_address(self._own, state["peer"], self._interface)
        return Outcome(root_info, state["local_ranks"][self._rank])

    def _read(self, key: str) -> str:
        # Unlike get, compare_set does not wait for an absent key: it returns the expected value.
        value = self._store.compare_set(key, "-", "-").decode()
        return "" if value == "-" else value

    def _missing(self, name: str) -> list[int]:
        others = range(1, len(self._ranks))
        return [rank for rank in others if not self._store.check([f"{name}/{rank}"])] or [0]

    def _name(self, missing: list[int]) -> str:
        return f"missing: {name_ranks([self._ranks[rank] for rank in missing])}"

    def _time_out(self, missing: list[int]) -> HcclError:
        return self._deadline.error(self._name(missing), missing)


def _signed_part(state: dict[str, Any]) -> str:
    names = ("round", "root_info", "nonces", "peer", "local_ranks")
    return f"end {json.dumps([state.get(name) for name in names])}"


def _is_exposed(root_info: bytes) -> bool:
    """Return whether other machines may be able to use the root info."""
    return not _backend.load().is_engine or _core.opens_port(_core.HcclRootInfo(root_info))


def _repeated(rank: int) -> HcclError:
    return bad_environment(
        f"two processes are rank {rank}; if they are of two jobs, give each its own HCCL4PY_JOB_ID"
    )


def for_peers(error: HcclError) -> dict[str, Any]:
    """Return what the other ranks are told of rank 0's error."""
    is_shared = error.result in (HcclResult.HCCL_E_PARA, HcclResult.HCCL_E_TIMEOUT)
    result = error.result if is_shared else HcclResult.HCCL_E_REMOTE
    return {"result": int(result), "explanation": error.explanation, "peers": error.peers}


def error_in(state: dict[str, Any]) -> HcclError:
    """Return the error that `for_peers` described."""
    if "result" not in state:
        return _repeated(0)
    return HcclError(state["result"], explanation=state["explanation"], peers=state["peers"])
