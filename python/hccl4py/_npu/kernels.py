"""Each operator's kernel: that of src/binding/npu/kernel.cpp, and what some need around it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._core import _Kernel
from .._dynamo import not_compiled
from . import attention, fused, randomness, supplied, torch_operators
from .references import REFERENCES

Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]
Function = Callable[..., Any]

_MODULES = attention, fused, torch_operators  # Importing them has filled in the references.
_ON_HOST = {"seed", "offset", "actual_seq_qlen", "actual_seq_kvlen", "scalars", "lengths"}
_ON_HOST |= {"indices", "batch_sizes", "input_lengths", "target_lengths"}
# Huawei's pages for aclnnMatmul, aclnnAddmm, aclnnConvolution and their kin list no float64.
_NO_FLOAT64 = re.compile(r"aten::(b?mm|addb?mm_?|baddbmm_?|(add)?mv_?|_?convolution(_backward)?)")
_UPDATES_STATISTICS = re.compile(r"aten::(native_batch_norm|batch_norm_(gather|update)_stats\w*)")
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


def operator_named(name: str) -> Any:
    """Return the overload that the dispatcher calls `name`."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def kernel_for(name: str) -> Run:
    """Return what runs the operator on NPU tensors."""
    operator, base = operator_named(name), name.partition(".")[0]
    arguments = operator._schema.arguments
    function = _cpu_form(name, operator)
    if _NO_FLOAT64.fullmatch(base):
        function = _refusing_float64(base, function)
    written = [each for each in arguments if each.alias_info and each.alias_info.is_write]
    outputs = [each.name for each in written if each.kwarg_only]
    if outputs:
        function = _on_private_outputs(function, outputs)
    if torch.Tag.nondeterministic_seeded in operator.tags:
        function = randomness.drawing_from_npu(function)
    run = _writing(base, _without_autocast(function), arguments, {each.name for each in written})
    if torch.Tag.nondeterministic_seeded in operator.tags:
        run = randomness.with_npu_generator(run)
    return _resizing(run, outputs, len(operator._schema.returns)) if outputs else run


def _writing(name: str, function: Function, arguments: list[Any], written: set[str]) -> Run:
    """Batch normalisation writes its running statistics in training, whatever its schema says."""
    names = [each.name for each in arguments]

    def kernel(written: set[str]) -> Run:
        return _Kernel(name, function, [(n, n in written, n in _ON_HOST) for n in names]).run

    if not _UPDATES_STATISTICS.fullmatch(name):
        return kernel(written)
    kernels = kernel(written), kernel(written | {"running_mean", "running_var"})
    if "training" not in names:
        return kernels[True]
    place = names.index("training")
    return lambda arguments, keywords: kernels[bool(arguments[place])](arguments, keywords)


def _cpu_form(name: str, operator: Any) -> Function:
    if found := supplied.get(name) or REFERENCES.get(name):
        return found
    if name.startswith("aten::") and torch._C._dispatch_has_computed_kernel_for_dispatch_key(
        name, "CPU"
    ):
        return operator._op  # type: ignore[no-any-return]

    def refuse(*arguments: Any, **keywords: Any) -> None:
        raise NotImplementedError(
            f"{name} has no CPU form, so rehearsal cannot compute it; supply one with "
            f'@hccl4py.npu_kernel("{name}")'
        )

    return refuse


def _without_autocast(function: Function) -> Function:
    """The CPU's autocast must not reach what stands for an NPU's kernel."""
    is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
    key = torch._C.DispatchKey.AutocastCPU

    def compute(*arguments: Any, **keywords: Any) -> Any:
        if is_excluded(key):
            return function(*arguments, **keywords)
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return function(*arguments, **keywords)

    return compute


def _refusing_float64(name: str, function: Function) -> Function:
    def compute(*arguments: Any, **keywords: Any) -> Any:
        if arguments[0].dtype is torch.float64:
            raise RuntimeError(f"{name} does not take float64 on an NPU")
        return function(*arguments, **keywords)

    return compute


def _on_private_outputs(function: Function, names: list[str]) -> Function:
    """A view cannot grow. So this returns, for each `out=`, its result if that has a new shape."""

    def compute(*arguments: Any, **keywords: Any) -> list[Tensor | None]:
        views = [keywords[name] for name in names]
        private = tree_map_only(Tensor, Tensor.clone, views)
        function(*arguments, **{**keywords, **dict(zip(names, private, strict=True))})
        pairs = list(zip(tree_leaves(views), tree_leaves(private), strict=True))
        for view, result in pairs:
            if view is not None and view.shape == result.shape:
                view.copy_(result)
        return [None if view is None or view.shape == new.shape else new for view, new in pairs]

    return compute


def _resizing(run: Run, names: list[str], returns: int) -> Run:
    def run_and_resize(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        outs = tuple(keywords[name] for name in names)
        for out, result in zip(tree_leaves(outs), run(arguments, keywords), strict=True):
            if result is not None:
                out.resize_(result.shape).copy_(result)
        return None if returns == 0 else outs[0] if returns == 1 else outs

    return run_and_resize


def copy_around(own_copy: Any) -> Function:
    """Return the kernel of copy_. Between devices, torch_npu's own orders the streams."""
    on_one_device = functools.cache(lambda: kernel_for("aten::copy_"))

    @not_compiled
    def copy(keys: Any, out: Tensor, x: Tensor, non_blocking: bool = False) -> Any:
        if out.device == x.device:
            return on_one_device()((out, x), {})
        return own_copy.call_boxed(keys, out, x.resolve_conj().resolve_neg(), non_blocking)

    return copy
