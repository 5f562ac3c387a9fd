"""all_gather_v for ranks that do not know one another's lengths."""

from __future__ import annotations

from array import array
from typing import Any

from . import _arrays
from ._core import Communicator, as_part

# What each rank tells: its count, how many axes follow the first, and their lengths.
_MOST_AXES = 14
_WORDS = 2 + _MOST_AXES


def all_gather(comm: Communicator, x: Any, out: Any, count: int) -> Any:
    """Return every rank's `x`, which has `count` elements here, in `out` or a new array."""
    rest = _arrays.shape_of(x)[1:] if out is None else ()
    if len(rest) > _MOST_AXES:
        rest = ()
    own = array("q", [count, len(rest), *rest, *[0] * (_MOST_AXES - len(rest))])
    words = comm.all_gather(as_part(own, "all_gather_v lengths"))
    records = [words[start : start + _WORDS] for start in range(0, len(words), _WORDS)]
    counts = [record[0] for record in records]
    if out is None:
        # A rank with nothing to give may not know the rows' shape. If the others differ, it's flat.
        rows = {
            tuple(record[2 : 2 + record[1]]) for record in records if record[0] or not any(counts)
        }
        rest = rows.pop() if len(rows) == 1 else ()
        length = sum(counts) // max(_arrays.product(rest), 1)
        is_flat_kind = not hasattr(x, "shape") or isinstance(x, memoryview)
        out = _arrays.allocate(comm, x, (sum(counts),) if is_flat_kind else (length, *rest))
    return comm.all_gather_v(x, out, counts)
