"""`hccl4py selftest`: every operator in every supported type, on the loaded back end."""

from __future__ import annotations

import itertools
import json
import os
import tempfile
import time
from dataclasses import dataclass, field

from .. import _backend, _core, _devices
from .._communicator import Communicator
from .._enums import HcclDataType, HcclReduceOp, HcclResult
from .._errors import HcclError
from .._launch import spawn
from . import exercise, info

_COUNTS = (3, 20_000)
_TIMEOUT_SECONDS = 120


@dataclass
class _Outcome:
    passed: int = 0
    types: set[str] = field(default_factory=set)
    failures: list[str] = field(default_factory=list)
    skipped: str = ""


@dataclass
class _Report:
    outcomes: dict[tuple[str, str], _Outcome]
    call_nanoseconds: float


def _cases(operator: str, chip: str) -> list[tuple[str, str]]:
    ops = exercise.OPS if operator in exercise.REDUCTIONS else ["sum"]
    return [
        (type_name, op)
        for type_name, op in itertools.product(exercise.TYPES, ops)
        if _core.chip_supports(chip, operator, exercise.TYPES[type_name], exercise.OPS[op])
    ]


def _check_operator(operator: str, comm: _core.HcclComm, stream: int, chip: str) -> _Outcome:
    outcome = _Outcome()
    size = _core.get_rank_size(comm)
    if size == 1 and operator in ("send", "recv"):
        return _Outcome(skipped="needs two ranks")
    for (type_name, op), count in itertools.product(_cases(operator, chip), _COUNTS):
        kind = f"{type_name} {op}" if operator in exercise.REDUCTIONS else type_name
        case = f"{kind} x {count}"
        with exercise.Exercise(
            operator, comm, stream, count, type_name, op, size - 1, uneven=True
        ) as trial:
            try:
                trial.launch()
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


def _call_nanoseconds(stream: int) -> float:
    """Time a call that HCCL returns from at once: a count of 0, before it looks at anything."""
    all_reduce, kind, op = (
        _core.all_reduce,
        HcclDataType.HCCL_DATA_TYPE_FP32,
        HcclReduceOp.HCCL_REDUCE_SUM,
    )
    calls = 20_000
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls):
            all_reduce(0, 0, 0, 0, kind, op, stream)
        times.append(time.perf_counter() - start)
    return min(times) / calls * 1e9


def _be_rank(world: Communicator, chip: str, table: str | None) -> _Report:
    stream = _core.create_stream()
    config = _core.HcclCommConfig(hcclBufferSize=64)
    outcomes = {}
    for way in ("root info", "rank table")[: 2 if table else 1]:
        if way == "root info":
            root_info = world.broadcast_object(_core.get_root_info() if world.rank == 0 else None)
            comm = _core.init_rank_config(world.size, root_info, world.rank, config)
        else:
            comm = _core.init_cluster_config(table or "", world.rank)
        for operator in exercise.OPERATORS:
            outcomes[way, operator] = _check_operator(operator, comm, stream, chip)
        world.barrier()
        _core.destroy_comm(comm)
    report = _Report(outcomes, _call_nanoseconds(stream))
    _core.destroy_stream(stream)
    return report


def _make_table(size: int, chip: str) -> dict[str, object] | None:
    """Return a rank table for this machine, unless it would need the NPUs' real addresses."""
    devices = _devices.physical_devices() if not _backend.load().is_engine else []
    devices = devices[:size] if len(devices) >= size else list(range(size))
    if chip != "950":
        listed = [
            {"device_id": str(device), "rank_id": str(rank)} for rank, device in enumerate(devices)
        ]
        server = {"server_id": "selftest", "device": listed}
        return {
            "status": "completed",
            "version": "1.0",
            "server_count": "1",
            "server_list": [server],
        }
    if not _backend.load().is_engine:
        return None
    level = {"net_layer": 0, "net_instance_id": "selftest", "rank_addr_list": []}
    ranks = [
        {"rank_id": i, "local_id": i, "device_id": i, "level_list": [level]} for i in range(size)
    ]
    return {"version": "2.0", "rank_count": size, "rank_list": ranks}


def _print_table(reports: list[_Report]) -> list[str]:
    """Return the failures."""
    ways = ("root info", "rank table")
    failures = []
    print(f"\n{'operator':18}{'types':>5}  {ways[0]:22}{ways[1]}")
    for operator in exercise.OPERATORS:
        cells = []
        for way in ways:
            outcomes = [
                report.outcomes.get((way, operator), _Outcome(skipped="needs --rank-table"))
                for report in reports
            ]
            failed = list(
                dict.fromkeys(failure for outcome in outcomes for failure in outcome.failures)
            )
            failures += [f"{operator} ({way}), {failure}" for failure in failed]
            cells.append(
                f"FAILED {len(failed)}"
                if failed
                else outcomes[0].skipped or f"ok, {outcomes[0].passed} cases"
            )
        types = len(reports[0].outcomes[ways[0], operator].types)
        print(f"{operator:18}{types:5}  {cells[0]:22}{cells[1]}")
    return failures


def run(size: int, table: str | None) -> int:
    """Print the table, and return the status to exit with."""
    print(f"back end  {info.describe_backend()}")
    print(f"chip      {info.describe_chip()}\nranks     {size}", flush=True)
    chip = _devices.chip_of(_core.soc_name())
    if chip is None:
        print("          (trying the types of Atlas A2)")
        chip = "a2"
    if not _backend.load().is_engine:
        os.environ.setdefault("HCCL_EXEC_TIMEOUT", str(_TIMEOUT_SECONDS))
    with tempfile.TemporaryDirectory() as directory:
        if table is None and (content := _make_table(size, chip)):
            table = os.path.join(directory, "ranks.json")
            with open(table, "w") as file:
                json.dump(content, file)
        reports = spawn(_be_rank, size, chip, table)
    failures = _print_table(reports)
    print(f"\nbinding   {min(report.call_nanoseconds for report in reports):.0f} ns per call")
    print(*failures, "FAILED" if failures else "PASSED", sep="\n")
    return 1 if failures else 0
