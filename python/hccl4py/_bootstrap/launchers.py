"""Where this rank stands, according to the launcher's environment variables."""

from __future__ import annotations

import contextlib
import os
import re
import socket
from dataclasses import dataclass

from .. import _backend, _core
from .._enums import HcclResult
from .._errors import HcclError


@dataclass(frozen=True)
class Placement:
    """A rank of a job whose ranks meet through a root info."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_rank_source: str = "the local rank"
    spans_machines: bool = False
    job: str = ""
    """Tells this job from others, and is the same on all its machines."""


@dataclass(frozen=True)
class TablePlacement:
    """A rank of a job whose ranks meet through a rank table."""

    path: str
    rank: int


def bad_environment(explanation: str) -> HcclError:
    """Return the error for a variable that is missing or wrong."""
    return HcclError(HcclResult.HCCL_E_PARA, explanation=explanation)


def text(variable: str) -> str:
    """Return a variable's value, "" if it is not set."""
    return os.environ.get(variable, "").strip()


def number(variable: str, least: int = 0, most: int = 2**31 - 1) -> int | None:
    """Return a variable's value as a number, None if it is not set."""
    value = text(variable)
    if not value:
        return None
    if not (
        value.isascii() and value.isdigit() and len(value) < 20 and least <= int(value) <= most
    ):
        raise bad_environment(
            f"{variable} is {value!r}, but must be a number from {least} to {most}"
        )
    return int(value)


def detect() -> Placement | TablePlacement:
    """Read the variables of the first launcher that has set any."""
    if _both("RANK", "WORLD_SIZE"):
        spans = _fewer_here("LOCAL_WORLD_SIZE", "WORLD_SIZE")
        # Not torchrun's count of restarts, which differs between nodes.
        job = [text("TORCHELASTIC_RUN_ID"), text("MASTER_PORT")]
        return _placed(
            "RANK", "WORLD_SIZE", "LOCAL_RANK", _master_is_remote() if spans is None else spans, job
        )
    if _both("RANK_TABLE_FILE", "RANK_ID"):
        return TablePlacement(os.environ["RANK_TABLE_FILE"], number("RANK_ID") or 0)
    if _both("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"):
        spans = bool(_fewer_here("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"))
        job = [text("PMIX_NAMESPACE"), text("OMPI_MCA_ess_base_jobid")]
        return _placed(
            "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", spans, job
        )
    # srun can set PMI's variables too, but only Hydra says how the ranks are placed.
    if (text("MPI_LOCALNRANKS") or not _in_slurm_step()) and _both("PMI_RANK", "PMI_SIZE"):
        spans = bool(_fewer_here("MPI_LOCALNRANKS", "PMI_SIZE"))
        return _placed(
            "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", spans, [] if spans else [_hydra_proxy()]
        )
    if _in_slurm_step():
        size = "SLURM_STEP_NUM_TASKS" if text("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
        if _both("SLURM_PROCID", size):
            nodes = number("SLURM_STEP_NUM_NODES") or number("SLURM_NNODES") or 1
            job = [text("SLURM_JOB_ID"), text("SLURM_STEP_ID")]
            return _placed("SLURM_PROCID", size, "SLURM_LOCALID", nodes > 1, job)
    return Placement()


def physical_devices() -> list[int]:
    """Return the physical ids of devices 0, 1, ..., which a container and a variable renumber."""
    present = _backend.npus()
    listed = [int(item) for item in re.findall(r"\d+", text("ASCEND_RT_VISIBLE_DEVICES"))]
    if present and listed:
        listed = [present[index] for index in listed if index < len(present)]
    count = _core.device_count()
    return (listed or present or list(range(count)))[:count]


def _both(first: str, second: str) -> bool:
    for present, absent in ((first, second), (second, first)):
        if text(present) and not text(absent):
            raise bad_environment(f"{present} is set but {absent} is not; set both, or neither")
    return bool(text(first))


def _placed(rank: str, size: str, local_rank: str, spans: bool, job: list[str]) -> Placement:
    ranks = number(size, least=1) or 1
    own = number(rank, most=ranks - 1) or 0
    source = local_rank if text(local_rank) else rank
    described = source if text(local_rank) else f"{local_rank} is not set and {rank}"
    identity = "/".join([text("HCCL4PY_JOB_ID"), *job])
    return Placement(own, ranks, number(source) or 0, described, spans and ranks > 1, identity)


def _fewer_here(local_size: str, size: str) -> bool | None:
    here = number(local_size, least=1)
    return None if here is None else here < (number(size, least=1) or 1)


def _master_is_remote() -> bool:
    address = text("MASTER_ADDR")
    return address not in ("", "localhost", "::1") and not address.startswith("127.")


def _in_slurm_step() -> bool:
    """A batch script has Slurm's variables too, but no step, or one with a reserved number."""
    step = text("SLURM_STEP_ID") or text("SLURM_STEPID")
    return step.isdecimal() and int(step) < 0xFFFFFFF0


def _hydra_proxy() -> str:
    """Hydra names no job, but a machine's ranks all have a socket to the same process."""
    with (
        contextlib.suppress(OSError, ValueError),
        socket.fromfd(int(text("PMI_FD")), socket.AF_UNIX, socket.SOCK_STREAM) as link,
    ):
        return link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12).hex()
    return text("PMI_PORT")
