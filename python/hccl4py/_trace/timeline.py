"""Calls in Chrome's trace format, which Perfetto opens. Each rank is a process there."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .files import Kind, TracedCall

Event = dict[str, object]


def write(calls: list[TracedCall], output: Path) -> None:
    """Write one event to a line."""
    with output.open("w", encoding="ascii") as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [')
        for index, event in enumerate(_events(calls)):
            file.write((",\n" if index else "\n") + json.dumps(event))
        file.write("\n]}\n")


def _events(calls: list[TracedCall]) -> Iterator[Event]:
    # Slices on one track must nest, so calls that overlap get tracks of their own.
    ends: defaultdict[int, list[int]] = defaultdict(list)
    for call in calls:
        tracks = ends[call.rank]
        track = next((i for i, end in enumerate(tracks) if end <= call.begin), len(tracks))
        # Perfetto takes pid 0 for the kernel, and needs each tid to be unique across processes.
        place: Event = {"pid": call.rank + 1, "tid": (call.rank + 1) * 10_000 + track}
        if not tracks:
            yield {
                **place,
                "ph": "M",
                "name": "process_name",
                "args": {"name": f"rank {call.rank}:"},
            }
        if track == len(tracks):
            name = "overlapping calls" if track else "calls"
            yield {**place, "ph": "M", "name": "thread_name", "args": {"name": name}}
        tracks[track : track + 1] = [call.end]
        for event in _slices(call, calls[0].begin):
            yield place | event


def _slices(call: TracedCall, origin: int) -> Iterator[Event]:
    """Yield a call's slices. Waiting and moving alternate, but each is drawn as one total."""

    def during(name: str, category: str, begin: int, end: int) -> Event:
        times = {"ts": (begin - origin) / 1000, "dur": (end - begin) / 1000}
        return {"ph": "X", "name": name, "cat": category, **times}

    facts = {
        "communicator": call.communicator.name,
        "bytes": call.size,
        "number": call.number or None,
        "peer": call.peer,
        "awaited": call.awaited,
        "outcome": call.outcome,
        "pid": call.pid,
    }
    name = f"waiting for {call.name}" if call.kind == Kind.SYNCHRONISE else call.name
    arguments = {key: value for key, value in facts.items() if value is not None}
    yield during(name, "call", call.begin, call.end) | {"args": arguments}
    if call.kind in (Kind.COLLECTIVE, Kind.TRANSFER):
        turn = call.begin + call.waiting
        if turn > call.begin:
            yield during("waiting for peers", "waiting", call.begin, turn)
        if call.end > turn:
            yield during("moving data", "moving", turn, call.end)
