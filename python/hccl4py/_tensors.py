"""What the binding needs to know of torch and torch_npu. It never imports them."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# NCHW, NHWC, ND and NCDHW. The others are tiled and padded, which the shape does not show.
_PLAIN_NPU_FORMATS = (0, 1, 2, 30)


def describe(tensor: Any, name: str, is_output: bool) -> tuple[int, int, str, int, int | None]:
    """Return a tensor's address, count, type, element size and NPU, or refuse it."""
    kind = tensor.device.type
    if kind not in ("cpu", "npu"):
        raise ValueError(
            f"{name} is on another device ({kind}); move it to the CPU or this rank's NPU"
        )
    is_dense = str(getattr(tensor, "layout", "torch.strided")) == "torch.strided"
    if (
        not is_dense
        or getattr(tensor, "is_nested", False)
        or getattr(tensor, "is_quantized", False)
    ):
        raise TypeError(f"{name} is a sparse, nested or quantized tensor; pass a dense one")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} is not C-contiguous; pass {name}.contiguous()")
    if tensor.is_conj():
        raise ValueError(f"{name} is lazily conjugated; pass {name}.resolve_conj()")
    if tensor.is_neg():
        raise ValueError(f"{name} is lazily negated; pass {name}.resolve_neg()")
    if is_output and tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{name} requires grad, and autograd would not see it change; "
            f"pass {name}.detach(), or call under torch.no_grad()"
        )
    if (
        kind == "npu"
        and int(sys.modules["torch_npu"].get_npu_format(tensor)) not in _PLAIN_NPU_FORMATS
    ):
        raise ValueError(
            f"{name} has a private NPU format; pass torch_npu.npu_format_cast({name}, 2)"
        )
    address, count = tensor.data_ptr(), tensor.numel()
    if count and not address:
        raise ValueError(f"{name} has no memory of its own; pass the local tensor that it wraps")
    element = str(tensor.dtype).removeprefix("torch.")
    return (
        address,
        count,
        element,
        tensor.element_size(),
        tensor.device.index if kind == "npu" else None,
    )


def stream_address(stream: Any, device: int) -> object:
    """Return the handle of a stream, or with None of torch's current one.

    Reading `npu_stream` makes torch_npu submit its own queued work first, so it is never cached.
    """
    if stream is None:
        stream = sys.modules["torch"].npu.current_stream(device)
    return getattr(stream, "npu_stream", stream)
