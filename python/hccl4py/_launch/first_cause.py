"""Finding the rank whose failure caused the other failures, for `hccl4py run` and spawn().

A rank whose error is REMOTE has only noticed another rank's failure. Under `hccl4py run`, each rank
reports its error to the launcher on exit.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import struct
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import TypeVar

from .. import _errors
from .._enums import HcclResult

# How long to wait for the real cause, after the failure of a rank that only noticed another's.
CAUSE_SECONDS = 3.0

_MOST_REPORT_BYTES = 1 << 16
_CREDENTIALS = struct.Struct("iII")

Rank = TypeVar("Rank")


@dataclass
class Report:
    """What is known of why a rank failed."""

    summary: str = ""
    only_noticed: bool = False
    pids_at_fault: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, error: BaseException) -> Report:
        """Return an exception's report. A REMOTE error in its chain sets `only_noticed`."""
        summary = f"{type(error).__name__}: {error}".removesuffix(": ").splitlines()[0][:4000]
        seen: list[BaseException] = []
        cause: BaseException | None = error
        while cause is not None and cause not in seen:
            if isinstance(cause, _errors.HcclError) and cause._cause() == HcclResult.HCCL_E_REMOTE:
                return cls(summary, True, list(cause._peer_pids))
            seen.append(cause)
            cause = cause.__cause__ or cause.__context__
        return cls(summary)


def is_known(reports: Iterable[Report]) -> bool:
    """Return whether any report is of a real cause, so that the launcher need wait no longer."""
    return any(not report.only_noticed for report in reports)


def choose(failures: list[tuple[Rank, Report]]) -> tuple[Rank, Report]:
    """Return the earliest real cause, or else the earliest failure. `failures` is in time order."""
    return min(failures, key=lambda failure: failure[1].only_noticed)


def send_report(destination: str) -> None:
    """In a rank that is exiting: report its uncaught exception, or a failure that it noticed."""
    if uncaught := getattr(sys, "last_value", None):
        report = Report.of(uncaught)
    elif not _errors.latest or not (report := Report.of(_errors.latest)).only_noticed:
        return
    rank, _, address = destination.partition("@")
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        link.settimeout(1)
        link.sendto(json.dumps([int(rank), asdict(report)]).encode(), f"\0{address}")


class Inbox(socket.socket):
    """Where the ranks of `hccl4py run` send their reports."""

    def __init__(self) -> None:
        super().__init__(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.bind("")

    def destination_for(self, rank: int) -> str:
        """Return what send_report needs in that rank, or in a program that the rank runs."""
        return f"{rank}@{self.getsockname()[1:].decode()}"

    def take(self) -> dict[int, Report]:
        """Return the waiting reports, by rank. Reports from other users are dropped."""
        reports = {}
        with contextlib.suppress(BlockingIOError):
            while True:
                data, ancillary, _, _ = self.recvmsg(
                    _MOST_REPORT_BYTES, socket.CMSG_LEN(_CREDENTIALS.size)
                )
                if _CREDENTIALS.unpack(ancillary[0][2])[1] == os.getuid():
                    rank, fields = json.loads(data)
                    reports[rank] = Report(**fields)
        return reports
