"""Sorting processes into jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

Item = TypeVar("Item")
Process = TypeVar("Process")


def connected(items: Iterable[Item], keys_of: Callable[[Item], set[str]]) -> list[list[Item]]:
    """Return the groups of items that share keys, directly or through other items."""
    groups: list[tuple[set[str], list[Item]]] = []
    for item in items:
        keys, members = set(keys_of(item)), [item]
        apart = []
        for group in groups:
            if keys.isdisjoint(group[0]):
                apart.append(group)
            else:
                keys, members = keys | group[0], group[1] + members
        groups = [*apart, (keys, members)]
    return [members for _, members in groups]


def numberings(
    communicators: Mapping[Item, Mapping[Process, int]],
) -> list[tuple[list[Item], dict[Process, int]]]:
    """Return the groups of communicators that number their processes alike.

    `communicators` has each communicator's ranks by process. Each group comes with merged ranks.
    """
    groups: list[tuple[list[Item], dict[Process, int]]] = []
    for key in sorted(communicators, key=lambda each: -len(communicators[each])):
        keys, ranks, apart = [key], dict(communicators[key]), []
        for group in groups:
            pairs = ranks.items() | group[1].items()
            if len(pairs) == len({p for p, _ in pairs}) == len({rank for _, rank in pairs}):
                keys, ranks = group[0] + keys, group[1] | ranks
            else:
                apart.append(group)
        groups = [*apart, (keys, ranks)]
    return sorted(groups, key=lambda group: -len(group[1]))
