"""Sorting processes into jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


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
