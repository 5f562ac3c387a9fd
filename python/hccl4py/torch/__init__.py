"""The torch.distributed back end "hccl4py", for CPU tensors. Importing the module registers it.

torch 2.14 and later find the back end by its entry point, with no import.
"""

from __future__ import annotations

import torch

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 13):
    raise ImportError(
        f"hccl4py.torch needs torch 2.13 or later, but this is torch {torch.__version__}"
    )
if not torch.distributed.is_available():
    raise ImportError("hccl4py.torch needs torch.distributed, which this build of torch lacks")

from _hccl4py_startup import is_on

from ._groups import answer_to_gloo, process_group, register

__all__ = ["process_group", "register"]

register()
if is_on("HCCL4PY_AS_GLOO"):
    answer_to_gloo()
