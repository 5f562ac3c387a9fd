"""The 14 operators of the flat API: the same objects as in `hccl4py`."""

from ._core import (
    all_gather,
    all_gather_v,
    all_reduce,
    all_to_all,
    all_to_all_v,
    all_to_all_vc,
    batch_send_recv,
    broadcast,
    recv,
    reduce,
    reduce_scatter,
    reduce_scatter_v,
    scatter,
    send,
)

__all__ = [
    "all_gather",
    "all_gather_v",
    "all_reduce",
    "all_to_all",
    "all_to_all_v",
    "all_to_all_vc",
    "batch_send_recv",
    "broadcast",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_v",
    "scatter",
    "send",
]
