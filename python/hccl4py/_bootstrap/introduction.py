"""Getting a root info from rank 0 to the others, through the engine's server in rank 0."""

from __future__ import annotations

import json
import os
import time
from typing import NamedTuple

from .. import _core, _monitor
from .._enums import HcclResult
from .._errors import HcclError
from . import addresses, machines
from .deadline import Deadline
from .machines import Entry, Outcome
from .rendezvous import error_in, for_peers, own_secret

_NONCE_BYTES = 16


class Meeting(NamedTuple):
    """Where the ranks meet, and which rank this is. With no `host`, all are on this machine."""

    host: str
    port: int
    job: str
    rank: int
    size: int
    source: str
    """For messages: `source` gave the rank, `job_setting` the job and `port_setting` the port."""
    job_setting: str
    port_setting: str
    keeps_to_loopback: bool = False


def meet(place: Meeting, deadline: Deadline) -> Outcome:
    """Retry until the deadline, since rank 0 may be absent, in its previous init, or retrying."""
    host, port = place.host, place.port
    where, told, latest = f" at {host} port {port}" if host else "", "", ""
    while True:
        ips, reason = addresses.to_try(host, place.rank == 0, place.keeps_to_loopback)
        codes = set()
        for ip in ips:
            try:
                return _introduce(ip, Entry.own(host), place, deadline)
            except HcclError as error:
                if error.result == HcclResult.HCCL_E_TIMEOUT and host:
                    error.explanation += f", which should come to {host} port {port}"
                if error.result not in (HcclResult.HCCL_E_AGAIN, HcclResult.HCCL_E_TCP_CONNECT):
                    raise
                codes.add(error.result)
                reason = error.explanation if error.result == HcclResult.HCCL_E_AGAIN else reason
        if codes == {HcclResult.HCCL_E_TCP_CONNECT}:
            words = f"this machine has no route to rank 0's address, {host}"
            raise HcclError(HcclResult.HCCL_E_TCP_CONNECT, explanation=words)
        state = f"missing: rank 0{where}; {reason}" if reason else f"missing: rank 0{where}"
        if deadline.remaining() <= 0:
            raise deadline.error(latest or state, [0])  # The last try had too little time to tell.
        latest = state
        # A reason may be a mistake that no wait will mend, so it is shown at once.
        if (reason and not told) or (place.rank == 1 and deadline.is_warning_due()):
            deadline.warn(told := state)
        time.sleep(deadline.pause(place.size))


def _introduce(ip: str, own: Entry, place: Meeting, deadline: Deadline) -> Outcome:
    entries: list[Entry] = []
    failures: list[HcclError] = []

    nonce = os.urandom(_NONCE_BYTES)

    def mask(data: bytes, nonce: bytes) -> bytes:
        # The engine signs what crosses the network, but a root info must also stay unread.
        return own_secret().mask(data, nonce.hex()) if ip else data

    def answer(lines: str) -> str:
        entries.extend(Entry(*line.split(" ")) for line in lines.splitlines())
        machines.choose_address(own, machines.peer_of_first(entries))
        try:
            if place.rank:
                return ""
            return (nonce + mask(_monitor.invite(_core.get_root_info()), nonce)).hex()
        except HcclError as error:
            failures.append(error)
            return json.dumps(for_peers(error))

    seconds, setting = deadline.remaining(), deadline.setting
    root_info = _core.introduce(
        place.job,
        ip,
        place.port,
        place.rank,
        place.size,
        seconds,
        setting,
        place.source,
        place.job_setting,
        place.port_setting,
        " ".join(own),
        answer,
    )
    if root_info.startswith("{"):
        raise failures[0] if failures else error_in(json.loads(root_info))
    sent = bytes.fromhex(root_info)
    return Outcome(
        mask(sent[_NONCE_BYTES:], sent[:_NONCE_BYTES]), machines.local_ranks(entries)[place.rank]
    )
