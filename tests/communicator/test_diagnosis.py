"""A sleeper, a cycle and a straggler on a 2-by-2 mesh: in errors, in status and in traces."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import hccl4py
from codes import PARA, TIMEOUT
from harness import (
    COMMAND,
    NEVER,
    PATIENCE,
    assert_error,
    eventually,
    failure_of,
    floats,
    job,
    listen,
    output_of,
    results,
    run,
    tell,
)
from hosts import spread


def mesh(limit=0):
    """Only rank 0 has a limit, so that its error is the first."""
    seconds = limit if os.environ["RANK"] == "0" else 0
    world = hccl4py.init(config=hccl4py.config_init(hcclExecTimeOut=seconds))
    row = world.split(world.rank // 2, name="row")
    column = world.split(world.rank % 2, name="column")
    row.barrier()
    return world, row, column


def sleeper(limit=0):
    """Rank 0 waits in its row for rank 1, which waits in its column for rank 3."""
    world, row, column = mesh(limit)
    if world.rank == 3:
        tell()
        sum(range(1 << 60))  # Holds the GIL.
    tell()
    return failure_of(lambda: (column.all_reduce(floats(2)), row.barrier()))


def cycle(limit=0):
    world, row, column = mesh(limit)
    first, second = (row, column) if world.rank in (0, 3) else (column, row)
    tell()
    return failure_of(lambda: (first.barrier(), second.barrier()))


def straggler(limit=0, lateness=0.02):
    world, row, column = mesh(limit)
    tell()

    def train():
        for _ in range(100_000):
            time.sleep(lateness * (world.rank == 3))
            column.all_reduce(floats(256))
            row.all_reduce(floats(16))

    return failure_of(train)


def begun(ranks):
    for rank in ranks:
        rank.hear()
    return ranks


def status(pid):
    (found,) = json.loads(output_of(*COMMAND, "status", pid, "--json"))["jobs"]
    return found


def status_once(pid, condition):
    deadline = time.monotonic() + PATIENCE
    while not condition(found := status(pid)):
        assert time.monotonic() < deadline, found
    return found


def waiting(count):
    return lambda found: [rank["state"] for rank in found["ranks"]].count("waiting") == count


CYCLE = (
    'Deadlock, a cycle of 4 ranks: rank 0 waits in barrier on "row" for rank 1, '
    'rank 1 waits in barrier on "column" for rank 3, rank 3 waits in barrier on "row" for rank 2, '
    'rank 2 waits in barrier on "column" for rank 0.'
)


@pytest.mark.parametrize("plant", [(sleeper, 3), (straggler, 3, 600)])
def test_an_error_follows_the_waits_to_a_rank_in_no_call(plant):
    with job(4, *plant, **NEVER) as ranks:
        assert_error(
            begun(ranks)[0].result(),
            TIMEOUT,
            'on rank 0 of communicator "row" (ranks 0, 1)',
            'rank 1 waits in all_reduce on "column" for rank 3',
            f"Root cause: rank 3 (pid {ranks[3].process.pid}) is in no call",
            'collective #1, barrier() on "row"',
        )


def test_an_error_names_a_cycle_across_communicators():
    with job(4, cycle, 3, HCCL4PY_STALL_WARNING="0", **NEVER) as ranks:
        assert_error(begun(ranks)[0].result(), TIMEOUT, CYCLE)


def test_status_and_the_trace_name_a_sleeper(tmp_path):
    with job(4, sleeper, HCCL4PY_TRACE=str(tmp_path), **NEVER) as ranks:
        pids = [rank.process.pid for rank in begun(ranks)]
        found = status_once(pids[0], waiting(3))
        assert [(rank["pid"], rank["waits_for"]) for rank in found["ranks"]] == list(
            zip(pids, [[1], [3], [3], []], strict=True)
        )
        assert [(cause["ranks"], cause["is_cycle"]) for cause in found["causes"]] == [([3], False)]
        assert [call["communicator"] for call in found["ranks"][0]["recent_calls"][:3]] == [
            "row",
            "column",
            "row",
        ]
        ranks[3].signal(signal.SIGSTOP)
        assert f"Root cause: rank 3 (pid {pids[3]}) is stopped" in output_of(
            *COMMAND, "status", pids[1]
        )
        for rank in ranks:
            rank.signal(signal.SIGSTOP)
    assert (
        f"Stuck: ranks 0, 1, 2 waited for rank 3 (pid {pids[3]}), "
        'which was in no call after barrier on "row".'
    ) in output_of(*COMMAND, "trace", tmp_path)


def test_a_warning_status_and_the_trace_name_a_cycle(tmp_path):
    log = tmp_path / "stderr"
    with (
        log.open("w") as errors,
        job(4, cycle, stderr=errors, HCCL4PY_TRACE=str(tmp_path), **NEVER) as ranks,
    ):
        begun(ranks)
        # Long before the first warning of a stall.
        eventually(log.read_text)
        (cause,) = status_once(ranks[2].process.pid, waiting(4))["causes"]
        for rank in ranks:
            rank.signal(signal.SIGSTOP)
    assert (cause["ranks"], cause["is_cycle"]) == ([0, 1, 3, 2], True)
    (warning,) = log.read_text().splitlines()
    assert warning.startswith('hccl4py: rank 0 of communicator "row" (ranks 0, 1) is stuck')
    assert CYCLE in warning
    summary = output_of(*COMMAND, "trace", tmp_path)
    assert 'Deadlock, a cycle of 4 ranks: rank 0 waited in barrier on "row" for rank 1' in summary


def test_status_and_the_trace_name_a_straggler(tmp_path):
    with job(4, straggler, HCCL4PY_TRACE=str(tmp_path), **NEVER) as ranks:
        pid = begun(ranks)[0].process.pid
        assert status_once(pid, lambda found: found["straggler"] is not None)["straggler"] == 3
        status(pid)
    assert "Straggler: rank 3 " in output_of(*COMMAND, "trace", tmp_path)


def test_waits_are_followed_across_machines(hosts, tmp_path):
    with spread(hosts, (0, 1, 0, 1), sleeper, **NEVER) as ranks:
        begun(ranks)
        told = f"Root cause: rank 3 (pid {ranks[3].process.pid}) is in no call"
        found = status_once(
            ranks[0].process.pid,
            lambda found: [told in c["text"] for c in found["causes"]] == [True],
        )
        assert found["size"] == 4
    log = tmp_path / "stderr"
    with (
        log.open("w") as errors,
        spread(hosts, (0, 1, 2, 0), cycle, stderr=errors, **NEVER) as ranks,
    ):
        begun(ranks)
        eventually(lambda: CYCLE in log.read_text())


def test_status_says_which_ranks_it_cannot_see(hosts):
    with spread(hosts, (0, 0, 1, 1), sleeper, **NEVER) as ranks:
        begun(ranks)
        text = output_of(*hosts.prefix(0), *COMMAND, "status", ranks[0].process.pid)
    assert "On other machines: ranks 2, 3." in text


def test_status_of_a_process_with_no_job():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as idle:
        done = run(*COMMAND, "status", idle.pid)
        idle.kill()
    assert (done.returncode, "no job" in done.stdout) == (1, True)


def disagree_in_a_column():
    world, _, column = mesh()
    return failure_of(column.all_reduce, floats(1 + world.rank))


def test_a_disagreement_numbers_the_ranks_as_the_job_does():
    error = results(4, disagree_in_a_column)[3]
    assert (error.rank, error.peers, error.communicator) == (1, (0, 1), "column")
    assert_error(
        error,
        PARA,
        'on rank 3 of communicator "column" (ranks 1, 3)',
        "rank 1 called all_reduce(count=2",
        "rank 3 called all_reduce(count=4",
    )


def wait_behind_rank_0():
    comm = hccl4py.init()
    tell()
    listen()
    comm.barrier()


def test_a_stopped_waiter_on_another_machine_does_not_silence_the_warnings(hosts, tmp_path):
    log = tmp_path / "stderr"
    options = {"HCCL4PY_STALL_WARNING": "1", **NEVER}
    with (
        log.open("w") as errors,
        spread(hosts, (0, 1, 1), wait_behind_rank_0, stderr=errors, **options) as ranks,
    ):
        begun(ranks)[0].say()
        eventually(lambda: "rank 0 of" in log.read_text())
        ranks[0].signal(signal.SIGSTOP)
        ranks[1].say()
        eventually(lambda: "rank 1 of" in log.read_text())


def wait_for_two():
    comm = hccl4py.init(config=hccl4py.config_init(hcclExecTimeOut=2))
    if comm.rank:
        listen()
    comm.recv(floats(1), 1, async_op=True)
    time.sleep(0.5)
    return failure_of(comm.recv, floats(1), 2)


def test_the_root_cause_is_that_of_the_call_that_timed_out():
    with job(3, wait_for_two, **NEVER) as ranks:
        error = ranks[0].result()
    assert_error(error, TIMEOUT, f"Root cause: rank {error.peers[0]} ")
