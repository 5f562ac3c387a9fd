"""Getting a root info from the first rank to the others, through one of torch's stores.

The store is torchrun's, or that of a torch process group. It may outlive the ranks,
and they may have tried before, so each try of the first rank is a round with a random name:

    "state"            the round; in the end also its root info, or its failure
    "ROUND/RANK"       there while that rank waits in the round
    "ROUND/objection"  why a rank cannot join. It counts once the first rank has seen it.

A rank joins whichever round is open. The root info is made only when all have, since an init on a
chip can neither be cancelled nor say who is missing. A round ends by one compare-and-set, so all
its ranks see the same end.
"""

from __future__ import annotations

import hashlib
import hmac
import json
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from .. import _core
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
    """Protects the root info in a store that anyone can reach. A private store needs none."""

    value: bytes = b""
    advice: str = "This rank uses none; set HCCL4PY_SECRET to the same text on every rank"

    def proof(self, message: str) -> str:
        """Return what only those who have the secret can say of the message."""
        return hmac.digest(self.value, message.encode(), "sha256").hex()

    def mask(self, data: bytes, nonce: str) -> bytes:
        """Encrypt or decrypt."""
        pad = hashlib.shake_256(self.proof(f"mask {nonce}").encode()).digest(len(data))
        return (int.from_bytes(data, "big") ^ int.from_bytes(pad, "big")).to_bytes(len(data), "big")


NO_SECRET = Secret()


class Rendezvous:
    """One rank's part. `ranks` are the members' ranks in the job, and `host` has the store."""

    def __init__(
        self,
        store: Store,
        host: str,
        rank: int,
        ranks: Sequence[int],
        deadline: Deadline,
        secret: Secret = NO_SECRET,
    ) -> None:
        self._store = store
        self._rank = rank
        self._ranks = ranks
        self._deadline = deadline
        self._secret = secret
        self._own = Entry.own(host)
        self._nonce = os.urandom(8).hex()
        self._key = ""
        """The one that this rank has made in its round."""

    def lead(self) -> Outcome:
        """Do the first rank's part."""
        name = self._nonce
        opened = json.dumps(
            {"round": name, "size": len(self._ranks), "proof": self._secret.proof(name)}
        )
        while self._store.compare_set(_STATE, self._read(_STATE), opened) != opened.encode():
            pass  # A rank has just ended an old round.
        try:
            entries = self._collect(opened)
            choose_address(self._own, peer := peer_of_first(entries))
            masked = self._secret.mask(bytes(_core.get_root_info()), name).hex()
        except HcclError as error:
            self._end(opened, for_peers(error))
            raise
        ending = {"root_info": masked, "proof": self._secret.proof(name + masked), "peer": peer}
        return self._outcome(self._end(opened, {**ending, "local_ranks": local_ranks(entries)}))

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

    def _collect(self, opened: str) -> list[Entry]:
        entries = {0: self._own}
        keys = {rank: f"{self._nonce}/{rank}" for rank in range(1, len(self._ranks))}
        while True:
            for rank in keys.keys() - entries.keys():
                if entry := self._read(keys[rank]):
                    entries[rank] = Entry(*json.loads(entry)[1:])
                    self._deadline.note_progress()
            # A rank that gives up ends the round before it leaves, so this is looked at first.
            have_stayed = self._store.check([keys[rank] for rank in entries if rank])
            if (state := self._read(_STATE)) != opened:
                raise error_in(json.loads(state or "{}"))
            if objection := self._read(f"{self._nonce}/objection"):
                raise bad_environment(objection)
            if not have_stayed:
                gone = [rank for rank in self._missing(self._nonce) if rank in entries]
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
        self._check_proof(state)
        key, entry = f"{state['round']}/{self._rank}", json.dumps([self._nonce, *self._own])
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

    def _check_proof(self, state: dict[str, Any]) -> None:
        expected = self._secret.proof(state["round"] + state.get("root_info", ""))
        if not hmac.compare_digest(state["proof"], expected):
            raise bad_environment(
                f"this rank and rank 0 have different secrets. {self._secret.advice}"
            )

    def _end(self, opened: str, ending: dict[str, Any]) -> dict[str, Any]:
        """End the round unless another rank has, and return the state."""
        ended = json.dumps(json.loads(opened) | ending)
        return dict(json.loads(self._store.compare_set(_STATE, opened, ended)))

    def _outcome(self, state: dict[str, Any]) -> Outcome:
        if "root_info" not in state:
            raise error_in(state)
        if self._key.endswith("/objection"):  # It came too late.
            raise _repeated(self._rank)
        self._check_proof(state)
        choose_address(self._own, state["peer"])
        root_info = self._secret.mask(bytes.fromhex(state["root_info"]), state["round"])
        return Outcome(root_info, state["local_ranks"][self._rank])

    def _read(self, key: str) -> str:
        # Unlike get, this does not wait for a key that is absent, and gives back what it expected.
        value = self._store.compare_set(key, "-", "-").decode()
        return "" if value == "-" else value

    def _missing(self, name: str) -> list[int]:
        others = range(1, len(self._ranks))
        return [rank for rank in others if not self._store.check([f"{name}/{rank}"])] or [0]

    def _name(self, missing: list[int]) -> str:
        return f"missing: {name_ranks([self._ranks[rank] for rank in missing])}"

    def _time_out(self, missing: list[int]) -> HcclError:
        return self._deadline.error(self._name(missing), missing)


def secret_for_torchs_store(spans_machines: bool) -> Secret:
    """Under torchrun, access to its store stands for the key file."""
    is_torchruns = text("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if spans_machines and (text("HCCL4PY_SECRET") or not is_torchruns):
        return Secret(*_core.secret())
    return NO_SECRET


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
