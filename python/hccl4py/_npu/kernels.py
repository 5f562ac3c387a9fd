"""Each operator's kernel: the generic kernel of src/binding/npu/kernel.cpp, with any wrappers."""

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
_ON_HOST |= {"batch_sizes", "input_lengths", "target_lengths"}
# Huawei's pages for aclnnMatmul, aclnnAddmm, aclnnConvolution and their kin list no float64.
_NO_FLOAT64 = re.compile(r"aten::(b?mm|addb?mm_?|baddbmm_?|(add)?mv_?|_?convolution(_backward)?)")
_UPDATES_STATISTICS = re.compile(r"aten::(native_batch_norm|batch_norm_(gather|update)_stats\w*)")
_INDEXES = re.compile(r"aten::_?(unsafe_)?index(_put)?(_impl)?_?")
# In-place operators that write `self` without reading it, unless told to reduce or accumulate.
_OVERWRITES = re.compile(
    r"aten::_?(foreach_)?(copy|fill|zero|(masked_|index_)?(fill|scatter|copy|put(_impl)?))_"
)
_HALF_TYPES = torch.float16, torch.bfloat16
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


def operator_named(name: str) -> Any:
    """Return the overload that the dispatcher calls `name`."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def kernel_for(name: str) -> Run:
    """Return what runs the operator on NPU tensors."""
    operator, base = operator_named(name), name.partition(".")[0]
    schema, tags = operator._schema, set(operator.tags)
    names = [each.name for each in schema.arguments]
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    outputs = [each.name for each in written if each.kwarg_only]
    is_random = torch.Tag.nondeterministic_seeded in tags

    function = _cpu_form(name, operator)
    if _NO_FLOAT64.fullmatch(base):
        function = _refusing_float64(base, function)
    if outputs:
        function = _on_private_outputs(function, outputs)
    if "generator" in names:
        function = randomness.with_cpu_generator(function, names.index("generator"))
    function = _as_on_chip(function, may_widen=not written)

    reads_self = "reduce" in names or not (is_random or _OVERWRITES.fullmatch(base))
    unread = set(outputs) if reads_self or base == "aten::rrelu_with_noise_" else {*outputs, "self"}
    run = _generic_kernel(base, function, names, {each.name for each in written}, unread)
    if is_random or "generator" in names:
        run = randomness.with_npu_generator(run)
    if tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}:
        run = _synchronising(run, needs_mask=base == "aten::index")
    return _resizing(run, outputs, len(schema.returns)) if outputs else run


def _generic_kernel(
    name: str, function: Function, names: list[str], written: set[str], unread: set[str]
) -> Run:
    on_host = _ON_HOST | {"indices"} if _INDEXES.fullmatch(name) else _ON_HOST

    def kernel(written: set[str], unread: set[str]) -> Run:
        parameters = [(n, n not in unread, n in written, n in on_host) for n in names]
        return _Kernel(name, function, parameters).run

    plain = kernel(written, unread)
    if "accumulate" in names:
        return _by_flag(names.index("accumulate"), plain, kernel(written, unread - {"self"}))
    if not _UPDATES_STATISTICS.fullmatch(name):
        return plain
    # Batch normalisation writes its running statistics in training, whatever its schema says.
    updating = kernel(written | {"running_mean", "running_var"}, unread)
    return _by_flag(names.index("training"), plain, updating) if "training" in names else updating


def _by_flag(place: int, if_false: Run, if_true: Run) -> Run:
    def run(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        # The dispatcher leaves out trailing arguments that have their default, here False.
        is_set = place < len(arguments) and arguments[place]
        return (if_true if is_set else if_false)(arguments, keywords)

    return run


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


def _as_on_chip(function: Function, may_widen: bool) -> Function:
    """A chip's kernel ignores the CPU's autocast, and takes half types that the CPU's may not."""
    is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
    key = torch._C.DispatchKey.AutocastCPU

    def compute(*arguments: Any, **keywords: Any) -> Any:
        if not is_excluded(key):
            with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
                return compute(*arguments, **keywords)
        try:
            return function(*arguments, **keywords)
        except NotImplementedError:
            if not may_widen or (half := getattr(arguments[0], "dtype", None)) not in _HALF_TYPES:
                raise
        results = function(*_converted(arguments, half, torch.float32), **keywords)
        return _converted(results, torch.float32, half)

    return compute


def _converted(values: Any, old: Any, new: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(new) if x.dtype is old else x, values)


def _synchronising(run: Run, needs_mask: bool) -> Run:
    """Where the host needs a result's shape or value, torch_npu waits for the stream."""

    def run_and_wait(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        results = run(arguments, keywords)
        if not needs_mask or any(x is not None and x.dtype.itemsize == 1 for x in arguments[1]):
            torch.npu.current_stream(arguments[0].device).synchronize()
        return results

    return run_and_wait


def _refusing_float64(name: str, function: Function) -> Function:
    def compute(*arguments: Any, **keywords: Any) -> Any:
        if arguments[0].dtype is torch.float64:
            raise RuntimeError(f"{name} does not take float64 on an NPU")
        return function(*arguments, **keywords)

    return compute


def _on_private_outputs(function: Function, names: list[str]) -> Function:
    """Run `function` on copies of the `out=` views, since a view cannot grow.

    For each output, the wrapper returns the result if its shape has changed. Otherwise the wrapper
    copies the result into the view, and returns None for that output.
    """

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
    """Return the kernel of copy_, given torch_npu's own kernel.

    `own_copy` still serves copies to and from the host, and copies within one storage, where it
    refuses partial overlaps.
    """
    on_one_device = functools.cache(lambda: kernel_for("aten::copy_"))

    @not_compiled
    def copy(keys: Any, out: Tensor, x: Tensor, non_blocking: bool = False) -> Any:
        if out.device == x.device:
            if not torch._C._is_alias_of(out, x):
                return on_one_device()((out, x), {})
        elif out.is_npu and x.is_npu:
            # Between NPUs, torch_npu's copy would run compiled operators. A blocking copy through
            # the host orders both devices' streams, as torch_npu's copy does.
            x, non_blocking = x.cpu(), False
        return own_copy.call_boxed(keys, out, x.resolve_conj().resolve_neg(), non_blocking)

    return copy
