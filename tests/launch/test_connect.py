"""Side communicators: connect() and subgroup(), and how messages name their members."""

import contextlib
import json
import os
import re
import signal
import socket
import sys
import time

import pytest

import hccl4py
from codes import PARA, REMOTE, TIMEOUT
from harness import (
    COMMAND,
    ROOT,
    Child,
    assert_error,
    comm_threads,
    eventually,
    failure_of,
    floats,
    fresh,
    in_threads,
    listen,
    on_both_engines,
    output_of,
    results,
    run,
    tell,
)
from hccl4py import _trace
from npu_jobs import with_torch_npu

STRANGE = {"RANK": "5", "WORLD_SIZE": "9", "LOCAL_RANK": "5", "MASTER_ADDR": "nonsense:"}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def children(function, arguments, **variables):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Child(function, *each, **variables)) for each in arguments]


def place_for(where):
    if not where.startswith("/"):
        return where
    import torch.distributed as dist

    return dist.FileStore(where)


def sum_until_told(where, rank):
    place = place_for(where)
    while True:
        with hccl4py.connect(place, rank, 3, name="weights", timeout=100) as comm:
            tell((comm.name, comm.ranks, comm.device, comm.all_reduce(os.getpid())))
            if listen() == "end":
                return


@pytest.mark.parametrize(("is_store", "chip"), [(False, ""), (False, "a3"), (True, "950")])
def test_a_successor_takes_a_dead_ranks_place(is_store, chip, tmp_path):
    where = str(tmp_path / "store") if is_store else free_address()
    variables = {**STRANGE, "HCCL4PY_CHIP": chip}
    with contextlib.ExitStack() as stack:

        def start(rank):
            return stack.enter_context(Child(sum_until_told, where, rank, **variables))

        members = [start(rank) for rank in range(3)]
        for dead in (2, 0, None):
            total = sum(each.process.pid for each in members)
            assert [each.hear() for each in members] == [
                ("weights", (0, 1, 2), rank, total) for rank in range(3)
            ]
            for rank, each in enumerate(members):
                if rank == dead:
                    each.signal(signal.SIGKILL)
                    members[rank] = start(rank)
                else:
                    each.say("end" if dead is None else "again")


def sync(where, rank):
    with hccl4py.connect(where, rank, 3, timeout=100) as comm:
        found = comm.broadcast_named(None if rank else {"x": floats(1 << 20)})
        pair = comm.subgroup([2, 0]).all_gather(rank) if rank != 1 else None
        return found and found["x"].sum(), comm.local_rank, pair


@pytest.mark.parametrize("listening", ["192.0.2.1", "0.0.0.0"])
def test_across_machines_it_finds_its_own_address(hosts, listening):
    places = (0, f"{listening}:29600"), (1, "tcp://192.0.2.1:29600"), (1, " 192.0.2.1:29600\n")
    with contextlib.ExitStack() as stack:
        members = [
            stack.enter_context(Child(sync, where, rank, prefix=hosts.prefix(host)))
            for rank, (host, where) in enumerate(places)
        ]
        assert [each.result() for each in members] == [
            (None, 0, [2, 0]),
            (1 << 20, 0, None),
            (1 << 20, 1, [2, 0]),
        ]


def attempt(where, rank, timeout, name=None):
    return failure_of(hccl4py.connect, where, rank, 2, name=name, timeout=timeout)


def test_a_loopback_address_is_not_opened_to_the_network(hosts):
    with Child(attempt, "localhost:29600", 0, 100, prefix=hosts.prefix(0)):
        sockets = lambda: output_of(*hosts.prefix(0), "ss", "-Hltn", "sport = 29600")  # noqa: E731
        eventually(sockets)
        assert "127.0.0.1:29600" in sockets()


def test_it_says_why_the_ranks_do_not_meet():
    where = free_address()
    assert_error(attempt(where, 1, 0.2), TIMEOUT, "missing: rank 0 at 127.0.0.1 port")
    assert_error(attempt(where, 0, 0.2, "kv"), TIMEOUT, '"kv"', "missing: rank 1")
    with Child(attempt, where, 0, 100, "kv"):
        assert_error(fresh(attempt, where, 1, 100, "kv", HCCL4PY_SECRET="other"), PARA, "secrets")
        assert_error(attempt(where, 1, 1, "weights"), TIMEOUT, "of another job (name")
        assert_error(attempt(where, 0, 100), PARA, "is taken", "the port in where=")


@pytest.mark.parametrize(
    "where", ["", "host", "host:0", "host:65536", "::1:80", "1.2.3:80", "http://a:80", "a b:80"]
)
def test_a_bad_address(where):
    with pytest.raises(ValueError, match='must be "host:port"'):
        hccl4py.connect(where, 0, 1)


def test_other_bad_arguments():
    with pytest.raises(TypeError, match="or a torch store, not int"):
        hccl4py.connect(29500, 0, 1)
    with pytest.raises(ValueError, match="rank is 2 and size 2"):
        hccl4py.connect("localhost:1", 2, 2)


def devices(where):
    def member(rank):
        hccl4py.acl.set_device(0)
        with hccl4py.connect(where, rank, 2, device=f"npu:{1 - rank}") as comm:
            return comm.device, comm.all_reduce(1), hccl4py._core.current_device()

    return in_threads(2, member), failure_of(hccl4py.Communicator, 3, bytes(4108), 2)


def test_a_given_device_leaves_the_threads_alone_and_a_missing_one_is_asked_for():
    found, error = fresh(devices, free_address(), HCCL4PY_CHIP="a2", HCCL4PY_HOST_DEVICES="2")
    assert found == [(1, 2, 0), (0, 2, 0)]
    assert_error(error, PARA, "pass device=")


@on_both_engines
def test_only_its_members_make_a_subgroup():
    def body(comm):
        found = []
        for ranks in ([3, 0, 2], [1], [2, 1], range(4)):
            if comm.rank in ranks:
                with comm.subgroup(ranks, name="part") as part:
                    assert (part.name, part.ranks, part.timeout) == ("part", tuple(ranks), 50)
                    found.append(part.all_gather(comm.rank) == list(ranks))
        for ranks in ([], [comm.rank] * 2, [comm.rank, 4], [(comm.rank + 1) % 4]):
            with pytest.raises(ValueError, match="must have distinct ranks"):
                comm.subgroup(ranks)
        return found

    assert comm_threads(4, body, timeout=50) == [[True] * count for count in (2, 3, 3, 2)]


def test_members_that_give_different_ranks_get_an_error():
    lists = [0, 1, 2], [0, 2, 1], [0, 1, 2]
    errors = comm_threads(3, lambda comm: failure_of(comm.subgroup, lists[comm.rank]))
    assert_error(errors[1], PARA, "subgroup(")


def member_of_a_job(where, rank):
    with hccl4py.init():
        if rank is None:
            return None
        comm = hccl4py.connect(where, rank, 2)
        comm.barrier()
        return comm.ranks, rank or failure_of(comm.barrier)


@pytest.mark.parametrize(("second_job", "ranks"), [("a", (1, 0)), ("b", (0, 1))])
def test_the_jobs_numbers_count_only_if_all_the_members_share_the_job(second_job, ranks):
    where, stem = free_address(), os.urandom(4).hex()
    side = {("a", 1): 0, (second_job, 0): 1}
    with contextlib.ExitStack() as stack:
        members = {
            side.get((job, rank)): stack.enter_context(
                Child(
                    member_of_a_job,
                    where,
                    side.get((job, rank)),
                    RANK=str(rank),
                    WORLD_SIZE="2",
                    HCCL4PY_JOB_ID=stem + job,
                )
            )
            for job in {"a", second_job}
            for rank in range(2)
        }
        found, error = members[0].result()
    assert found == ranks
    assert_error(error, REMOTE, f"rank {ranks[1]} ", f"while rank {ranks[0]} needed it")
    assert repr(error) == f"HcclError({str(error)!r})"


def late_for_weights(places, rank):
    """Rank 2 of "weights" is rank 0 of "kv", and keeps both waiting."""
    weights = hccl4py.connect(places[0], rank, 3, name="weights")
    weights.barrier()
    if rank != 0:
        kv = hccl4py.connect(places[1], 2 - rank, 2, name="kv")
        kv.barrier()
    if rank == 0:
        weights.recv(floats(1), 1)
    elif rank == 1:
        kv.barrier()
    time.sleep(600)


def test_status_and_traces_follow_a_process_that_has_two_numbers(tmp_path):
    places = free_address(), free_address()
    arguments = [(places, rank) for rank in range(3)]
    with children(late_for_weights, arguments, HCCL4PY_TRACE=str(tmp_path)) as members:
        pids = [each.process.pid for each in members]

        def jobs():
            return json.loads(run(*COMMAND, "status", "--json", pids[0]).stdout)["jobs"]

        eventually(lambda: [bool(job["causes"]) for job in jobs()] == [True, True])
        assert [[rank["pid"] for rank in job["ranks"]] for job in jobs()] == [pids, pids[:0:-1]]
        weights, kv = output_of(*COMMAND, "status", pids[0]).split("\n\n")
    assert re.search(r'rank 1 waits in barrier on "kv" for rank 0.*Root cause: rank 0', weights)
    assert f"Root cause: rank 0 (pid {pids[2]})" in kv
    summary = output_of(*COMMAND, "trace", tmp_path)
    number = 2 if 'numbered as in "weights"' in summary else 0
    assert f"waited for rank {number} (pid {pids[2]})" in summary
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (
        len({(each["pid"], each["args"]["pid"]) for each in events if each.get("cat") == "call"})
        == 3
    )


def only_in_halves():
    with hccl4py.init() as world:
        world.split(world.rank % 2).barrier()


def test_a_trace_keeps_the_numbers_of_groups_that_share_no_process(tmp_path):
    results(4, only_in_halves, HCCL4PY_TRACE=str(tmp_path))
    traces, _ = _trace.files.read_all(tmp_path)
    calls = [call for call in _trace.files.latest_calls(traces) if call.name == "barrier"]
    assert _trace.renumbering.renumber(calls) == []
    assert sorted(call.rank for call in calls) == [0, 1, 2, 3]


def late_as_another_number(places, rank):
    weights = hccl4py.connect(places[0], rank, 3, name="weights")
    kv = rank != 1 and hccl4py.connect(places[1], 1 - rank // 2, 2, name="kv")
    if kv:
        kv.barrier()
    if rank == 2:
        time.sleep(600)
    weights._set_timeout(2 if rank == 0 else None)
    return failure_of(weights.barrier)


def test_a_time_out_calls_the_root_cause_by_its_number_in_the_failed_communicator():
    places = free_address(), free_address()
    with children(late_as_another_number, [(places, rank) for rank in range(3)]) as members:
        cause = f"Root cause: rank 2 (pid {members[2].process.pid}) is in no call"
        assert_error(members[0].result(), TIMEOUT, "Missing: rank 2", cause, 'barrier() on "kv"')


def wait_in_the_last_of_many():
    def member(comm):
        alone = [comm.subgroup([comm.rank]) for _ in range(550)]
        last = comm.split(0, name="last")
        tell() if comm.rank else last.barrier()
        time.sleep(600)
        return alone

    comm_threads(2, member)


def test_status_sees_more_than_a_thousand_communicators():
    with Child(wait_in_the_last_of_many) as child:
        child.hear()
        pattern = r'has waited .* barrier\(\) on "last"'
        eventually(lambda: re.search(pattern, output_of(*COMMAND, "status", child.process.pid)))


@pytest.mark.slow
def test_the_example_with_npu_tensors():
    example = sys.executable, ROOT / "examples/weight_sync.py"
    output = output_of(*COMMAND, "rehearse", "--chip", "a3", *example, **with_torch_npu())
    assert output.count("2 workers have the trainer's weights, on npu:0") == 3
