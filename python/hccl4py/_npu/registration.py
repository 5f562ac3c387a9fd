"""Registering our kernels over torch_npu's, in torch's dispatcher."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey

from .._dynamo import not_compiled
from . import kernels, supplied
from .references import REFERENCES

# Operators left to torch_npu: each moves no data itself, or reaches a kernel by the dispatcher.
_KEPT = re.compile(
    r"aten::(_?empty\w*|new_empty\w*|set_|resize_|resize_as_|_to_copy|to|contiguous|clone|view|as_strided_?|"
    r"_reshape_alias|unfold|view_as_(real|complex)|squeeze|unsqueeze|_local_scalar_dense|is_set_to|"
    r"is_pinned|_?pin_memory|record_stream|(un)?flatten_dense_tensors|_copy_from\w*|"
    r"_has_compatible_shallow_copy_type|scaled_dot_product_attention|_fused_sdp_choice)|"
    r"(aten|npu)::(get_npu_format|get_storage_size|get_storage_base_nbytes|\w*empty_with\w+|"
    r"npu_change_data_ptr|npu_moe_token_unpermute)"
)
# Operators left to torch's decomposition, since a result may not be on the arguments' device.
_DECOMPOSED = "aten::ones_like", "aten::_pack_padded_sequence"
_libraries: dict[str, Any] = {}


def install() -> None:
    """Replace every kernel that would run on a chip."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    on_device, with_derivatives = (
        set(registered(k)) for k in ("PrivateUse1", "AutogradPrivateUse1")
    )
    composites = set(registered("CompositeImplicitAutograd")) - set(registered("CPU"))
    own_copy = torch.library.get_kernel("aten::copy_", "PrivateUse1")
    for name in sorted(on_device | with_derivatives):
        is_torchs = name.startswith("aten::")
        if not (is_torchs or name.startswith("npu::")) or _KEPT.fullmatch(name.partition(".")[0]):
            continue
        if is_torchs and name in composites:
            # torch's decomposition brings its derivative with it.
            for key in ("PrivateUse1", "AutogradPrivateUse1"):
                _register(name, key, _lazily(_decomposition, name))
            continue
        if name in _DECOMPOSED:
            _register(name, "PrivateUse1", _lazily(_decomposition, name))
        elif name in on_device and name != "aten::copy_":
            serve(name)
        if is_torchs and name in with_derivatives:
            # torch_npu's derivatives call operators that only a chip has.
            _register(name, "AutogradPrivateUse1", _lazily(_derivative, name), with_keyset=True)
    _register("aten::copy_", "PrivateUse1", kernels.copy_around(own_copy), with_keyset=True)
    for name in (REFERENCES.keys() - on_device) | supplied.keys():
        serve(name)


def serve(name: str) -> None:
    """Give an operator our kernel. The operator need not have been defined yet."""
    _register(name, "PrivateUse1", _lazily(kernels.kernel_for, name))


def _register(name: str, key: str, kernel: Callable[..., Any], with_keyset: bool = False) -> None:
    namespace, _, operator = name.partition("::")
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that a kernel is overridden.
        _libraries[namespace].impl(
            operator, kernel, key, with_keyset=with_keyset, allow_override=True
        )


def _lazily(make: Callable[[str], kernels.Run], name: str) -> Callable[..., Any]:
    """Return a kernel that is made on its first call. A program uses few of the 2,000 operators."""
    run: kernels.Run | None = None

    @not_compiled
    def kernel(*arguments: Any, **keywords: Any) -> Any:
        nonlocal run
        if run is None:
            run = make(name)
        return run(arguments, keywords)

    return kernel


def _decomposition(name: str) -> kernels.Run:
    kind = "Explicit" if name in _DECOMPOSED else "Implicit"
    key = getattr(DispatchKey, f"Composite{kind}Autograd")
    call = functools.partial(kernels.operator_named(name)._op_dk, key)
    return lambda arguments, keywords: call(*arguments, **keywords)


def _derivative(name: str) -> kernels.Run:
    call = torch.library.get_kernel(name, "AutogradCPU").call_boxed
    return lambda arguments, keywords: call(*arguments, **keywords)
