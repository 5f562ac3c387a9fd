"""all_gather_v for ranks that do not know one another's lengths."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _arrays, _methods
from ._core import Communicator

_MOST_AXES = 13
_WORDS = 3 + _MOST_AXES
_NO_OUT = -1


class _Block(NamedTuple):
    """What each rank tells the others."""

    elements: int
    out_elements: int
    shape: tuple[int, ...]

    def encode(self) -> array[int]:
        shape = self.shape if 1 <= len(self.shape) <= _MOST_AXES else (self.elements,)
        words = [self.elements, self.out_elements, len(shape), *shape]
        return array("q", words + [0] * (_WORDS - len(words)))

    @classmethod
    def decode(cls, words: Sequence[int]) -> _Block:
        return cls(words[0], words[1], tuple(words[3 : 3 + words[2]]))


def all_gather(comm: Communicator, x: Any, out: Any, count: int, out_count: int) -> Any:
    """Return every rank's `x`, which has `count` elements here, in `out` or a new array."""
    if out is None:
        _arrays.allocate_like(comm, x, 0, 1)  # If it cannot be made, nothing should be sent.
    has_axes = hasattr(x, "shape") and not isinstance(x, memoryview)
    own = _Block(count, _NO_OUT if out is None else out_count, tuple(x.shape) if has_axes else ())
    words = comm.all_gather(own.encode(), _as=_methods.ALL_GATHER_LENGTHS)
    blocks = [_Block.decode(words[at : at + _WORDS]) for at in range(0, len(words), _WORDS)]
    counts = [block.elements for block in blocks]
    total = sum(counts)
    # Every rank raises, so that none is left a call ahead.
    for rank, block in enumerate(blocks):
        if block.out_elements not in (_NO_OUT, total):
            raise ValueError(
                f"out has {block.out_elements} elements on rank {rank}, but the ranks give {total}"
            )
    if out is None:
        out = _arrays.allocate(comm, x, _joined_shape(blocks, total) if has_axes else (total,))
    return comm.all_gather_v(x, out, counts)


def _joined_shape(blocks: list[_Block], total: int) -> tuple[int, ...]:
    """It is flat if the rows differ. A rank with nothing to give may not know their shape."""
    givers = [block for block in blocks if block.elements] or blocks
    rows = {block.shape[1:] for block in givers}
    return (sum(block.shape[0] for block in givers), *rows.pop()) if len(rows) == 1 else (total,)
