"""`hccl4py status`: what the ranks of this user's live jobs are doing."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import _core
from .._graphs import connected, numberings
from .._process_tree import lineage
from .._words import name_ranks, printable, quoted

# The objects that --json prints. The engine's survey gives the ranks.
Rank = dict[str, Any]
Job = dict[str, Any]


def show(pid: int | None, as_json: bool) -> int:
    """Print all jobs, or those with a rank that is `pid` or descends from it."""
    os.environ["HCCL4PY_BACKEND"] = "host"
    ranks: list[Rank] = json.loads(_core.survey())
    groups = connected(ranks, lambda rank: {comm["id"] for comm in rank["communicators"]})
    jobs = [
        job
        for group in groups
        if pid is None or any(pid in lineage(rank["pid"]) for rank in group)
        for job in sorted(map(_job, _by_numbering(group)), key=lambda job: not job["causes"])
    ]
    if as_json:
        print(json.dumps({"jobs": jobs}, indent=1))
    elif jobs:
        print("\n\n".join("\n".join(map(printable, _lines(job))) for job in jobs))
    else:
        which = "" if pid is None else f" with process {pid} in it"
        print(f"no job of yours{which} has a communicator on this machine")
        print("(on NPUs, only those with the monitor show)")
    sys.stdout.flush()
    return 1 if pid is not None and not jobs else 0


def _by_numbering(ranks: list[Rank]) -> Iterator[list[Rank]]:
    """A side communicator is a job of its own, so a process may be in several, by other numbers."""
    members: dict[str, dict[int, int]] = {}
    for index, rank in enumerate(ranks):
        for comm in rank["communicators"]:
            members.setdefault(comm["id"], {})[index] = comm["rank"]

    def within(ids: set[str], rank: Rank, number: int) -> Rank:
        waits_here = rank["cause"] and rank["call"]["communicator_id"] in ids
        comms = [comm for comm in rank["communicators"] if comm["id"] in ids]
        cause = rank["cause"] if waits_here else None
        return {"rank": number, **rank, "communicators": comms, "cause": cause}

    for ids, numbers in numberings(members):
        yield [within(set(ids), ranks[index], number) for index, number in numbers.items()]


def _command_of(pid: int) -> list[str]:
    with contextlib.suppress(OSError):
        return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).rstrip("\0").split("\0")
    return []


def _machine_of(pid: int) -> int:
    with contextlib.suppress(OSError):
        return os.stat(f"/proc/{pid}/ns/net").st_ino
    return 0


def _job(ranks: list[Rank]) -> Job:
    # To the engine, each network namespace is a machine, though /proc shows them all.
    here = _machine_of(os.getpid())
    ranks = [rank for rank in ranks if _machine_of(rank["pid"]) == here] or ranks
    ranks.sort(key=lambda rank: rank["rank"])
    seen = {rank["rank"] for rank in ranks}
    comms = [comm for rank in ranks for comm in rank["communicators"]]
    elsewhere = {member for comm in comms for member in comm["elsewhere"]} - seen
    members = {member for comm in comms for member in comm["ranks"]}
    causes: dict[tuple[int, ...], dict[str, Any]] = {}
    for rank in ranks:
        if cause := rank.pop("cause"):
            # The shortest text is that of a rank which waits for the root cause directly.
            known = causes.setdefault(tuple(cause["ranks"]), cause)
            known["text"] = min(known["text"], cause["text"], key=len)
    return {
        "command": _command_of(ranks[0]["pid"]),
        "size": len(members),
        "elsewhere": sorted(elsewhere),
        "transports": sorted({comm["transport"] for comm in comms} - {""}),
        "ended": sorted(members - elsewhere - seen),
        "causes": list(causes.values()),
        "straggler": _straggler(ranks),
        "ranks": ranks,
    }


def _straggler(ranks: list[Rank]) -> int | None:
    """Return the one rank that is seldom in a call while the others mostly are."""
    least, *others = sorted(ranks, key=lambda rank: rank["time_in_calls"])
    is_apart = others and others[0]["time_in_calls"] - least["time_in_calls"] > 0.3
    return int(least["rank"]) if is_apart else None


def _doing(rank: Rank) -> str:
    if (call := rank["call"]) is None:
        return "stopped, before its first call" if rank["state"] == "stopped" else "no call yet"
    seconds, what = f"{call['seconds']:.1f} s", f"{call['call']} on {quoted(call['communicator'])}"
    awaited = name_ranks(rank["waits_for"])
    return {
        "waiting": f"has waited {seconds} for {awaited} in {what}",
        "queued": f"has queued {what}, which has needed {awaited} for {seconds}",
        "shrinking": "is in shrink(), where it waits for the other survivors",
        "moving": f"is in {what}",
        "stopped": f"is stopped; its last call began {seconds} ago: {what}",
    }.get(rank["state"], f"is in no call; its last began {seconds} ago: {what}")


def _lines(job: Job) -> Iterator[str]:
    command = shlex.join(job["command"])[:200]
    yield f"A job of {job['size']} rank{'s' * (job['size'] != 1)}: {command}"
    names = dict.fromkeys(comm["name"] for rank in job["ranks"] for comm in rank["communicators"])
    if len(names) == 1:
        yield f"Its communicator is {quoted(*names)}."
    yield f"{'rank':>5} {'pid':>8} {'in calls':>9}"
    for rank in job["ranks"]:
        failed = [quoted(comm["name"]) for comm in rank["communicators"] if comm["has_failed"]]
        line = f"{rank['rank']:>5} {rank['pid']:>8} {rank['time_in_calls']:>9.0%}  {_doing(rank)}"
        yield f"{line}; {', '.join(failed)} has failed" if failed else line
    if job["elsewhere"]:
        yield f"On other machines: {name_ranks(job['elsewhere'])}."
    if job["transports"]:
        yield f"Between machines: {'; '.join(job['transports'])}."
    if job["ended"]:
        yield f"Ended, or cannot be seen from here: {name_ranks(job['ended'])}."
    for cause in job["causes"]:
        yield cause["text"]
    if job["straggler"] is not None and not job["causes"]:
        yield f"Straggler: rank {job['straggler']}, for which the others spend their time in calls."
