"""torch's own samples of its operators, in float32, forward and backward, on the NPU and the CPU.

Usage: hccl4py rehearse --chip a2 python npu_operator_samples.py [NAME...]. It needs expecttest.
"""

import itertools
import re
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

SAMPLES_EACH = 4
# Their results are random, or are new memory.
UNPREDICTABLE = re.compile(
    r"bernoulli|cauchy|exponential|geometric|(log_)?normal|multinomial|uniform|rand\w+|"
    r"(new_)?empty\w*|(pca|svd)_lowrank|nn.functional.(\w*dropout\w*|rrelu|fractional_max_pool.d)"
)
REFUSED = {
    **dict.fromkeys(("sparse.sampled_addmm", "sparse.mm.reduce", "to_sparse"), "is sparse"),
    **dict.fromkeys(("double", "float_power"), "gives float32 in torch_npu"),
    "to": "asks for channels_last, which torch_npu refuses",
}


def on(device, value):
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
    return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value


def results_of(operator, sample, device):
    arguments, keywords = tree_map(
        lambda value: on(device, value), ((sample.input, *sample.args), sample.kwargs)
    )
    if operator.name == "tensor_split":
        arguments = arguments[0], *sample.args  # Its indices must stay on the CPU.
    if operator.name == "nn.functional.multi_head_attention_forward":
        keywords["training"] = False  # It has dropout.
    outputs = tree_leaves(operator(*arguments, **keywords))
    leaves = [x for x in tree_leaves(arguments) if getattr(x, "requires_grad", False)]
    roots = [y for y in outputs if getattr(y, "requires_grad", False)]
    if roots and leaves:
        outputs += torch.autograd.grad(sum(y.abs().sum() for y in roots), leaves, allow_unused=True)
    return [y.detach().cpu() if isinstance(y, torch.Tensor) else y for y in outputs]


def disagreement_of(operator):
    samples = operator.sample_inputs("cpu", torch.float32, requires_grad=operator.supports_autograd)
    for sample in itertools.islice(samples, SAMPLES_EACH):
        if sample.kwargs.get("dropout_p"):
            continue
        try:
            expected = results_of(operator, sample, "cpu")
        except (RuntimeError, TypeError, AssertionError):
            continue  # The CPU lacks the operator or its derivative.
        try:
            found = results_of(operator, sample, "npu")
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
        except Exception as error:
            return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return None


def main(names):
    warnings.simplefilter("ignore")
    operators = [
        each
        for each in op_db
        if torch.float32 in each.supported_dtypes("cpu") and (not names or each.name in names)
    ]
    compared = [each for each in operators if not UNPREDICTABLE.fullmatch(each.name)]
    found = {each.full_name: text for each in compared if (text := disagreement_of(each))}
    for name, text in found.items():
        print(name, REFUSED.get(name, text))
    print(
        f"Of {len(operators)} operators, {len(operators) - len(compared)} are random or "
        f"uninitialised, {len(compared) - len(found)} agree, and {len(found)} do not"
    )
    return bool(found.keys() - REFUSED.keys())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
