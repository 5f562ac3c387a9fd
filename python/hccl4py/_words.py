"""Ranks and names, as messages show them."""

from __future__ import annotations

from collections.abc import Sequence

_MOST_RANKS_SHOWN = 16


def name_ranks(ranks: Sequence[int]) -> str:
    """Return "rank 3", or "ranks 1, 2, 5". A long list is cut short."""
    shown = ", ".join(map(str, ranks[:_MOST_RANKS_SHOWN]))
    if len(ranks) > _MOST_RANKS_SHOWN:
        shown += f" and {len(ranks) - _MOST_RANKS_SHOWN} more"
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"


def printable(text: str) -> str:
    """Return a user's text, safe for one line of a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def quoted(name: str) -> str:
    """Return a user's name for something, as the engine shows it."""
    return f'"{printable(name)}"'
