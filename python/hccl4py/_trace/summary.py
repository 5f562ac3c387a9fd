"""What a trace says in a few lines: where the job was stuck, its straggler, its costliest calls."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator

from .._words import name_ranks, quoted
from .files import Communicator, Kind, TracedCall

_ROWS = 5


def summarise(calls: list[TracedCall]) -> list[str]:
    """Return the summary's lines. `calls` must be ordered by start time."""
    return [*_endings(calls), *_straggler(calls), *_costliest(calls)] if calls else []


def _duration(nanoseconds: float) -> str:
    for unit, length in (("s", 1e9), ("ms", 1e6)):
        if nanoseconds >= length:
            return f"{nanoseconds / length:.1f} {unit}"
    return f"{nanoseconds / 1e3:.1f} us"


def _size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _describe(call: TracedCall) -> str:
    return f"{call.name} on {quoted(call.communicator.name)}"


def _endings(calls: list[TracedCall]) -> Iterator[str]:
    """Follow the calls that were waiting when the job first failed, or was ended."""
    broken = [call for call in calls if call.outcome != "done"]
    moment = min((call.end for call in broken if call.awaited is not None), default=None)
    if moment is None:
        if broken:
            first = min(broken, key=lambda call: (call.outcome == "failed", call.end))
            fate = "failed" if first.outcome == "failed" else "ended"
            yield f"Rank {first.rank} (pid {first.pid}) {fate} in {_describe(first)}."
        return
    earlier = [call for call in calls if call.begin <= moment]
    last = {call.rank: call for call in earlier}
    waits = {
        call.rank: (call.awaited, call)
        for call in earlier
        if call.awaited is not None and (call.end >= moment or call.outcome != "done")
    }
    waiters: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank in sorted(waits):
        path = [rank]
        while path[-1] in waits and waits[path[-1]][0] not in path:
            path.append(waits[path[-1]][0])
        end = path[path.index(waits[path[-1]][0]) :] if path[-1] in waits else path[-1:]
        waiters[tuple(sorted(end))].append(rank)
    for ranks, others in waiters.items():
        if len(ranks) > 1:
            links = (
                f"rank {r} waited in {_describe(waits[r][1])} for rank {waits[r][0]}" for r in ranks
            )
            yield f"Deadlock, a cycle of {len(ranks)} ranks: {', '.join(links)}."
        elif call := last.get(ranks[0]):
            state = "was in no call after" if call.outcome == "done" else "had begun or queued"
            yield (
                f"Stuck: {name_ranks(others)} waited for rank {call.rank} (pid {call.pid}), "
                f"which {state} {_describe(call)}."
            )
        else:
            yield f"Stuck: {name_ranks(others)} waited for rank {ranks[0]}, which made no call."
    if resumed := {call.rank for call in calls if call.outcome == "done" and call.begin > moment}:
        yield f"Afterwards, {name_ranks(sorted(resumed))} went on."


def _matched(calls: list[TracedCall]) -> list[list[TracedCall]]:
    """Return the records of each collective or transfer that all its ranks have finished."""
    matched: defaultdict[object, list[TracedCall]] = defaultdict(list)
    for call in calls:
        if call.outcome == "done" and call.kind == Kind.COLLECTIVE:
            matched[call.communicator.identity, call.number, call.name].append(call)
        elif call.outcome == "done" and call.kind == Kind.TRANSFER:
            line = (
                (call.rank, call.peer) if call.name.startswith("send") else (call.peer, call.rank)
            )
            matched[call.communicator.identity, call.number, line].append(call)
    return [
        each
        for each in matched.values()
        if len(each) == (2 if each[0].kind == Kind.TRANSFER else len(each[0].communicator.ranks))
    ]


def _delays(calls: list[TracedCall]) -> Counter[int]:
    """Return how long each rank kept the others waiting.

    The last rank to reach a call is the rank that waits least, so no common clock is needed. If
    that rank was late because it had been waiting itself, the rank that delayed it is charged.
    """
    delays: Counter[int] = Counter()
    recent: defaultdict[int, deque[tuple[int, int, int]]] = defaultdict(lambda: deque(maxlen=8))
    for records in sorted(_matched(calls), key=lambda each: max(call.begin for call in each)):
        last = min(records, key=lambda call: call.waiting)
        for call in records:
            if (delay := call.waiting - last.waiting) == 0:
                continue
            begin, end, cause = call.begin, call.begin + delay, last.rank
            for their_begin, their_end, their_cause in recent[last.rank]:
                overlap = min(end, their_end) - max(begin, their_begin)
                if 2 * overlap > delay and their_cause != call.rank:
                    cause = their_cause
            delays[cause] += delay
            recent[call.rank].append((begin, end, cause))
    return delays


def _straggler(calls: list[TracedCall]) -> Iterator[str]:
    if not (delays := _delays(calls)):
        return
    (rank, delay), *others = delays.most_common()
    ranks = len({call.rank for call in calls})
    span = max(call.end for call in calls) - calls[0].begin
    if delay > 2 * max((each for _, each in others), default=0) and delay > 0.05 * span * (
        ranks - 1
    ):
        yield (
            f"Straggler: rank {rank} kept the others waiting for {_duration(delay)} in all, "
            f"{delay / delays.total():.0%} of the waiting for latecomers."
        )
    else:
        yield "No rank stands out as a straggler."


def _costliest(calls: list[TracedCall]) -> Iterator[str]:
    kinds: defaultdict[tuple[str, Communicator, int], list[TracedCall]] = defaultdict(list)
    for call in calls:
        kinds[call.name, call.communicator, 0 if call.name == "split" else call.size].append(call)
    costs = {kind: sum(call.end - call.begin for call in each) for kind, each in kinds.items()}
    yield "Costliest calls, summed over the ranks:"
    yield f"{'time':>10} {'waiting':>8} {'calls':>7} {'size':>10}  call"
    for kind in sorted(costs, key=costs.__getitem__, reverse=True)[:_ROWS]:
        each, ranks = kinds[kind], kind[1].ranks
        waiting = sum(call.waiting for call in each) / max(costs[kind], 1)
        count = sum(call.kind != Kind.SYNCHRONISE for call in each)
        members = f" ({name_ranks(ranks)})" if ranks else ""
        yield (
            f"{_duration(costs[kind]):>10} {waiting:>8.0%} {count:>7} {_size(kind[2]):>10}  "
            f"{_describe(each[0])}{members}"
        )
