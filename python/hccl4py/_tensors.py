"""What the binding needs to know of torch and torch_npu. This module imports neither."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

# NCHW, NHWC, ND and NCDHW. Other formats are tiled and padded, which the shape does not show.
_PLAIN_NPU_FORMATS = (0, 1, 2, 30)


def describe(tensor: Any, name: str) -> tuple[object, ...]:
    """Return what arrays/tensor.cpp reads of a tensor. Raises TypeError or ValueError.

    The fields are address, type, element size, shape, strides, NPU, storage and offset in bytes.
    """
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
    if tensor.is_conj():
        raise ValueError(f"{name} is lazily conjugated; use what its resolve_conj() returns")
    if tensor.is_neg():
        raise ValueError(f"{name} is lazily negated; use what its resolve_neg() returns")
    _check_not_followed(tensor, name)
    if kind == "npu" and not has_plain_format(tensor):
        raise ValueError(
            f"{name} has a private NPU format; pass torch_npu.npu_format_cast({name}, 2)"
        )
    size, shape, strides = tensor.element_size(), tuple(tensor.shape), tuple(tensor.stride())
    address, storage, offset = 0, None, tensor.storage_offset() * size
    if 0 not in shape:
        last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        address, storage = _memory_of(tensor, name, offset, offset + (last + 1) * size)
    element = str(tensor.dtype).removeprefix("torch.")
    return (
        address,
        element,
        size,
        shape,
        strides,
        tensor.device.index if kind == "npu" else None,
        storage,
        offset,
    )


def has_plain_format(tensor: Any) -> bool:
    """Return whether an NPU tensor's elements lie where its strides say."""
    return int(sys.modules["torch_npu"].get_npu_format(tensor)) in _PLAIN_NPU_FORMATS


def _check_not_followed(tensor: Any, name: str) -> None:
    """Autograd and tracers follow only torch's own operators, and would miss the call."""
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires grad, but no gradient flows through this call. If none should, "
            "pass it detached or call under torch.no_grad(); else make the call in a "
            "torch.autograd.Function"
        )
    if tracer := active_tracer():
        raise ValueError(
            f"{tracer} cannot record this call; use torch.compile, or make the call in a "
            "torch.library.custom_op"
        )
    if not isinstance(tensor, torch.Tensor):
        return
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise ValueError(f"{name} is inside a torch.func transform, which cannot follow this call")
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(
            f"{name} has a forward-mode tangent, which would not go through this call; "
            "make the call on its primal, and again on its tangent"
        )


def active_tracer() -> str:
    """Return the name of the tracer whose graph would leave out this thread's call, or ""."""
    if sys.modules["torch"].jit.is_tracing():
        return "torch.jit.trace"
    proxies: Any = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if getattr(proxies, "_CURRENT_MAKE_FX_TRACER", None) is not None:
        # The mode is off in other threads, and inside an operator that has been recorded.
        return "" if proxies.get_proxy_mode() is None else "make_fx or torch.export"
    is_symbolic = getattr(sys.modules.get("torch.fx._symbolic_trace"), "CURRENT_PATCHER", None)
    return "torch.fx" if is_symbolic else ""


def _memory_of(tensor: Any, name: str, begin: int, end: int) -> tuple[int, object]:
    """Return the address and the storage. With no memory, tensor.data_ptr() is just the offset."""
    try:
        storage = tensor.untyped_storage()
        base = 0 if storage.device.type == "meta" else storage.data_ptr()
    except RuntimeError:  # torch raises for the storage of a wrapper tensor.
        base = 0
    if not base:
        raise ValueError(
            f"{name} has no memory of its own; pass the local tensor that it wraps, "
            "or give its storage back its size"
        )
    if end > storage.nbytes():
        raise ValueError(
            f"{name} needs {end} bytes of its storage, which has only {storage.nbytes()}"
        )
    return base + begin, storage


def are_views(storage: object, count: int, known: list[Any]) -> bool:
    """Return whether the storage has `count` ordinary views, besides the `known` tensors.

    torch counts a storage's tensors, but does not list them. So the garbage collector's objects are
    searched, youngest generation first.
    """
    torch, known_ids = sys.modules["torch"], set(map(id, known))
    views = {}
    for generation in range(3):
        for each in gc.get_objects(generation):
            is_view = (
                type(each) is torch.Tensor and id(each) not in known_ids and each._base is not None
            )
            if is_view and torch._C._has_storage(each) and each.untyped_storage() is storage:
                views[id(each)] = each
        if len(views) >= count:
            return True
    return False


def name_reduction(op: object) -> str | None:
    """Return our name for one of torch.distributed's reductions; None for anything else."""
    kind: Any = getattr(sys.modules.get("torch.distributed"), "ReduceOp", None)
    if kind is None or not isinstance(op, kind):
        return None
    names = {"SUM": "sum", "PRODUCT": "prod", "MAX": "max", "MIN": "min", "AVG": "avg"}
    return names.get(getattr(op, "op", op).name)


def find_version_bump() -> Callable[[list[Any]], None]:
    """Return what tells autograd that a list of tensors is being written."""
    torch = sys.modules["torch"]
    if torch.__version__ >= "2.5":
        # What torch.autograd.graph.increment_version calls, in half the time.
        bump: Callable[[list[Any]], None] = torch._C._increment_version
        return bump

    def bump_each(tensors: list[Any]) -> None:
        for tensor in tensors:
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)

    return bump_each


def pack_on_npu(tensors: list[Any], widens: bool) -> Any:
    """Return the tensors' elements in one new flat tensor, in float32 if `widens`."""
    torch, first = sys.modules["torch"], tensors[0]
    wide = torch.complex64 if first.dtype.is_complex else torch.float32
    flat = first.new_empty(
        (sum(each.numel() for each in tensors),), dtype=wide if widens else first.dtype
    )
    for tensor, part in _parts_of(flat, tensors):
        part.copy_(tensor)
    return flat


def unpack_on_npu(tensors: list[Any], flat: Any, divisor: int) -> None:
    """Divide the flat tensor, and copy it back into the tensors, if there are any."""
    if divisor != 1:
        flat.div_(divisor)
    for tensor, part in _parts_of(flat, tensors):
        tensor.copy_(part)


def _parts_of(flat: Any, tensors: list[Any]) -> Iterator[tuple[Any, Any]]:
    start = 0
    for tensor in tensors:
        yield tensor, flat[start : start + tensor.numel()].view(tensor.shape)
        start += tensor.numel()


def stream_address(stream: Any, device: int) -> object:
    """Return the handle of a stream, or of torch's current stream if `stream` is None.

    Reading `npu_stream` makes torch_npu submit its own queued work first, so the handle is never
    cached.
    """
    if stream is None:
        stream = sys.modules["torch"].npu.current_stream(device)
    return getattr(stream, "npu_stream", stream)


def drain_torch_npu(device: int) -> None:
    """Return once torch_npu, if it is in use, has submitted all that it has queued."""
    npu = getattr(sys.modules.get("torch_npu"), "npu", None)
    if npu is None or not npu.is_initialized():
        return
    try:
        stream = npu.current_stream(device)
    except RuntimeError:  # torch_npu raises for a device that it has never used.
        return
    stream_address(stream, device)
