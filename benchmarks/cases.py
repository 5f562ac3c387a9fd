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

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.operation, self.variant)))

    def for_worker(self) -> dict[str, object]:
        return {"operation": self.operation, "size_bytes": self.size_bytes, "variant": self.variant}


def _series(
    ranks: int, operation: str, variant: str, targets: dict[int, float | None]
) -> list[Case]:
    return [Case(ranks, operation, size, variant, target) for size, target in targets.items()]


HEADLINE = _series(
    2, "all_reduce", "fresh", {8: None, 64 * KIB: 1.1, 256 * KIB: 1.1, MIB: 1.05, 16 * MIB: 1.5}
)
CASES = [
    *HEADLINE,
    *_series(2, "all_reduce", "", {8: 2.0, KIB: 1.8, 64 * KIB: 1.4, MIB: 1.3, 16 * MIB: 1.8}),
    *_series(2, "all_reduce", "in place", {MIB: 1.5, 16 * MIB: 1.5}),
    *_series(2, "all_reduce", "device", {MIB: 1.5, 16 * MIB: 2.0}),
    *_series(2, "all_reduce", "float16", {MIB: None}),
    *_series(2, "all_reduce", "bfloat16", {MIB: None}),
    *_series(2, "all_reduce", "asynchronous", {8: 1.3}),
    *_series(2, "all_reduce", "100 at once", {KIB: 1.5}),
    *_series(2, "reduce_scatter", "", {MIB: 1.0, 16 * MIB: 1.7}),
    *_series(2, "all_gather", "", {MIB: 0.9, 16 * MIB: 1.0}),
    *_series(2, "all_to_all", "", {MIB: 0.9, 16 * MIB: 1.0}),
    *_series(2, "broadcast", "", {8: 1.0, 16 * MIB: 1.3}),
    *_series(2, "ping_pong", "", {8: 1.2, 16 * MIB: 1.15}),
    *_series(2, "ping_pong", "fresh", {100 * KIB: 0.9}),
    *_series(2, "all_gather", "fresh", {16 * MIB: 1.2}),
    *_series(2, "all_to_all", "fresh", {16 * MIB: 1.2}),
    *_series(2, "all_reduce, future", "", {12 * KIB: 0.3}),
    *_series(2, "all_reduce, await", "", {12 * KIB: 1.5}),
    *_series(2, "halo", "", {KIB: 0.8, 100 * KIB: 0.9}),
    *_series(2, "all_reduce, a number", "", {8: 2.0}),
    *_series(2, "broadcast, a number", "", {8: 2.0}),
    *_series(2, "all_gather_object", "", {60: 0.8}),
    *_series(2, "an object and its reply", "", {60: 0.8}),
    *_series(2, "broadcast_object, one array", "", {100 * MIB: 2.0}),
    *_series(2, "broadcast_object, ten arrays", "", {100 * MIB: 1.0}),
    *_series(2, "all_gather_v, no counts", "", {KIB: 1.0}),
    *_series(2, "all_reduce, transposed", "", {3 * MIB: 1.4}),
    *_series(2, "split and close", "", {0: 0.02}),
    *_series(2, "all_reduce", "busy", {8: 0.8, 64 * KIB: 1.0, MIB: 1.3, 16 * MIB: 2.0}),
    *_series(4, "all_to_all", "fresh", {3 * MIB: 1.0}),
    *_series(8, "all_reduce", "", {8: 1.6, KIB: 1.0, MIB: 1.1}),
    *_series(8, "all_to_all", "fresh", {3 * MIB: 1.0}),
    *_series(64, "all_reduce", "", {8: 1.4, 64 * KIB: 1.8, MIB: 1.1}),
]


def name_size(size_bytes: int) -> str:
    """Return such as "64 KiB"."""
    for unit, name in ((1 << 30, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size_bytes >= unit:
            return f"{size_bytes // unit} {name}"
    return f"{size_bytes} B"
