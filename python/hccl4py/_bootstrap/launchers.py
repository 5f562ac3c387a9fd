"""This process's rank and placement, from the launchers' variables in src/common/launchers.h."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .. import _core
from .._process_tree import lineage
from . import addresses
from .variables import bad_environment, first_set, number, text

_TABLE = "RANK_TABLE_FILE"
# These number a process, but give no size.
_OTHER_RANKS = ("LOCAL_RANK", "PMIX_RANK", "PMI_ID", "ALPS_APP_PE", "FLUX_TASK_RANK")
# Ascend's images and scripts leave these exported.
_OFTEN_LEFT_OVER = (_TABLE, "RANK_SIZE")
_RESERVED_SLURM_STEPS = 0xFFFFFFF0


@dataclass(frozen=True)
class Placement:
    """A rank of a job. With a rank table, only `rank`, `table` and `source` are known."""

    rank: int = 0
    size: int = 1
    table: str = ""
    source: str = "no launcher's variables are set"
    """Where the rank and the size came from, for messages."""
    device_variable: str = ""
    """The variable that holds this rank's device, or else its local rank."""
    spans_machines: bool = False
    is_span_guessed: bool = False
    """No variable says how the ranks are placed, so rank 0's address decided `spans_machines`."""
    master_variables: tuple[str, str] = ("MASTER_ADDR", "MASTER_PORT")
    job: str = ""
    """Tells this job from others, and is the same on all its machines."""


class _Launcher(NamedTuple):
    """A row of the table in launchers.h: the names of one launcher's variables."""

    rank: str
    sizes: list[str]
    local_rank: str
    local_size: str
    machines: list[str]
    job: list[str]
    master: list[str]
    needs: str

    @property
    def size(self) -> str:
        return first_set(*self.sizes)

    def applies(self) -> bool:
        if self.needs == "SLURM_STEP_ID":
            step = text(first_set(self.needs, "SLURM_STEPID"))
            return step.isdecimal() and int(step) < _RESERVED_SLURM_STEPS
        return not self.needs or bool(text(self.needs))

    def agrees_with(self, other: _Launcher) -> bool:
        sizes_agree = _TABLE in (self.size, other.size) or text(self.size) == text(other.size)
        return sizes_agree and text(self.rank) == text(other.rank)

    def knows_placement(self) -> bool:
        return self.size == _TABLE or bool(first_set(self.local_size, *self.machines))

    def __str__(self) -> str:
        return f"{_shown(self.rank)} and {_shown(self.size)}"


def detect() -> Placement:
    """Read the variables of the innermost launcher that has set both a rank and a size."""
    # msrun runs the script as its scheduler too, with the variables of rank 0.
    if text("MS_ROLE") == "MS_SCHED":
        raise bad_environment(
            "this is msrun's scheduler (MS_ROLE=MS_SCHED), and not a rank; let it exit before init"
        )
    rows = [row for row in map(_Launcher._make, _core.launchers()) if row.applies()]
    complete: dict[str, _Launcher] = {}
    for row in rows:
        if text(row.rank) and row.size:
            complete.setdefault(row.rank, row)
    if not complete:
        _check_halves(rows)
        return Placement()
    inner = _innermost(list(complete.values()))
    # Scripts copy RANK to RANK_ID, which on rank 0 may look no different from a leftover.
    if inner.size == _TABLE and "RANK" in complete and complete["RANK"].agrees_with(inner):
        inner = complete["RANK"]
    place = _placement(inner)
    # A real launcher gives the placement even of a single rank. A script's defaults do not.
    if place.size == 1 and not inner.knows_placement():
        for row in complete.values():
            if _exceeds(row.size, 1):
                _warn_alone(f"{inner} were set after {row}")
                break
    return place


def _innermost(launchers: list[_Launcher]) -> _Launcher:
    # Going up the process tree, the inner launcher's variables disappear first. The tree decides
    # even if the launchers agree, since they may agree by chance, and on this rank alone.
    for environment in _inherited_environments() if len(launchers) > 1 else ():
        if newer := [each for each in launchers if not _is_in(environment, each)]:
            launchers = newer
            break
    first = launchers[0]
    for other in launchers:
        # Slurm starts other launchers, and is started by none.
        is_outer = other.rank == "SLURM_PROCID" and text(first.size) != "1"
        if not (other.agrees_with(first) or is_outer):
            raise bad_environment(
                f"two launchers disagree, and it cannot be told which started this process: "
                f"{first}, but {other}. Unset the pair that is not meant"
            )
    return first


def _inherited_environments() -> Iterator[list[bytes]]:
    """Yield the initial environment of this process, then of each ancestor, while readable."""
    with contextlib.suppress(FileNotFoundError, PermissionError, ProcessLookupError):
        for pid in lineage(int(os.readlink("/proc/self"))):
            yield Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")


def _is_in(environment: list[bytes], launcher: _Launcher) -> bool:
    names = launcher.rank, launcher.size
    return all(os.fsencode(f"{name}={os.environ[name]}") in environment for name in names)


def _placement(chosen: _Launcher) -> Placement:
    source = f"the rank and size came from {chosen}"
    if chosen.size == _TABLE:
        return Placement(number(chosen.rank) or 0, 0, os.environ[_TABLE], source)
    size = number(chosen.size, least=1) or 1
    rank = number(chosen.rank, most=size - 1) or 0
    address, port = chosen.master
    master = first_set("MASTER_ADDR", address) or "MASTER_ADDR", first_set("MASTER_PORT", port)
    if here := number(chosen.local_size, least=1):
        spans = here < size
    elif machines := number(first_set(*chosen.machines)):
        spans = machines > 1
    else:
        spans = bool(text(master[0])) and not addresses.is_loopback(text(master[0]))
    job = [text("HCCL4PY_JOB_ID"), *map(text, chosen.job)]
    if chosen.rank == "PMI_RANK" and not spans:
        job.append(str(_core.hydra_proxy() or text("PMI_PORT")))
    return Placement(
        rank,
        size,
        source=source,
        device_variable=first_set(_device_variable(chosen), chosen.local_rank),
        spans_machines=spans and size > 1,
        is_span_guessed=not chosen.knows_placement(),
        master_variables=master,
        job="/".join(job),
    )


def _device_variable(launcher: _Launcher) -> str:
    """Paddle's launcher leaves every NPU visible, and names each rank's NPU in a variable."""
    return "FLAGS_selected_npus" if launcher.rank == "PADDLE_TRAINER_ID" else ""


def _check_halves(rows: list[_Launcher]) -> None:
    """For a rank with no size, or the reverse: raise if other ranks must exist, or else warn."""
    doubts = []
    for row in rows:
        if text(row.rank).isdecimal():
            absent = " or ".join(filter(None, row.sizes))
            doubt = f"{_shown(row.rank)} is set but {absent} is not", _exceeds(row.rank, 0)
        elif row.size == _TABLE or _exceeds(row.size, 1):
            doubt = (
                f"{_shown(row.size)} is set but {row.rank} is not",
                row.size not in _OFTEN_LEFT_OVER,
            )
        else:
            continue
        explanation, is_one_of_several = doubt
        if is_one_of_several:
            raise bad_environment(f"{explanation}; set both, or neither")
        doubts.append(explanation)
    doubts += [
        f"{_shown(name)} is set, but no launcher that init() knows gave the size"
        for name in _OTHER_RANKS
        if text(name).isdecimal()
    ]
    if _exceeds("SLURM_PROCID", 0):
        doubts.append(f"{_shown('SLURM_PROCID')} is set but SLURM_STEP_ID is not")
    if doubts:
        _warn_alone(doubts[0])


def _warn_alone(reason: str) -> None:
    print(
        f"hccl4py: init() makes this process rank 0 of 1, because {reason}. "
        "If it is one of several, set RANK and WORLD_SIZE for each",
        file=sys.stderr,
    )


def _exceeds(variable: str, bound: int) -> bool:
    return bool(re.fullmatch("[0-9]{1,19}", text(variable))) and int(text(variable)) > bound


def _shown(variable: str) -> str:
    value = text(variable)
    return f"{variable}={value if value.isdecimal() else repr(value)}"
