"""npu_fusion_attention and its gradient, into which torch_npu turns scaled_dot_product_attention.

In a mask, true means hidden. The forward pass returns each row's softmax maximum and sum, repeated
8 times. The gradient uses the maxima and sums that the caller passes, since ring attention merges
the statistics of several calls.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import randomness
from .references import reference, refuse_any

_NAME = "npu_fusion_attention"
_ALL = 2**31 - 1
_COMPRESSED_MASK = (2048, 2048)
Lengths: TypeAlias = Sequence[int] | Tensor | None


@dataclass
class _Attention:
    """The arguments of both the forward and backward pass. Both compute in float32 and BNSD."""

    query: Tensor
    key: Tensor
    value: Tensor
    heads: int
    layout: str
    pse: Tensor | None
    mask: Tensor | None
    scale: float
    keep_prob: float
    pre_tokens: int
    next_tokens: int
    query_ends: Lengths
    key_ends: Lengths
    sparse_mode: int
    softmax_layout: str
    state: tuple[int, int]

    def __post_init__(self) -> None:
        self.layout = self.layout.upper()
        if self.layout not in ("BSH", "SBH", "BSND", "BNSD", "TND"):
            raise RuntimeError(f"{_NAME} has no input_layout {self.layout!r}")
        types = {each.dtype for each in (self.query, self.key, self.value)}
        if len(types) != 1 or not types < {torch.float16, torch.bfloat16, torch.float32}:
            raise RuntimeError(f"{_NAME} takes one of float16, bfloat16 and float32, not {types}")
        if not 0 < self.keep_prob <= 1:
            raise RuntimeError(f"keep_prob of {_NAME} is {self.keep_prob}, but must be in (0, 1]")
        refuse_any(
            _NAME,
            sparse_mode=self.sparse_mode not in range(5),
            pse=self.pse is not None and self.layout == "TND",
        )
        self.width = self.query.shape[-1] // (self.heads if "H" in self.layout else 1)
        self.key_heads = self.to_bnsd(self.key, self.key.shape[-1] // self.width).shape[1]
        if (
            self.to_bnsd(self.query, self.heads).shape[1] != self.heads
            or self.heads % self.key_heads
        ):
            raise RuntimeError(
                f"head_num of {_NAME} is {self.heads}, which does not suit the shapes"
            )
        self.generator = randomness.generator_at(*self.state) if self.keep_prob < 1 else None

    def to_bnsd(self, x: Tensor, heads: int) -> Tensor:
        """Return a view of `x` as batch, head, sequence, width (BNSD)."""
        if self.layout == "BNSD":
            return x
        if self.layout == "TND":
            return x.transpose(0, 1).unsqueeze(0)
        x = x.unflatten(-1, (heads, -1)) if "H" in self.layout else x
        return x.permute(1, 2, 0, 3) if self.layout == "SBH" else x.transpose(1, 2)

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the query, and a key and a value for each of its heads."""
        key, value = (self.to_bnsd(x, self.key_heads).float() for x in (self.key, self.value))
        if (group := self.heads // self.key_heads) != 1:
            key, value = (x.repeat_interleave(group, dim=1) for x in (key, value))
        return self.to_bnsd(self.query, self.heads).float(), key, value

    def sequences(self) -> Iterator[tuple[slice, slice]]:
        """Yield the rows of the query and of the key that attend to one another."""
        if self.layout != "TND":
            yield slice(None), slice(None)
            return
        if self.query_ends is None or self.key_ends is None:
            raise RuntimeError(f"{_NAME} needs actual_seq_qlen and actual_seq_kvlen for TND")
        spans = (itertools.pairwise([0, *map(int, e)]) for e in (self.query_ends, self.key_ends))
        for rows, columns in zip(*spans, strict=True):
            if rows[1] > len(self.query) or columns[1] > len(self.key):
                raise RuntimeError(f"a sequence of {_NAME} ends past the last token")
            if rows[1] > rows[0] and columns[1] > columns[0]:
                yield slice(*rows), slice(*columns)

    def statistics(self, stored: Tensor, rows: slice) -> Tensor:
        """Return a view of one sequence's maxima or sums, as B, N, S, 8."""
        if self.layout != "TND":
            return stored
        if self.softmax_layout == "TND":
            return stored[rows].transpose(0, 1).unsqueeze(0)
        return stored[rows].view(1, self.heads, -1, 8)  # Each sequence has its heads first.

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        """Return the masked scores."""
        scores = query @ key.mT
        if self.pse is not None:
            refuse_any(_NAME, pse=self.pse.shape[-2] not in (1, query.shape[-2]))
            scores += self.pse
        scores *= self.scale
        if self.mask is None:
            return scores
        return scores.masked_fill_(self._hidden(self.mask, *scores.shape[-2:]), -math.inf)

    def dropout(self, like: Tensor) -> Tensor | None:
        """Return the factors for one sequence's probabilities."""
        if self.generator is None:
            return None
        factors = like.new_empty(like.shape).bernoulli_(self.keep_prob, generator=self.generator)
        return factors.div_(self.keep_prob)

    def _hidden(self, mask: Tensor, rows: int, columns: int) -> Tensor:
        def outside(before: int, after: int, corner: int) -> Tensor:
            ahead = torch.arange(columns, device="cpu") - torch.arange(rows, device="cpu")[:, None]
            return (ahead - corner > after) | (ahead - corner < -before)

        if self.sparse_mode >= 2:
            if mask.shape != _COMPRESSED_MASK:
                raise RuntimeError(
                    f"sparse_mode {self.sparse_mode} of {_NAME} needs an atten_mask of "
                    f"{_COMPRESSED_MASK}, not {tuple(mask.shape)}"
                )
            band = (self.pre_tokens, self.next_tokens) if self.sparse_mode == 4 else (_ALL, 0)
            return outside(*band, 0 if self.sparse_mode == 2 else columns - rows)
        hidden = (mask[:rows, :columns] if self.layout == "TND" else mask).bool()
        is_band = self.sparse_mode == 0 and (self.pre_tokens < rows or self.next_tokens < columns)
        if is_band and (outside(self.pre_tokens, self.next_tokens, 0) & ~hidden).any():
            raise RuntimeError(
                f"atten_mask of {_NAME} shows what pre_tockens and next_tockens hide, for which a "
                "chip's result is wrong"
            )
        return hidden


def _exp_(x: Tensor) -> Tensor:
    """Compute exp in place. torch's exp_ is ten times slower if many scores are minus infinity."""
    return x.mul_(math.log2(math.e)).exp2_()


def _forward(call: _Attention) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    query, key, value = call.inputs()
    width = value.shape[-1] * (call.heads if "H" in call.layout else 1)
    out = call.query.new_zeros((*call.query.shape[:-1], width))
    shape = call.query.shape[:2] if call.layout == "TND" else query.shape[:3]
    maxima, sums = query.new_zeros((*shape, 8)), query.new_zeros((*shape, 8))
    for rows, columns in call.sequences():
        scores = call.scores(query[:, :, rows], key[:, :, columns])
        # A row that is wholly hidden gives zeros.
        maximum = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(torch.float32).min)
        total = _exp_(scores.sub_(maximum)).sum(-1, keepdim=True)
        call.statistics(maxima, rows).copy_(maximum)
        call.statistics(sums, rows).copy_(total)
        if (dropout := call.dropout(scores)) is not None:
            scores *= dropout
        attended = (scores @ value[:, :, columns]).div_(total.clamp_(min=1))
        call.to_bnsd(out, call.heads)[:, :, rows] = attended
    return out, maxima, sums, out.new_empty(0)


def _backward(
    call: _Attention, grad: Tensor, maxima: Tensor, sums: Tensor, out: Tensor
) -> tuple[Tensor, ...]:
    inputs = query, key, value = call.inputs()
    grad, out = (call.to_bnsd(x, call.heads).float() for x in (grad, out))
    maxima, sums = maxima.contiguous(), sums.contiguous()
    d_query, d_key, d_value = (x.new_zeros(x.shape) for x in inputs)
    d_pse = call.query.new_empty(0)
    for rows, columns in call.sequences():
        q, k, v, g = query[:, :, rows], key[:, :, columns], value[:, :, columns], grad[:, :, rows]
        maximum, total = (call.statistics(each, rows)[..., :1] for each in (maxima, sums))
        weights = _exp_(call.scores(q, k).sub_(maximum)).div_(total.where(total != 0, 1))
        dropout, d_scores = call.dropout(weights), g @ v.mT
        if dropout is not None:
            d_scores *= dropout
        d_scores.sub_((g * out[:, :, rows]).sum(-1, keepdim=True)).mul_(weights).mul_(call.scale)
        d_value[:, :, columns] = (weights if dropout is None else weights * dropout).mT @ g
        d_query[:, :, rows], d_key[:, :, columns] = d_scores @ k, d_scores.mT @ q
        if call.pse is not None:
            d_pse = d_scores.sum_to_size(call.pse.shape).to(call.pse.dtype)

    def like(original: Tensor, found: Tensor, heads: int) -> Tensor:
        result = original.new_empty(original.shape)
        shared = found if heads == call.heads else found.unflatten(1, (heads, -1)).sum(2)
        call.to_bnsd(result, heads).copy_(shared)
        return result

    d_key, d_value = (
        like(call.key, d_key, call.key_heads),
        like(call.value, d_value, call.key_heads),
    )
    return like(call.query, d_query, call.heads), d_key, d_value, d_pse, out.new_empty(0)


def _state_for(keep_prob: float, seed: int = 0, offset: int = 0) -> tuple[int, int]:
    if keep_prob >= 1 or seed != 0:
        return seed, offset
    seed, offset = randomness.next_state(torch.device("npu"))
    return seed % 2**63, offset


@reference("npu::npu_fusion_attention")
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _ALL,
    next_tockens: int = _ALL,
    inner_precise: int = 0,
    prefix: Lengths = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Any, ...]:
    refuse_any(_NAME, padding_mask=padding_mask, sink=sink, dropout_mask=dropout_mask)
    state = _state_for(keep_prob, seed, offset)
    call = _Attention(
        *(query, key, value, head_num, input_layout, pse, atten_mask, scale, keep_prob),
        *(pre_tockens, next_tockens, actual_seq_qlen, actual_seq_kvlen, sparse_mode),
        *(softmax_layout, state),
    )
    return *_forward(call), *state, 0


@reference("npu::npu_fusion_attention_v3")
def _attend_v3(*arguments: Any, **keywords: Any) -> tuple[Any, ...]:
    """Like _attend, but return the seed and the offset as tensors."""
    *results, seed, offset, _ = _attend(*arguments, **keywords)
    return *results, *torch.tensor([[seed], [offset]], device="cpu")


@reference("npu::npu_fusion_attention_grad", "npu::npu_fusion_attention_grad_v3")
def _attend_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    attention_in: Tensor,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _ALL,
    next_tockens: int = _ALL,
    seed: int | Tensor = 0,
    offset: int | Tensor = 0,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    sparse_mode: int = 0,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    **no_effect: object,
) -> tuple[Tensor, ...]:
    refuse_any(f"{_NAME}_grad", padding_mask=padding_mask, sink=sink)
    call = _Attention(
        *(query, key, value, head_num, input_layout, pse, atten_mask, scale_value, keep_prob),
        *(pre_tockens, next_tockens, actual_seq_qlen, actual_seq_kvlen, sparse_mode),
        *(softmax_layout, (int(seed), int(offset))),
    )
    return _backward(call, dy, softmax_max, softmax_sum, attention_in)
