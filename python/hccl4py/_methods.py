"""The package's methods that are made of other calls. The ranks compare them, and errors show them.

All are registered here, so that a process can name a method that only its peers have called.
"""

from __future__ import annotations

from ._core import _Method

BROADCAST_OBJECT = _Method("broadcast_object", shows_root=True)
ALL_GATHER_OBJECT = _Method("all_gather_object")
GATHER_OBJECT = _Method("gather_object", shows_root=True)
SCATTER_OBJECT = _Method("scatter_object", shows_root=True)
SEND_OR_RECV_OBJECT = _Method("_object")
SPLIT = _Method("split")
SUBGROUP = _Method("subgroup")
BROADCAST_NAMED = _Method("broadcast_named", shows_root=True)
SPARSE_ALL_REDUCE = _Method("all_reduce", "a sparse tensor")
TORCH_REDUCTIONS = {
    (name, op): _Method(name, f"op={op}", shows_elements=True, shows_root=name == "reduce")
    for name in ("all_reduce", "reduce", "reduce_scatter")
    for op in ("AVG", "PREMUL_SUM")
}
