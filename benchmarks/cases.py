"""What is compared on one machine, with the ratio that each case aims for."""

from __future__ import annotations

from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20


class Case(NamedTuple):
    """`size_bytes` is the larger buffer. `target` is the fastest MPI's time over ours."""

    ranks: int
    operation: str
    size_bytes: int
    variant: str = ""
    target: float | None = None

    def for_worker(self) -> dict[str, object]:
        return {"operation": self.operation, "size_bytes": self.size_bytes, "variant": self.variant}


def _series(
    ranks: int, operation: str, variant: str, targets: dict[int, float | None]
) -> list[Case]:
    return [Case(ranks, operation, size, variant, target) for size, target in targets.items()]


def _three(ranks: int, operation: str, *targets: float) -> list[Case]:
    return _series(ranks, operation, "", dict(zip((8, MIB, 16 * MIB), targets, strict=True)))


HEADLINE = _series(
    2, "all_reduce", "", {8: 2.2, KIB: 1.8, 64 * KIB: 1.3, MIB: 1.1, 16 * MIB: 1.8, 128 * MIB: 1.6}
)
CASES = [
    *HEADLINE,
    *_series(2, "all_reduce", "in place", {MIB: 1.5, 16 * MIB: 1.5, 128 * MIB: 1.5}),
    *_series(2, "all_reduce", "device", {64 * KIB: 2.0, MIB: 1.5, 16 * MIB: 2.0, 128 * MIB: 2.0}),
    *_series(2, "all_reduce", "fresh", dict.fromkeys((64 * KIB, MIB, 16 * MIB))),
    *_series(2, "all_reduce", "float16", dict.fromkeys((64 * KIB, MIB, 16 * MIB))),
    *_series(2, "all_reduce", "bfloat16", dict.fromkeys((64 * KIB, MIB, 16 * MIB))),
    *_three(2, "reduce_scatter", 2.0, 1.0, 1.7),
    *_three(2, "all_gather", 2.0, 0.9, 1.0),
    *_three(2, "all_to_all", 2.0, 0.9, 1.0),
    *_three(2, "broadcast", 1.0, 1.0, 1.3),
    *_three(2, "ping_pong", 1.2, 0.9, 1.15),
    *_three(4, "all_reduce", 2.0, 1.0, 1.0),
    *_three(8, "all_reduce", 2.0, 1.0, 1.0),
]


def name_size(size_bytes: int) -> str:
    """Return such as "64 KiB"."""
    for unit, name in ((1 << 30, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size_bytes >= unit:
            return f"{size_bytes // unit} {name}"
    return f"{size_bytes} B"
