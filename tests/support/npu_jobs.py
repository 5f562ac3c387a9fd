"""Running tests beside Huawei's real torch_npu, which `make test` puts in a folder of its own."""

import functools
import importlib
import inspect
import os
import sys
import traceback
from pathlib import Path

import pytest

import harness
from hccl4py._npu import loading

PACKAGES = Path(sys.prefix, "torch_npu")


def with_torch_npu():
    """Return the variables that install it for a process. Skips the test where it cannot load."""
    import torch

    if torch.version.cuda or torch.version.hip or not torch.__version__.startswith("2.13."):
        pytest.skip(f"torch_npu 2.13 needs a CPU build of torch 2.13, not {torch.__version__}")
    if not (PACKAGES / "torch_npu").exists():
        assert not os.environ.get("CI")
        pytest.skip("torch_npu is not installed; `make test` does that")
    return {"PYTHONPATH": str(PACKAGES)}


def rehearsing(chip="a2"):
    """Return the variables under which a process rehearses torch_npu."""
    return {**with_torch_npu(), **loading.environment(chip)}


def on_npu(function):
    """Run a test in the module's `npu_process`, since a new process takes seconds to start."""

    @functools.wraps(function)
    def test(npu_process, **parameters):
        npu_process.say((function.__module__, function.__name__, parameters))
        failure = npu_process.hear()
        assert failure is None, failure

    own = inspect.signature(function).parameters.values()
    fixture = inspect.Parameter("npu_process", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    test.__signature__ = inspect.Signature([fixture, *own])
    return test


def serve_tests():
    import torch

    while True:
        module, name, parameters = harness.listen()
        torch.npu.synchronize()
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**parameters)
            harness.tell(None)
        except BaseException:  # pytest's own failures are not Exceptions.
            harness.tell(traceback.format_exc())
