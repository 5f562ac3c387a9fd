"""The kinds of value that the commands take."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable

from .._launch import processes

CHIPS = ("a2", "a3", "950")


def whole(least: int, most: int = 2**31) -> Callable[[str], int]:
    """Return a parser of whole numbers in this range."""

    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return parse


rank_count = whole(1, processes.MOST_RANKS)


def seconds(text: str) -> float:
    """Parse a time such as 1.5 or 30s."""
    if not re.fullmatch(r"\d+\.?\d*s?|\.\d+s?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text.removesuffix("s"))


def size(text: str) -> int:
    """Parse a number of bytes such as 64K."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMG])I?)?B?", text.strip().upper())
    count = int(float(match[1]) * 1024 ** " KMG".index(match[2] or " ")) if match else 0
    if not 1 <= count <= 1 << 40:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 64K, 1M or 2G")
    return count
