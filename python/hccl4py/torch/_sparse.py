"""all_reduce of a sparse tensor, which is how DDP sums the gradients of a sparse embedding.

The ranks first gather one another's sizes, as a collective in the program's order. The gather's
epilogue then sends the entries to every rank. The epilogue may run at any point of the program, so
the transfers have a tag of their own, above the tags that torch allows.
"""

from __future__ import annotations

import functools
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .. import _core
from .._errors import HcclError
from .._methods import SPARSE_ALL_REDUCE
from ._translation import Translation

_FIRST_TAG = 1 << 31


def all_reduce(call: Translation, tensor: Tensor, op: Any) -> None:
    """Queue the sum, which replaces the tensor's entries."""
    if call.group.chip != "":
        raise call.refusal("a chip has no sparse tensors; pass a dense one")
    if op.op != ReduceOp.SUM:
        raise call.refusal(f"a sparse tensor takes only SUM, not {op.op.name}")
    own = tensor.detach().coalesce()
    indices, values = call.take(own.indices()), call.take(own.values())
    kind = f"{tuple(own.shape)} with {own.sparse_dim()} sparse dimensions, of {own.dtype}"
    header = indices.new_tensor([len(values), zlib.crc32(kind.encode()), call.group.calls])
    headers = header.new_empty(call.group.size, len(header))

    def exchange() -> None:
        counts, kinds, numbers = headers.T.tolist()
        if others := [rank for rank, each in enumerate(kinds) if each != kinds[call.group.rank]]:
            call.failure = call.refusal(
                f"this rank's sparse tensor is {kind}, but that of rank "
                f"{call.group.ranks[others[0]]} is not"
            )
            call.group.sparse_sums.discard(call)
            return
        try:
            _exchange(call, tensor, indices, values, counts, _FIRST_TAG + numbers[0] % _FIRST_TAG)
        except HcclError as error:
            call.failure = call.group.explain(error, call.name)

    call.is_async = True
    call.outputs.append(tensor)
    call.group.sparse_sums.add(call)
    call.run(call.comm.all_gather, header, headers, _as=SPARSE_ALL_REDUCE, _then=(exchange, []))


def barrier(call: Translation) -> None:
    """Queue a barrier that, like Gloo's, ends only after the earlier sums."""
    earlier = list(call.group.sparse_sums)

    def follow() -> None:
        if sequels := [each.sequel for each in earlier if each.sequel is not None]:
            call.sequel = functools.reduce(_core.Work._joined, sequels)

    call.is_async = True
    call.run(call.comm.barrier, _then=(follow, []))


def _exchange(
    call: Translation, tensor: Tensor, indices: Tensor, values: Tensor, counts: list[int], tag: int
) -> None:
    comm, rank = call.comm, call.group.rank
    parts = [
        (indices.new_empty(len(indices), count), values.new_empty(count, *values.shape[1:]))
        for count in counts
    ]
    peers = [peer for peer in range(len(parts)) if peer != rank]
    parts[rank] = indices, values
    sends = [(each, peer, tag) for peer in peers for each in parts[rank]]
    recvs = [(each, peer, tag) for peer in peers for each in parts[peer]]
    transfers = comm.batch_send_recv(sends, recvs, async_op=True)
    # A copy to oneself carries the epilogue, which runs after every call that uses the parts.
    epilogue = (
        functools.partial(_add_up, call, tensor, parts),
        [each for part in parts for each in part],
    )
    copy: Any = comm.batch_send_recv
    last = copy([(bytearray(1), rank)], [(bytearray(1), rank)], async_op=True, _then=epilogue)
    call.sequel = last._joined(transfers)


def _add_up(call: Translation, tensor: Tensor, parts: list[tuple[Tensor, Tensor]]) -> None:
    """Add the parts in rank order, as Gloo does, so that the result has the same bits as Gloo's."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        terms = [
            torch.sparse_coo_tensor(*part, tensor.shape, device="cpu", check_invariants=False)
            for part in parts
        ]
        tensor.copy_(functools.reduce(torch.add, terms).coalesce())
    call.group.sparse_sums.discard(call)
