"""torch's operators that a chip has and the CPU lacks or narrows, and torch_npu's casts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .randomness import cpu_generator
from .references import NUMBERED_TYPES, reference, refuse_any


@reference("npu::_npu_dtype_cast", "npu::_npu_dtype_cast_backward")
def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


@reference("npu::npu_dtype_cast", "npu::npu_dtype_cast_backward")
def _cast_to_numbered_type(x: Tensor, dtype: int | torch.dtype, *others: int | None) -> Tensor:
    if isinstance(dtype, int):
        refuse_any("npu_dtype_cast", dtype=dtype not in NUMBERED_TYPES)
        dtype = NUMBERED_TYPES[dtype]
    refuse_any("npu_dtype_cast", input_dtype=any((each or 0) >= 256 for each in others))
    return _cast(x, dtype)


@reference(
    *(f"npu::{n}" for n in ("npu_format_cast", "_npu_format_cast", "npu_format_cast.Tensor"))
)
def _format_cast(x: Tensor, *format_and_types: object, **keywords: object) -> Tensor:
    """Rehearsal keeps every tensor in the plain format."""
    return x.clone()


@reference("npu::npu_format_cast_.acl_format")
def _format_cast_in_place(x: Tensor, *format_and_types: object, **keywords: object) -> Tensor:
    return x


@reference("aten::div_.Tensor", "aten::div_.Scalar")
def _divide(x: Tensor, divisor: Any) -> Tensor:
    """On a chip div_ takes integers too, which torch_npu's AVG relies on."""
    if x.is_floating_point() or x.is_complex():
        return x.div_(divisor)
    return x.copy_(x.div(divisor, rounding_mode="trunc"))


# native_dropout and randperm have no parameter for a generator, so they call cpu_generator().


@reference("aten::native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    is_kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p, generator=cpu_generator())
    return (x * is_kept).mul_(0 if p == 1 else 1 / (1 - p)), is_kept


@reference("aten::randperm", "aten::randperm.out")
def _permutation(count: int, **options: Any) -> Tensor:
    return torch.randperm(count, generator=cpu_generator(), **options)


@reference("aten::histc")
def _histogram(x: Tensor, *arguments: Any) -> Tensor:
    return torch.histc(x if x.is_floating_point() else x.double(), *arguments).to(x.dtype)


def _per_channel(x: Tensor, like: Tensor) -> Tensor:
    return x.float().view(-1, *[1] * (like.dim() - 2))


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


# The five steps of SyncBatchNorm.


@reference("aten::batch_norm_stats")
def _statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.float(), _other_axes(x), correction=0)
    return mean, (variance + eps).rsqrt()


@reference("aten::batch_norm_gather_stats_with_counts")
def _merged_statistics(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    counts = counts.float().view(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = (invstds.pow(-2) - eps + (means - mean).square()).where(counts > 0, 0) * counts
    for running, found in ((running_mean, mean), (running_var, squares.sum(0) / (total - 1))):
        if running is not None:
            running.lerp_(found.to(running.dtype), momentum)
    return mean, (squares.sum(0) / total + eps).rsqrt()


@reference("aten::batch_norm_elemt")
def _normalised(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    factor = _per_channel(invstd if weight is None else invstd * weight, x)
    y = (x - _per_channel(mean, x)) * factor
    return (y if bias is None else y + _per_channel(bias, x)).to(x.dtype)


@reference("aten::batch_norm_backward_reduce")
def _gradient_sums(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, ...]:
    total = grad.float().sum(_other_axes(x))
    moment = (grad * (x - _per_channel(mean, x))).sum(_other_axes(x))
    dtype = total.dtype if weight is None else weight.dtype
    return total, moment, (moment * invstd).to(dtype), total.to(dtype)


@reference("aten::batch_norm_backward_elemt")
def _input_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    moment: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    along = (x - _per_channel(mean, x)) * _per_channel(invstd.square() * moment / count, x)
    factor = _per_channel(invstd if weight is None else invstd * weight, x)
    return ((grad - _per_channel(total / count, x) - along) * factor).to(x.dtype)


# Off the CPU, torch's LSTM and GRU call these cells. A cell's last result is for its backward pass.


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@reference("aten::_thnn_fused_lstm_cell")
def _lstm_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    i, f, g, o = (_biased(of_input, input_bias) + _biased(of_hidden, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_cell = f * cell + i * g
    return o * new_cell.tanh(), new_cell, torch.cat((i, f, g, o), 1)


@reference("aten::_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    d_hidden: Tensor | None,
    d_new_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    gates: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    (i, f, g, o), squashed = gates.chunk(4, 1), new_cell.tanh()
    d_hidden = torch.zeros_like(cell) if d_hidden is None else d_hidden
    d_cell = _biased(d_hidden * o * (1 - squashed.square()), d_new_cell)
    parts = d_cell * g * i * (1 - i), d_cell * cell * f * (1 - f), d_cell * i * (1 - g.square())
    d_gates = torch.cat((*parts, d_hidden * squashed * o * (1 - o)), 1)
    return d_gates, d_cell * f, d_gates.sum(0) if has_bias else None


@reference("aten::_thnn_fused_gru_cell")
def _gru_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    x_r, x_z, x_n = _biased(of_input, input_bias).chunk(3, 1)
    h_r, h_z, h_n = _biased(of_hidden, hidden_bias).chunk(3, 1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = (x_n + r * h_n).tanh()
    return n + z * (hidden - n), torch.cat((r, z, n, hidden, h_n), 1)


@reference("aten::_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    r, z, n, hidden, h_n = saved.chunk(5, 1)
    d_n, d_z = grad * (1 - z) * (1 - n.square()), grad * (hidden - n) * z * (1 - z)
    d_r = d_n * h_n * r * (1 - r)
    d_input, d_hidden = torch.cat((d_r, d_z, d_n), 1), torch.cat((d_r, d_z, d_n * r), 1)
    biases = (d_input.sum(0), d_hidden.sum(0)) if has_bias else (None, None)
    return d_input, d_hidden, grad * z, *biases
