"""Jobs of real processes on the torch back end."""

import contextlib
import importlib
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import harness


def join(path):
    if torch.__version__ < "2.14":
        import hccl4py.torch  # noqa: F401
    rank, size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))
    dist.init_process_group(
        "hccl4py",
        f"file://{path}",
        timedelta(seconds=int(os.environ["HCCL_EXEC_TIMEOUT"])),
        size,
        rank,
    )
    return rank, size


def _run(path, module, names, args):
    rank, size = join(path)
    values = [getattr(importlib.import_module(module), name)(rank, size, *args) for name in names]
    if dist.is_initialized():
        dist.destroy_process_group()
    return values


@contextlib.contextmanager
def job(size, *functions, args=(), **variables):
    """Give the Child of each rank, which calls each function(rank, size, *args) in turn."""
    with tempfile.TemporaryDirectory() as directory:
        call = Path(directory, "store"), functions[0].__module__, [f.__name__ for f in functions]
        with harness.job(size, _run, *call, args, **variables) as ranks:
            yield ranks


def run(size, *functions, **options):
    """Return each rank's list of results. A job runs many checks, as torch loads slowly."""
    with job(size, *functions, **options) as ranks:
        outcomes = []
        for rank in ranks:
            try:
                outcomes.append(rank.result())
            except AssertionError as error:
                outcomes.append(error)
    failures = [str(each) for each in outcomes if isinstance(each, AssertionError)]
    assert not failures, "\n".join(failures)
    return outcomes
