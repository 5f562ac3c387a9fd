"""torch's collectives, by the names and arguments that its Backend and ProcessGroup share."""

from __future__ import annotations

import math
import operator
from typing import Any

from torch import Tensor
from torch._C import _increment_version  # On Gloo, only all-gathers bump a tensor's version.

from .._core import _Joined
from . import _reductions, _sparse
from ._translation import Translation

Tensors = list[Tensor]


def allreduce(call: Translation, tensors: Tensors, opts: Any) -> None:
    tensor, op = one_tensor(tensors), opts.reduceOp
    if tensor.is_sparse:
        _sparse.all_reduce(call, tensor, op)
        return
    call.outputs.append(tensor)
    x = call.take(tensor)
    # The commonest call of all, and the smallest, goes the shortest way.
    if not call.is_async and (name := _reductions.direct_name(call, op, x.dtype)):
        call.comm.all_reduce(x, op=name)
    else:
        _reductions.reduce(call, "all_reduce", x, x, op)


def allreduce_coalesced(call: Translation, tensors: Tensors, opts: Any) -> None:
    call.outputs = list(tensors)
    op, taken = opts.reduceOp, [call.take(tensor) for tensor in tensors]
    names = {_reductions.direct_name(call, op, x.dtype) for x in taken}
    if len(names) == 1 and None not in names:
        call.run(call.comm.all_reduce, taken, op=names.pop())
    else:
        for x in taken:
            _reductions.reduce(call, "all_reduce", x, x, op)


def reduce(call: Translation, tensors: Tensors, opts: Any) -> None:
    x = _output(call, tensors)
    _reductions.reduce(call, "reduce", x, x, opts.reduceOp, root=opts.rootRank)


def broadcast(call: Translation, tensors: Tensors, opts: Any) -> None:
    call.run(call.comm.broadcast, _output(call, tensors), root=opts.rootRank)


def all_gather_single(call: Translation, output: Tensor, tensor: Tensor, opts: Any) -> None:
    x, out = call.take(tensor), call.take(output)
    call.outputs.append(output)
    _increment_version([output])
    call.run(call.comm.all_gather, _apart(x, out, call.group.rank * x.nbytes), out)


def all_gather_single_coalesced(
    call: Translation, outputs: Tensors, tensors: Tensors, opts: Any
) -> None:
    for output, tensor in zip(outputs, tensors, strict=True):
        all_gather_single(call, output, tensor, opts)


def allgather(call: Translation, outputs: list[Tensors], tensors: Tensors, opts: Any) -> None:
    x = _input(call, tensors)
    blocks = _blocks(call, _one_list(outputs), x, "the output list", has_own=True)
    call.outputs.extend(_one_list(outputs))
    _increment_version(list(_one_list(outputs)))
    if all(block.numel() == x.numel() for block in blocks):
        call.run(call.comm.all_gather, x, _Joined(blocks, True))
        return
    # Not every chip and release has all_gather_v.
    sent, displs = [x.numel()] * len(blocks), [0] * len(blocks)
    call.run(
        call.comm.all_to_all_v, x, _Joined(blocks, True), sent, _counts(blocks), send_displs=displs
    )


def allgather_coalesced(
    call: Translation, outputs: list[Tensors], tensors: Tensors, opts: Any
) -> None:
    """There is a list of outputs for each rank, with an entry for each input."""
    for column, tensor in zip(zip(*outputs, strict=True), tensors, strict=True):
        allgather(call, [list(column)], [tensor], opts)


def gather(call: Translation, outputs: list[Tensors], tensors: Tensors, opts: Any) -> None:
    x = _input(call, tensors)
    joined = counts = None
    if opts.rootRank == call.group.rank:
        blocks = _blocks(call, _one_list(outputs), x, "the gather list", has_own=True)
        call.outputs = list(_one_list(outputs))
        joined, counts = _Joined(blocks, True), _counts(blocks)
    call.run(call.comm.gather_v, x, joined, counts, root=opts.rootRank)


def gather_single(call: Translation, output: Tensor, tensor: Tensor, opts: Any) -> None:
    x, out = call.take(tensor), call.take(output)
    call.outputs = [output]
    call.run(call.comm.gather, _apart(x, out, call.group.rank * x.nbytes), out, root=opts.rootRank)


def scatter(call: Translation, outputs: Tensors, tensors: list[Tensors], opts: Any) -> None:
    out = _output(call, outputs)
    joined = counts = None
    if opts.rootRank == call.group.rank:
        blocks = _blocks(call, _one_list(tensors), out, "the scatter list", has_own=True)
        joined, counts = _Joined(blocks, True), _counts(blocks)
    call.run(call.comm.scatter_v, joined, out, counts, root=opts.rootRank)


def reduce_scatter_single(call: Translation, output: Tensor, tensor: Tensor, opts: Any) -> None:
    x, out = call.take(tensor), call.take(output)
    if x.dtype != out.dtype or x.numel() != out.numel() * call.group.size:
        raise ValueError(
            f"the input is {x.numel()} of {x.dtype}, but must be {call.group.size} times "
            f"the output, which is {out.numel()} of {out.dtype}"
        )
    call.outputs.append(output)
    source = _apart(x, out, -call.group.rank * out.nbytes)
    _reductions.reduce(call, "reduce_scatter", source, out, opts.reduceOp)


def reduce_scatter_single_coalesced(
    call: Translation, outputs: Tensors, tensors: Tensors, opts: Any
) -> None:
    for output, tensor in zip(outputs, tensors, strict=True):
        reduce_scatter_single(call, output, tensor, opts)


def reduce_scatter(call: Translation, outputs: Tensors, tensors: list[Tensors], opts: Any) -> None:
    out = _output(call, outputs)
    blocks = _blocks(call, _one_list(tensors), out, "the input list", has_own=True)
    if all(block.numel() == out.numel() for block in blocks):
        _reductions.reduce(call, "reduce_scatter", _Joined(blocks, True), out, opts.reduceOp)
        return
    # Not every chip and release has reduce_scatter_v.
    for root, block in enumerate(blocks):
        target = out if root == call.group.rank else block
        _reductions.reduce(call, "reduce", block, target, opts.reduceOp, root=root)


def all_to_all_single(
    call: Translation,
    output: Tensor,
    tensor: Tensor,
    output_rows: list[int],
    input_rows: list[int],
    opts: Any,
) -> None:
    x, out = call.take(tensor), call.take(output)
    call.outputs = [output]
    sent = _split_counts(call, x, input_rows, "input")
    received = _split_counts(call, out, output_rows, "output")
    call.run(call.comm.all_to_all_v, _apart(x, out), out, sent, received)


def alltoall(call: Translation, outputs: Tensors, tensors: Tensors, opts: Any) -> None:
    sent = _blocks(call, tensors, tensors[0] if tensors else None, "the input list")
    received = _blocks(call, outputs, sent[0], "the output list")
    call.outputs = list(outputs)
    call.run(
        call.comm.all_to_all_v,
        _Joined(sent, True),
        _Joined(received, True),
        _counts(sent),
        _counts(received),
    )


def barrier(call: Translation, opts: Any) -> None:
    if call.group.sparse_sums:
        _sparse.barrier(call)
    else:
        call.run(call.comm.barrier)


def one_tensor(given: Tensors | Tensor) -> Tensor:
    """Return the call's one tensor. torch passes it in a list, but a program may pass it bare."""
    if isinstance(given, Tensor):
        return given
    if len(given) != 1:
        raise ValueError(f"the call takes one tensor on each rank, not a list of {len(given)}")
    return given[0]


def _one_list(given: list[Tensors] | Tensors) -> Tensors:
    return given[0] if len(given) == 1 and not isinstance(given[0], Tensor) else given


def _input(call: Translation, given: Tensors) -> Tensor:
    return call.take(one_tensor(given))


def _output(call: Translation, given: Tensors) -> Tensor:
    call.outputs.append(tensor := one_tensor(given))
    return call.take(tensor)


def _blocks(
    call: Translation, tensors: Tensors, like: Any, name: str, has_own: bool = False
) -> Tensors:
    """Check a list of one tensor for each rank. If `has_own`, this rank's has `like`'s size."""
    size, rank = call.group.size, call.group.rank
    if len(tensors) != size:
        raise ValueError(f"{name} has {len(tensors)} tensors, but the group has {size} ranks")
    if odd := [tensor.dtype for tensor in tensors if tensor.dtype != like.dtype]:
        raise TypeError(f"{name} has a tensor of {odd[0]}, but the call is on {like.dtype}")
    if has_own and tensors[rank].numel() != like.numel():
        raise ValueError(
            f"this rank's entry in {name} has {tensors[rank].numel()} elements, "
            f"but its tensor has {like.numel()}"
        )
    return [call.take(tensor) for tensor in tensors]


def _counts(blocks: Tensors) -> list[int]:
    return [block.numel() for block in blocks]


def _apart(x: Tensor, out: Tensor, in_place_offset: int | None = None) -> Tensor | _Joined:
    """Return `x`, to be staged if it overlaps `out` other than at `in_place_offset` bytes."""
    offset = x.data_ptr() - out.data_ptr()
    overlaps = -x.nbytes < offset < out.nbytes and offset != in_place_offset
    return _Joined([x]) if overlaps else x


def _split_counts(call: Translation, tensor: Tensor, rows: list[int], name: str) -> list[int]:
    """torch's split sizes are rows, and an empty list means equal parts."""
    size, (length, *rest) = call.group.size, tensor.shape or (1,)
    rows = list(map(operator.index, rows if rows is not None else ()))
    if not rows and length % size:
        raise ValueError(f"the {name} has {length} rows, which do not divide among {size} ranks")
    rows = rows or [length // size] * size
    if len(rows) != size or sum(rows) != length or min(rows) < 0:
        raise ValueError(
            f"the {name}'s split sizes are {rows}, but must be {size} numbers "
            f"that add up to its {length} rows"
        )
    return [each * math.prod(rest) for each in rows]
