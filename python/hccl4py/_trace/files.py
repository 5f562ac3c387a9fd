"""Reading trace files. docs/debugging.md has their format; every version must stay readable."""

from __future__ import annotations

import enum
import functools
import itertools
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .._graphs import connected

SUFFIX = ".hccl4py-trace"
# Perfetto opens a timeline of this many calls within seconds.
MOST_CALLS = 200_000

_MAGIC = b"hccl4py-trace\0\0\0"
_HEADER = struct.Struct("<16s4IQi20x")
_RECORD = struct.Struct("<4Q6I2B6x")
_NOBODY = 0xFFFFFFFF
_OUTCOMES = ("unfinished", "done", "failed")


class Kind(enum.IntEnum):
    """The engine records COLLECTIVE and TRANSFER. On a chip, the binding records the rest."""

    COLLECTIVE = 1
    TRANSFER = 2
    LAUNCH = 3
    SYNCHRONISE = 4


_BINDINGS = (Kind.LAUNCH, Kind.SYNCHRONISE)


class Communicator(NamedTuple):
    """A traced communicator. `identity` is the same on all its ranks."""

    name: str
    identity: str
    ranks: tuple[int, ...]


@dataclass(slots=True, eq=False)
class TracedCall:
    """Times are in nanoseconds, and ranks are the job's."""

    begin: int
    end: int
    moving: int
    size: int
    communicator: Communicator
    name: str
    number: int
    rank: int
    peer: int | None
    awaited: int | None
    kind: Kind
    outcome: str
    pid: int
    file: int
    """Tells apart the processes, whose pids may be equal on different machines."""

    @property
    def waiting(self) -> int:
        """The time for which the call waited and moved no data."""
        return 0 if self.kind == Kind.LAUNCH else max(self.end - self.begin - self.moving, 0)


class Trace:
    """One process's file. Raises ValueError for a file that is not a readable trace."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise ValueError("it is not a trace file")
        _, version, record_bytes, text_bytes, capacity, total, pid = _HEADER.unpack(header)
        if version != 1:
            raise ValueError(f"its version is {version}, which needs a newer hccl4py")
        self._records_at = _HEADER.size + text_bytes
        size = self._records_at + capacity * record_bytes
        if record_bytes != _RECORD.size or path.stat().st_size < size:
            raise ValueError("it is damaged, or has been cut short")
        self._capacity: int = capacity
        self.pid: int = pid
        self.process = id(self)
        self.total: int = total
        self.kept: int = min(total, capacity)

    def calls(self, most: int) -> list[TracedCall]:
        """Return the last calls, in the order in which they began."""
        data = self._path.read_bytes()

        def entry(offset: int, parts: int) -> list[str]:
            text = data[_HEADER.size + offset : self._records_at] + bytes(parts)
            return [part.decode(errors="replace") for part in text.split(b"\0", parts)[:parts]]

        @functools.cache
        def name_at(offset: int) -> str:
            return entry(offset, 1)[0]

        @functools.cache
        def communicator_at(offset: int) -> Communicator:
            name, identity, ranks = entry(offset, 3)
            return Communicator(
                name, identity, tuple(int(r) for r in ranks.split() if r.isdecimal())
            )

        calls = []
        for place in range(self.total - min(self.kept, most), self.total):
            at = self._records_at + place % self._capacity * _RECORD.size
            begin, end, moving, size, comm, name, number, rank, peer, awaited, kind, outcome = (
                _RECORD.unpack_from(data, at)
            )
            if Kind.COLLECTIVE <= kind <= Kind.SYNCHRONISE and outcome < len(_OUTCOMES):
                calls.append(
                    TracedCall(
                        begin=begin,
                        end=max(begin, end),
                        moving=moving,
                        size=size,
                        communicator=communicator_at(comm),
                        name=name_at(name),
                        number=number,
                        rank=rank,
                        peer=None if peer == _NOBODY else peer,
                        awaited=None if awaited == _NOBODY else awaited,
                        kind=Kind(kind),
                        outcome=_OUTCOMES[outcome],
                        pid=self.pid,
                        file=self.process,
                    )
                )
        return calls


def read_all(directory: Path) -> tuple[list[Trace], list[str]]:
    """Return the folder's traces, and a note on each file left out. Raises OSError."""
    traces, notes = [], []
    for path in sorted(directory.iterdir()):
        if path.name.endswith(SUFFIX):
            try:
                traces.append(Trace(path))
            except ValueError as error:
                notes.append(f"left out {path.name!r}: {error}")
            except OSError as error:
                notes.append(f"left out {path.name!r}: {error.strerror}")
    _pair_up(traces)
    return traces, notes


def _pair_up(traces: list[Trace]) -> None:
    """Give one `process` to the two files, the binding's and the monitor's, of a rank on a chip."""
    for first, second in itertools.combinations(traces, 2):
        if first.pid != second.pid:
            continue
        calls = sorted(first.calls(first.kept) + second.calls(second.kept), key=lambda c: c.begin)
        # The records of one process's two files alternate, and only the binding's are launches.
        turns = sum(
            a.file != b.file and a.rank == b.rank and (a.kind in _BINDINGS) != (b.kind in _BINDINGS)
            for a, b in itertools.pairwise(calls)
        )
        if turns > 1:
            second.process = first.process


def latest_job(traces: list[Trace]) -> list[Trace]:
    """Return the traces that share communicators with the trace that has the latest call."""
    identities, ends = {}, {}
    for trace in traces:
        calls = trace.calls(trace.kept)
        identities[trace] = {call.communicator.identity for call in calls} - {""}
        identities[trace].add(f"process {trace.process}")
        ends[trace] = max((call.end for call in calls), default=0)
    jobs = connected([trace for trace in traces if trace.total], identities.__getitem__)
    return max(jobs, key=lambda job: max(ends[trace] for trace in job), default=[])


def latest_calls(traces: list[Trace]) -> list[TracedCall]:
    """Return the last calls of every trace, up to MOST_CALLS in all, ordered by start time."""
    most = MOST_CALLS
    if sum(trace.kept for trace in traces) > most:
        most //= len(traces)
    return sorted((c for trace in traces for c in trace.calls(most)), key=lambda c: c.begin)
