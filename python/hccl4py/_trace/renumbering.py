"""Giving each process one rank, where side communicators number the process differently."""

from __future__ import annotations

from collections import defaultdict

from .._graphs import numberings
from .._words import quoted
from .files import Communicator, TracedCall

# A trace file, and a rank if that file's process runs several ranks as threads.
Process = tuple[int, int | None]


def renumber(calls: list[TracedCall]) -> list[str]:
    """Give all the calls the ranks of one job, and return a note on each process from outside it.

    That job is the one in which the first call failed, or else the largest.
    """
    own: defaultdict[tuple[int, Communicator], set[int]] = defaultdict(set)
    for call in calls:
        own[call.file, call.communicator].add(call.rank)
    with_threads = {file for (file, _), ranks in own.items() if len(ranks) > 1}
    members: defaultdict[Communicator, dict[Process, int]] = defaultdict(dict)
    for (file, communicator), ranks in own.items():
        members[communicator] |= {(file, r if file in with_threads else None): r for r in ranks}
    if len(jobs := numberings(members)) < 2:
        return []
    if broken := [call for call in calls if call.outcome != "done"]:
        first = min(broken, key=lambda call: call.end).communicator
        jobs.sort(key=lambda job: first not in job[0])

    numbers: dict[object, int] = dict(list(jobs[0][1].items()))
    unused = 1 + max(*numbers.values(), *(rank for each in jobs[0][0] for rank in each.ranks), 0)
    notes = [f"The ranks are numbered as in {quoted(jobs[0][0][0].name)}."]
    translations: dict[Communicator, tuple[Communicator, dict[int | None, int]]] = {}
    for communicators, ranks_by_process in jobs[1:]:
        processes = {rank: process for process, rank in ranks_by_process.items()}
        new: dict[int | None, int] = {}
        for each in communicators:
            for rank in sorted({*each.ranks, *members[each].values()} - new.keys()):
                process = processes.get(rank) or object()  # The rank may have left no file.
                if process not in numbers:
                    numbers[process], unused = unused, unused + 1
                    notes.append(f"Rank {unused - 1} is rank {rank} of {quoted(each.name)}.")
                new[rank] = numbers[process]
            translations[each] = each._replace(ranks=tuple(new[r] for r in each.ranks)), new
    for call in calls:
        if translation := translations.get(call.communicator):
            call.communicator, new = translation
            call.rank, call.peer, call.awaited = (
                new[call.rank],
                *map(new.get, (call.peer, call.awaited)),
            )
    return notes
