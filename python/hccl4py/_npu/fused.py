"""The fused operators of transformers, verl and LLaMA-Factory. Half types compute in float32."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .references import NUMBERED_TYPES, reference, refuse_any


def _last_axes(like: Tensor) -> list[int]:
    return list(range(-like.dim(), 0))


@reference("npu::npu_rms_norm")
def _rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    wide = x.float()
    rstd = wide.square().mean(_last_axes(gamma), keepdim=True).add_(epsilon).rsqrt_()
    return (wide * rstd * gamma).to(x.dtype), rstd


@reference("npu::npu_rms_norm_backward")
def _rms_norm_backward(
    grad: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    normed, scaled = x.float() * rstd, grad.float() * gamma
    along = (scaled * normed).mean(_last_axes(gamma), keepdim=True)
    return ((scaled - normed * along) * rstd).to(x.dtype), (grad * normed).sum_to_size(gamma.shape)


@reference("npu::npu_add_rms_norm")
def _add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, ...]:
    return *_rms_norm(total := x1 + x2, gamma, epsilon), total


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    if x.shape[dim] % 2:
        raise RuntimeError(
            f"the dimension that is halved has {x.shape[dim]} elements, an odd number"
        )
    return tuple(x.float().chunk(2, dim))


@reference("npu::npu_swiglu")
def _swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, value = _halves(x, dim)
    return (functional.silu(gate) * value).to(x.dtype)


@reference("npu::npu_swiglu_backward")
def _swiglu_backward(grad: Tensor, x: Tensor, dim: int = -1) -> Tensor:
    gate, value = _halves(x, dim)
    d_gate = torch.ops.aten.silu_backward(grad * value, gate)
    return torch.cat((d_gate, grad * functional.silu(gate)), dim).to(x.dtype)


def _rotated(x: Tensor, mode: str) -> Tensor:
    if mode == "half":
        first, second = _halves(x, -1)
        return torch.cat((-second, first), -1)
    refuse_any("npu_rotary_mul", rotary_mode=mode != "interleave")
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2).float()


@reference("npu::npu_rotary_mul")
def _rotary_mul(
    x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    refuse_any("npu_rotary_mul", rotate=rotate)
    return (x.float() * cos + _rotated(x, rotary_mode) * sin).to(x.dtype)


@reference("npu::npu_rotary_mul_backward")
def _rotary_mul_backward(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, ...]:
    grad = grad.float()
    # The rotation's transpose is its negative.
    d_x = grad * cos - _rotated(grad * sin, rotary_mode)
    found = (d_x, x), (grad * x, cos), (grad * _rotated(x, rotary_mode), sin)
    return tuple(each.sum_to_size(like.shape).to(like.dtype) for each, like in found)


@reference("npu::npu_gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@reference("npu::npu_gelu_backward")
def _gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return torch.ops.aten.gelu_backward(grad, x, approximate=approximate)


@reference("npu::npu_moe_token_permute")
def _permute(
    tokens: Tensor, experts: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """The second result says where each of a token's copies went."""
    refuse_any("npu_moe_token_permute", padded_mode=padded_mode)
    copies = experts.shape[-1] if experts.dim() > 1 else 1
    order = experts.flatten().argsort(stable=True)
    return tokens[order[: num_out_tokens or None] // copies], order.argsort().int()


def _rows_at(rows: Tensor, places: Tensor) -> Tensor:
    """Return the rows at `places`. A place past the end marks a dropped token, and gives zeros."""
    return functional.pad(rows.float(), (0, 0, 0, 1))[places.long().clamp(max=len(rows))]


@reference("npu::npu_moe_token_permute_grad_v2")
def _permute_backward(
    grad: Tensor,
    places: Tensor,
    count: int,
    dtype: torch.dtype,
    copies: int,
    padded_mode: bool = False,
) -> Tensor:
    return _rows_at(grad, places).unflatten(0, (count, copies)).sum(1).to(grad.dtype)


@reference("npu::_npu_moe_token_unpermute")
def _unpermute(
    tokens: Tensor,
    places: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: object = None,
) -> tuple[Tensor, Tensor]:
    refuse_any("_npu_moe_token_unpermute", padded_mode=padded_mode)
    rows = _rows_at(tokens, places)
    if probs is not None:
        rows = (rows.unflatten(0, probs.shape) * probs.unsqueeze(-1)).sum(1)
    return rows.to(tokens.dtype), tokens.view_as(tokens)


@reference("npu::npu_moe_token_unpermute_grad_v2")
def _unpermute_backward(
    grad: Tensor,
    places: Tensor,
    count: int,
    dtype: torch.dtype,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: object = None,
    tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    rows, d_probs = grad.float(), None
    if probs is not None and tokens is not None:
        picked = _rows_at(tokens, places).unflatten(0, probs.shape)
        d_probs = (picked * rows.unsqueeze(1)).sum(-1).to(probs.dtype)
        rows = (rows.unsqueeze(1) * probs.unsqueeze(-1)).flatten(0, 1)
    d_tokens = rows.new_zeros(count + 1, rows.shape[-1])
    d_tokens.index_add_(0, places.long().clamp(max=count), rows)
    return d_tokens[:count].to(grad.dtype), d_probs


def _group_sizes(group_list: Any, is_counts: bool, total: int) -> list[int]:
    if group_list is None:
        raise RuntimeError("npu_grouped_matmul needs a group_list for these arguments")
    numbers = [int(each) for each in group_list]
    sizes = numbers if is_counts else [b - a for a, b in itertools.pairwise([0, *numbers])]
    if min(sizes) < 0 or sum(sizes) != total:
        raise RuntimeError(
            f"npu_grouped_matmul's groups have the sizes {sizes}, but {total} in all"
        )
    return sizes


@reference("npu::npu_grouped_matmul", "npu::npu_grouped_matmul.List")
def _grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    group_list: Tensor | list[int] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    tuning_config: object = None,
    output_dtype: torch.dtype | int | None = None,
    **others: object,
) -> list[Tensor]:
    """The groups divide the rows (type 0), or the dimension that is summed over (type 2)."""
    refuse_any(
        "npu_grouped_matmul",
        **{
            name: value or None if isinstance(value, list) else value
            for name, value in others.items()
        },
        output_dtype=NUMBERED_TYPES.get(output_dtype, output_dtype) not in (None, x[0].dtype),
        x=not x[0].is_floating_point(),
        weight=weight[0].dtype != x[0].dtype,
        group_type=group_type not in (None, -1, 0, 2) or (group_type == 2 and len(weight) != 1),
        group_list_type=group_list_type not in (None, 0, 1),
    )
    if group_type == 2:
        sizes = _group_sizes(group_list, group_list_type == 1, x[0].shape[1])
        x, weight = x[0].split(sizes, 1), weight[0].split(sizes)
    elif len(weight) == 1 and weight[0].dim() == 3:
        weight, bias = weight[0].unbind(), bias[0].unbind() if bias else None
    if len(x) == 1 and (len(weight) > 1 or group_list is not None):
        x = x[0].split(_group_sizes(group_list, group_list_type == 1, len(x[0])))
    products = [a.float() @ b.float() for a, b in zip(x, weight, strict=True)]
    if bias:
        products = [product + each for product, each in zip(products, bias, strict=True)]
    products = [product.to(x[0].dtype) for product in products]
    if split_item not in (2, 3):
        return products
    return [torch.stack(products) if group_type == 2 else torch.cat(products)]


def _target_weights(
    log_prob: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Return what each log-probability counts for in its row's loss, and the mean's divisor."""
    classes, is_kept = log_prob.shape[1], (target != ignore_index).unsqueeze(1)
    weight = log_prob.new_ones(classes, dtype=torch.float32) if weight is None else weight
    chosen = functional.one_hot(target * is_kept[:, 0], classes) * weight * is_kept
    return chosen * (1 - smoothing) + weight * is_kept * (smoothing / classes), chosen.sum()


@reference("npu::npu_cross_entropy_loss")
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
    return_zloss: bool = False,
) -> tuple[Tensor, ...]:
    refuse_any("npu_cross_entropy_loss", zloss=return_zloss or lse_square_scale_for_zloss)
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    loss = functional.cross_entropy(x.float(), target, weight, reduction=reduction, **options)
    log_prob = x.float().log_softmax(-1)
    return loss.reshape(-1).to(x.dtype), log_prob.to(x.dtype), x.new_empty(0), x.new_empty(0)


@reference("npu::npu_cross_entropy_loss_backward")
def _cross_entropy_backward(
    grad: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    grad_zloss: Tensor | None = None,
    lse_for_zloss: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
) -> Tensor:
    counts, divisor = _target_weights(log_prob, target, weight, ignore_index, label_smoothing)
    found = (log_prob.float().exp() * counts.sum(1, keepdim=True) - counts) * grad.reshape(-1, 1)
    return (found / divisor if reduction == "mean" else found).to(log_prob.dtype)
