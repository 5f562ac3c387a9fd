"""`hccl4py selftest`: every operator in every supported type, on the loaded back end."""

from __future__ import annotations

import itertools
import json
import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import _backend, _core, _devices
from .._bootstrap import launchers
from .._communicator import Communicator
from .._enums import HcclResult
from .._errors import HcclError
from . import exercise, info, ranks

_COUNTS = (3, 20_000)
_TIMEOUT_SECONDS = 120
_WAYS = ("root info", "rank table")
# Where the tools of Ascend 950 list its NPUs and their addresses, as in a rank table.
_NPU_LIST = Path("/etc/hccl_rootinfo.json")


@dataclass
class _Outcome:
    passed: int = 0
    types: set[str] = field(default_factory=set)
    failures: list[str] = field(default_factory=list)
    skipped: str = ""


Outcomes = dict[tuple[str, str], _Outcome]


def _cases(operator: str, chip: str, machines: int) -> list[tuple[str, str]]:
    reduces = operator in exercise.REDUCTIONS
    # No release of CANN reduces these between the servers of Ascend 950.
    too_wide = ("int64", "uint64", "fp64") if reduces and chip == "950" and machines > 1 else ()
    return [
        (type_name, op)
        for type_name, op in itertools.product(exercise.TYPES, exercise.OPS if reduces else ["sum"])
        if _core.chip_supports(chip, operator, exercise.TYPES[type_name], exercise.OPS[op])
        and type_name not in too_wide
    ]


def _check_operator(
    operator: str, comm: _core.HcclComm, stream: int, cases: list[tuple[str, str]]
) -> _Outcome:
    outcome = _Outcome()
    size = _core.get_rank_size(comm)
    if size == 1 and operator in ("send", "recv"):
        return _Outcome(skipped="needs two ranks")
    for (type_name, op), count in itertools.product(cases, _COUNTS):
        kind = f"{type_name} {op}" if operator in exercise.REDUCTIONS else type_name
        case = f"{kind} x {count}"
        with exercise.Exercise(
            operator, comm, stream, count, type_name, op, size - 1, uneven=True
        ) as trial:
            try:
                for step in trial.steps:
                    step()
            except HcclError as error:
                if error.function in _backend.load().missing_symbols:
                    return _Outcome(skipped="not in this release")
                # Every rank is refused alike, so they are still in step. Any other failure is not.
                if error.result != HcclResult.HCCL_E_NOT_SUPPORT:
                    raise
                outcome.failures.append(f"{case}: {error}")
                continue
            _core.synchronize_stream(stream, comm)
            if trial.is_right():
                outcome.passed += 1
                outcome.types.add(type_name)
            else:
                outcome.failures.append(f"{case}: wrong result on rank {_core.get_rank_id(comm)}")
    return outcome


def _check_operators(comm: _core.HcclComm, way: str, chip: str, machines: int) -> Outcomes:
    stream = _core.create_stream()
    outcomes = {
        (way, operator): _check_operator(operator, comm, stream, _cases(operator, chip, machines))
        for operator in exercise.OPERATORS
    }
    _core.destroy_stream(stream)
    return outcomes


def _make_table(devices: list[int], chip: str) -> dict[str, Any] | None:
    """Return a rank table for these devices of one machine, if their addresses are known."""
    if chip != "950":
        listed = [{"device_id": str(d), "rank_id": str(rank)} for rank, d in enumerate(devices)]
        server = {"server_id": "selftest", "device": listed}
        return {
            "status": "completed",
            "version": "1.0",
            "server_count": "1",
            "server_list": [server],
        }
    if _backend.load().is_engine:
        level = {"net_layer": 0, "net_instance_id": "selftest", "rank_addr_list": []}
        npus = {d: {"local_id": d, "device_id": d, "level_list": [level]} for d in devices}
    else:
        try:
            npus = {
                npu["device_id"]: npu for npu in json.loads(_NPU_LIST.read_bytes())["rank_list"]
            }
        except (OSError, ValueError, LookupError, TypeError):
            return None
    if not npus.keys() >= set(devices):
        return None
    entries = [{**npus[device], "rank_id": rank} for rank, device in enumerate(devices)]
    return {"version": "2.0", "rank_count": len(devices), "rank_list": entries}


def _check_both_ways(world: Communicator, chip: str, machines: int, table: str | None) -> Outcomes:
    def check(comm: _core.HcclComm, way: str) -> Outcomes:
        outcomes = _check_operators(comm, way, chip, machines)
        world.barrier()
        _core.destroy_comm(comm)
        return outcomes

    root_info = world.broadcast_object(_core.get_root_info() if world.rank == 0 else None)
    config = _core.HcclCommConfig(hcclBufferSize=64)
    outcomes = check(_core.init_rank_config(world.size, root_info, world.rank, config), _WAYS[0])
    # A chip allows one communicator from a table at a time, and the launcher's is one.
    if launchers.detect().table:
        return outcomes | _check_operators(world.handle, _WAYS[1], chip, machines)
    with tempfile.TemporaryDirectory() as directory:
        devices = world.all_gather(_devices.physical_devices()[world.device])
        if len(set(devices)) < world.size:  # The plain engine's ranks may share one.
            devices = list(range(world.size))
        if not table and machines == 1 and (content := _make_table(devices, chip)):
            Path(table := os.path.join(directory, "ranks.json")).write_text(json.dumps(content))
        if table:
            outcomes |= check(_core.init_cluster_config(table, world.rank), _WAYS[1])
    return outcomes


def _report(everyones: list[Outcomes]) -> tuple[list[str], list[str]]:
    """Return the table's lines, and the failures."""
    lines, failures = [f"{'operator':18}{'types':>5}  {_WAYS[0]:22}{_WAYS[1]}"], []
    for operator in exercise.OPERATORS:
        cells = []
        for way in _WAYS:
            absent = _Outcome(skipped="needs --rank-table")
            outcomes = [each.get((way, operator), absent) for each in everyones]
            failed = dict.fromkeys(failure for each in outcomes for failure in each.failures)
            failures += [f"{operator} ({way}), {failure}" for failure in failed]
            passed = outcomes[0].skipped or f"ok, {outcomes[0].passed} cases"
            cells.append(f"FAILED {len(failed)}" if failed else passed)
        types = len(everyones[0][_WAYS[0], operator].types)
        lines.append(f"{operator:18}{types:5}  {cells[0]:22}{cells[1]}")
    return lines, failures


def _be_rank(world: Communicator, table: str | None) -> int:
    def show(*lines: str) -> None:
        if world.rank == 0:
            print(*lines, sep="\n", flush=True)

    if table and (listed := _core.read_rank_table(table, "", 0)[0]) != world.size:
        problem = f"hccl4py selftest: {table} has {listed} ranks, but {world.size} were started\n"
        print(problem * (world.rank == 0), end="", file=sys.stderr)
        return 2
    machines = len(ranks.machines_of(world))
    show(f"back end  {info.describe_backend()}", f"chip      {info.describe_chip()}")
    if (chip := _devices.chip_of(_core.soc_name())) is None:
        show("          (trying the types of Atlas A2)")
        chip = "a2"
    show(f"ranks     {world.size}", f"machines  {machines}", "")
    everyones = world.all_gather_object(_check_both_ways(world, chip, machines, table))
    lines, failures = _report(everyones)
    has_table = (_WAYS[1], exercise.OPERATORS[0]) in everyones[0]
    passed = "PASSED" if has_table else "PASSED, but no rank table was tried"
    show(*lines, "", *failures, "FAILED" if failures else passed)
    return 1 if failures else 0


def run(size: int | None, table: str | None) -> int:
    """Print the table, and return the status to exit with."""
    if not _backend.load().is_engine:
        os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(_TIMEOUT_SECONDS))
    if table and not size:
        size = _core.read_rank_table(table, "", 0)[0]
    return ranks.run(_be_rank, size or ranks.every_npu(), table)
