"""The monitor, on a library that knows nothing of its peers: doubles/blind_chip.cpp."""

import ctypes
import json
import os
import resource
import signal
import socket
import threading
import time

import numpy as np
import pytest

import blind_chip
import hccl4py
import tables
from codes import NOT_SUPPORT, PARA, REMOTE, RUNTIME, TIMEOUT
from harness import (
    COMMAND,
    assert_error,
    eventually,
    failure_of,
    floats,
    job,
    listen,
    output_of,
    tell,
)
from hccl4py import acl, types
from hosts import ip, spread


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return blind_chip.build(tmp_path_factory.mktemp("blind_chip"))


@pytest.fixture
def chip(library, tmp_path):
    return library | {"BLIND_CHIP_FOLDER": str(tmp_path)}


@pytest.fixture(params=["one machine", "two machines"])
def three(request, chip):
    """Starts three ranks. On two machines, rank 2 is by itself."""

    def start(function, *args, **variables):
        if request.param == "one machine":
            return job(3, function, *args, **chip | variables)
        return spread(
            request.getfixturevalue("hosts"), (0, 0, 1), function, *args, **chip | variables
        )

    return start


def outcomes(start):
    with start as ranks:
        return [rank.result() for rank in ranks]


def sum_is_right(comm):
    return comm.all_reduce(floats(4) * comm.rank)[0] == sum(range(comm.size))


def unequal_counts(steps):
    with hccl4py.init() as comm:
        assert all(sum_is_right(comm) for _ in range(steps))
        # If the comparison is held up for long, the next call raises its error.
        return failure_of(lambda: (comm.all_reduce(floats(4 + comm.rank // 2)), comm.barrier()))


@pytest.mark.parametrize("garbage", ["0", "1"])
def test_unequal_counts_raise_and_name_both_calls(three, garbage):
    for error in outcomes(three(unequal_counts, 3, BLIND_CHIP_GARBAGE=garbage)):
        assert_error(error, PARA, "all_reduce(count=4,", "rank 2 called all_reduce(count=5,")
        assert 2 in error.peers


def third_rank_comes_after_the_disagreement():
    with hccl4py.init() as comm:
        if comm.rank == 2:
            listen()
            return failure_of(comm.all_reduce, floats(4))
        return (
            failure_of(comm.recv, floats(5), 0)
            if comm.rank
            else failure_of(comm.send, floats(4), 1)
        )


def test_a_disagreement_that_refuses_a_call_is_not_raised_again_by_close(chip):
    with job(3, third_rank_comes_after_the_disagreement, **chip) as ranks:
        assert_error(ranks[1].result(), PARA, "recv(count=5")
        time.sleep(0.2)
        ranks[2].say()
        assert_error(ranks[2].result(), PARA, "recv(count=5")


def unequal_counts_unnoticed():
    with hccl4py.init() as comm:
        return comm.all_reduce(floats(4 + comm.rank)).tobytes()


def test_without_the_monitor_the_chip_returns_garbage(chip):
    variables = chip | {"BLIND_CHIP_GARBAGE": "1", "HCCL4PY_MONITOR": "0"}
    assert outcomes(job(2, unequal_counts_unnoticed, **variables)) == [b"Z" * 16, b"Z" * 20]


def other_disagreements():
    with hccl4py.init() as world:
        rank, ones = world.rank, floats(4)
        calls = [
            lambda comm: comm.all_reduce(ones.astype("i4" if rank else "f4")),
            lambda comm: comm.broadcast(ones, root=rank),
            lambda comm: comm.send(ones, 1) if rank == 0 else comm.recv(floats(5), 0),
            lambda comm: comm.all_to_all_v(ones, floats(4 + rank), [2, 2], [2 + rank, 2]),
            lambda comm: comm.all_gather_object(0) if rank else comm.barrier(),
        ]
        errors = []
        for call in calls:
            with world.split(0) as part:
                errors.append(failure_of(lambda: (call(part), part.barrier())))  # noqa: B023
        return errors


def test_every_kind_of_disagreement_is_found_in_a_split(chip):
    phrases = ["type=INT32", "root=1", "recv(count=5", "recv counts", "all_gather_object("]
    for errors in outcomes(job(2, other_disagreements, **chip, BLIND_CHIP_GARBAGE="1")):
        for error, phrase in zip(errors, phrases, strict=True):
            assert_error(error, PARA, phrase)


def rank_2_is_late(timeout):
    world = hccl4py.init(timeout=30)
    pair = world.subgroup([1, 2], name="pair") if world.rank else None
    (pair or world)._set_timeout(None)
    tell(os.getpid())
    if world.rank == 2:
        return listen()
    work = (pair or world).all_reduce(floats(4), async_op=True)
    if world.rank == 1:
        return failure_of(work.wait)
    work.future()
    listen()
    world._set_timeout(timeout)
    return failure_of(work.wait)


def test_a_late_rank_is_the_root_cause_in_status_and_in_the_time_out(three):
    with three(rank_2_is_late, 1) as ranks:
        pids = [rank.hear() for rank in ranks]
        eventually(lambda: "Root cause: rank 2" in output_of(*COMMAND, "status", pids[0]))
        ranks[0].say()
        error = ranks[0].result()
        assert_error(error, TIMEOUT, "all_reduce(count=4,", "Missing: rank", "Root cause: rank 2")
        assert 1 in error.peers
        ranks[2].say()
        assert_error(ranks[1].result(), REMOTE, "rank 2", "all_reduce(count=4,")


def hccl_gives_up():
    comm = hccl4py.init()
    return listen() if comm.rank else failure_of(comm.all_reduce, floats(4))


@pytest.mark.parametrize(
    ("variables", "result", "code"),
    [
        ({"HCCL_EXEC_TIMEOUT": "1"}, RUNTIME, "EI0002"),
        ({"BLIND_CHIP_LINKS": "3"}, TIMEOUT, "EI0006"),
    ],
    ids=["in a call", "in a launch that blocks"],
)
def test_hccls_own_time_out_keeps_its_code_and_gains_the_culprit(chip, variables, result, code):
    with job(2, hccl_gives_up, **chip | variables) as ranks:
        error = ranks[0].result()
    assert_error(error, result, "all_reduce(count=4,", "Missing: rank 1", code)
    assert error.peers == (1,)


def rank_2_dies(when):
    comm = hccl4py.init()
    assert sum_is_right(comm)
    if when == "after its call" and comm.rank == 2:
        blind_chip.number("is_busy").value = 1
        comm.all_reduce(floats(4), async_op=True)
        time.sleep(0.3)
    tell()
    if comm.rank == 2 or when == "before the call":
        listen()
    launches = blind_chip.number("launches").value
    return failure_of(comm.all_reduce, floats(4)), blind_chip.number("launches").value - launches


@pytest.mark.parametrize("when", ["before the call", "during the call", "after its call"])
def test_a_dead_rank_is_named(three, when):
    with three(rank_2_dies, when) as ranks:
        for rank in ranks:
            rank.hear()
        time.sleep(0.3)
        ranks[2].signal(signal.SIGKILL)
        if when == "before the call":
            time.sleep(2)
        for rank in ranks[:2]:
            if when == "before the call":
                rank.say()
            error, launches = rank.result()
            assert_error(error, REMOTE, "rank 2 exited", "all_reduce(count=4,")
            assert error.peers == (2,)
            assert "shrink" not in str(error)
            assert launches == 0 or when != "before the call"


def device_is_stuck():
    comm = hccl4py.init(timeout=30)
    blind_chip.number("is_busy").value = comm.rank
    work = comm.all_reduce(floats(4), async_op=True)
    comm._set_timeout(None if comm.rank else 2)
    return failure_of(work.wait)


def test_a_call_that_all_have_made_is_put_down_to_the_device(chip):
    first, second = outcomes(job(2, device_is_stuck, **chip))
    assert_error(first, TIMEOUT, "all_reduce(count=4,", "the device has not finished it")
    assert_error(second, REMOTE, "rank 0 gave up")


def meet_otherwise(way, where):
    rank = int(os.environ["RANK"])
    if way == "connect":
        comm = hccl4py.connect(where, rank, 2)
    else:
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        os.environ.update(RANK_ID=str(rank), RANK_TABLE_FILE=where)
        comm = hccl4py.init()
    return failure_of(comm.all_reduce, floats(4 + rank))


def test_connect_and_a_rank_table_have_the_monitor_too(chip, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    table = tables.save(tmp_path, json.dumps(tables.version_1([2])))
    for way in (("connect", address), ("table", str(table))):
        for error in outcomes(job(2, meet_otherwise, *way, **chip)):
            assert_error(error, PARA, "rank 1 called all_reduce(count=5,")


def flat_call(comm, count):
    stream, buffer = acl.create_stream(), acl.malloc(64)
    kind, op = types.HCCL_DATA_TYPE_FP32, types.HCCL_REDUCE_SUM
    hccl4py.all_reduce(comm.handle, buffer, buffer, count, kind, op, stream)
    acl.synchronize_stream(stream, comm.handle)


def flat_beside_methods():
    with hccl4py.init() as comm:
        flat_call(comm, 4) if comm.rank else comm.all_reduce(floats(4))
        return failure_of(flat_call, comm, 4 + comm.rank)


def test_flat_calls_on_the_handle_are_monitored(chip):
    for error in outcomes(job(2, flat_beside_methods, **chip)):
        assert_error(error, PARA, "rank 1 called all_reduce(count=5,")


def rank_1_straggles():
    with hccl4py.init() as comm:
        for _ in range(10):
            time.sleep(0.05 * (comm.rank == 1))
            comm.all_reduce(floats(4))


def test_the_trace_names_the_straggler(chip, tmp_path):
    (folder := tmp_path / "trace").mkdir()
    outcomes(job(3, rank_1_straggles, **chip, HCCL4PY_TRACE=str(folder)))
    summary = output_of(*COMMAND, "trace", folder)
    assert "Straggler: rank 1 " in summary
    assert "HcclAllReduce" in summary
    assert "left out" not in summary
    assert "numbered" not in summary


# The rest are jobs that run on the chip, and so must run with the monitor.


def what_only_a_chip_allows():
    with hccl4py.init() as comm:
        rank, x = comm.rank, floats(4)
        if rank == 1:
            comm.all_reduce(floats(0))
            assert failure_of(comm.all_reduce, np.ones(4)).result == NOT_SUPPORT
            stream, kind = acl.create_stream(), types.HCCL_DATA_TYPE_FP32
            buffer = acl.malloc(4)
            assert failure_of(hccl4py.broadcast, comm.handle, buffer, 1, kind, 9, stream)
        assert sum_is_right(comm)
        if rank < 2:
            comm.recv(x, 0, tag=2) if rank else comm.send(x * 7, 1, tag=1)
            assert x[0] == (7 if rank else 1)
        assert comm.gather_object(rank) == (None if rank else [0, 1, 2])
        assert comm.all_gather_v(floats(rank)).size == 3
        works = [comm.all_reduce(floats(1 + i), async_op=True) for i in range(100)]
        assert all(work.wait()[-1] == 3 for work in works)
        with comm.split(rank % 2) as part:
            assert sum_is_right(part)
        # The monitor is still on.
        return failure_of(comm.all_reduce, floats(1 + rank)).result


def test_tags_empty_calls_and_refused_calls_are_no_disagreement(three, capfd):
    assert outcomes(three(what_only_a_chip_allows)) == [PARA] * 3
    assert capfd.readouterr().err == ""


def others_go_on_after_rank_0():
    comm = hccl4py.init()
    assert sum_is_right(comm)
    if comm.rank == 0:
        os._exit(0)
    time.sleep(1.5)
    x = floats(1) * comm.rank
    if comm.rank == 2:
        blind_chip.number("is_busy").value = 1
        work = comm.recv(x, 1, async_op=True)
        time.sleep(2.5)
        blind_chip.number("is_busy").value = 0
        return work.wait()[0]
    return comm.send(x, 2)


def test_a_rank_that_has_done_its_part_may_leave(three):
    with three(others_go_on_after_rank_0) as ranks:
        assert [rank.result() for rank in ranks[1:]] == [None, 1]


def rank_0_gives_up_on_its_receive():
    comm = hccl4py.init()
    if comm.rank == 0:
        comm.recv(floats(1), 1, async_op=True)
        return comm.abort()
    time.sleep(0.5 if comm.rank == 2 else 3)
    x = comm.recv(floats(1) * 0, 1) if comm.rank == 2 else comm.send(floats(1), 2)
    return listen() if comm.rank == 1 else (tell(x[0]), failure_of(comm.recv, x, 1))[1]


def test_after_a_failure_other_ranks_transfers_wait_only_for_their_own_peers(chip):
    with job(3, rank_0_gives_up_on_its_receive, **chip) as ranks:
        assert ranks[2].hear() == 1
        time.sleep(0.3)
        ranks[1].signal(signal.SIGKILL)
        assert_error(ranks[2].result(), REMOTE, "rank 0 gave up")


def keep_the_device_busy(seconds):
    busy = blind_chip.number("is_busy")
    busy.value = 1
    threading.Timer(seconds, setattr, (busy, "value", 0)).start()


def stream_is_busy_after_rank_0_ends(is_synchronised):
    comm = hccl4py.init()
    stream, buffer = acl.create_stream(), acl.malloc(64)
    kind, op = types.HCCL_DATA_TYPE_FP32, types.HCCL_REDUCE_SUM
    hccl4py.all_reduce(comm.handle, buffer, buffer, 4, kind, op, stream)
    if comm.rank == 0:
        acl.synchronize_stream(stream, comm.handle if not is_synchronised else None)
        time.sleep(0.1)
        os._exit(0)
    acl.synchronize_stream(stream, comm.handle if is_synchronised else None)
    keep_the_device_busy(2.7)
    pointers = ctypes.c_void_p(buffer), 4, ctypes.c_void_p(buffer + 8), 4
    library = ctypes.CDLL(os.environ["HCCL4PY_LIB_PATH"])
    library.aclrtMemcpyAsync(*pointers, 3, ctypes.c_void_p(stream))
    return acl.synchronize_stream(stream, comm.handle)


@pytest.mark.parametrize("is_synchronised", [False, True], ids=["by the peer", "by this rank"])
def test_a_call_that_is_known_to_be_finished_is_not_blamed_on_a_dead_peer(chip, is_synchronised):
    with job(2, stream_is_busy_after_rank_0_ends, is_synchronised, **chip) as ranks:
        assert ranks[1].result() is None


def root_runs_ahead():
    comm = hccl4py.init()
    if comm.rank:
        listen()
    for _ in range(3):
        comm.broadcast(floats(4))
        time.sleep(0.15 * comm.rank)
    return failure_of(comm.all_reduce, floats(4)) if comm.rank else (tell(), os._exit(0))


def test_a_root_may_finish_its_broadcasts_and_end_before_the_others_begin(chip):
    with job(2, root_runs_ahead, **chip, BLIND_CHIP_INSTANT="1") as ranks:
        ranks[0].hear()
        time.sleep(0.2)
        ranks[1].say()
        assert_error(ranks[1].result(), REMOTE, "rank 0 exited")


def many_splits():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    with hccl4py.init() as comm:
        parts = [comm.split(0) for _ in range(60)]
        return all(map(sum_is_right, parts)), len(os.listdir("/proc/self/fd"))


def test_twins_leave_most_file_descriptors_to_the_program(chip, capfd):
    for is_right, descriptors in outcomes(job(2, many_splits, **chip)):
        assert is_right
        assert descriptors < 32
    (line,) = capfd.readouterr().err.splitlines()
    assert "ulimit -n" in line


def one_side_by_ctypes():
    with hccl4py.init() as comm:
        x = floats(4)
        if comm.rank == 0:
            stream = ctypes.c_void_p(acl.create_stream())
            send = ctypes.CDLL(os.environ["HCCL4PY_LIB_PATH"]).HcclSend
            send(ctypes.c_void_p(x.ctypes.data), ctypes.c_uint64(4), 4, 1, comm.handle, stream)
            acl.synchronize_stream(stream)
        else:
            comm.recv(x, 0)
        comm.recv(floats(5), 0) if comm.rank else comm.send(floats(5), 1)
        return sum_is_right(comm)


def test_calls_that_it_cannot_see_end_the_monitoring(chip, capfd):
    assert outcomes(job(2, one_side_by_ctypes, **chip)) == [True, True]
    (line,) = capfd.readouterr().err.splitlines()
    assert "rank 0 goes on without the monitor, because the program has taken" in line


def healthy(prepare=None):
    if prepare:
        prepare()
    with hccl4py.init(timeout=12) as comm, comm.split(0) as part:
        return all(sum_is_right(each) for each in (comm, part) * 5)


def turn_off_on_rank_1():
    os.environ["HCCL4PY_MONITOR"] = "0" if os.environ["RANK"] == "1" else "1"


def use_an_engine_without_its_network_module():
    copy = f"{os.environ['BLIND_CHIP_FOLDER']}/engine{os.getpid()}.so"
    output_of("cp", hccl4py._backend.ENGINE_PATH, copy)
    hccl4py._backend.ENGINE_PATH = copy


@pytest.mark.parametrize(
    ("prepare", "variables", "reason"),
    [
        (turn_off_on_rank_1, {}, "missing: rank 1"),
        (use_an_engine_without_its_network_module, {}, "libucx-dev"),
        (None, {"UCX_NET_DEVICES": "eth9"}, "eth9"),
        (None, {"HCCL_SOCKET_IFNAME": "eth9"}, "eth9"),
        (None, {"HCCL_BUFFSIZE": "much"}, "HCCL_BUFFSIZE"),
    ],
    ids=["off on one rank", "no UCX", "UCX fails", "no interface", "a bad variable"],
)
def test_twins_that_cannot_meet_cost_one_line(chip, hosts, capfd, prepare, variables, reason):
    assert outcomes(spread(hosts, (0, 1), healthy, prepare, **chip | variables)) == [True, True]
    (line,) = [line for line in capfd.readouterr().err.splitlines() if "hccl4py:" in line]
    assert "goes on without the monitor" in line
    assert reason in line


def block(hosts, action, allowed_port):
    """As a firewall on host 1 would, for all traffic but that of one port."""
    rule = "-n", hosts.names[1], "rule", "add"
    for side in ("dport", "sport"):
        ip(*rule, "priority", 1, side, allowed_port, "lookup", "main")
    ip(*rule, "priority", 2, "to", hosts.addresses[0], "ipproto", "tcp", action)


@pytest.mark.parametrize("action", ["blackhole", "prohibit"])
def test_a_blocked_port_costs_one_line(chip, own_hosts, capfd, action):
    block(own_hosts, action, allowed_port=29501)
    assert outcomes(spread(own_hosts, (0, 1), healthy, **chip)) == [True, True]
    (line,) = capfd.readouterr().err.splitlines()
    assert "goes on without the monitor" in line


def healthy_through_a_fault():
    with hccl4py.init() as comm:
        assert sum_is_right(comm)
        tell()
        listen()
        for step in range(30):
            # A late rank, for longer than the chip has to disprove a verdict.
            time.sleep(3 if step == 20 and comm.rank else 0.05)
            assert sum_is_right(comm)
        return True


@pytest.mark.parametrize("fault", ["packets are dropped", "connections are reset"])
def test_a_fault_of_the_twins_network_leaves_the_job_running(chip, own_hosts, fault):
    with spread(own_hosts, (0, 1), healthy_through_a_fault, **chip) as ranks:
        for rank in ranks:
            rank.hear()
        if fault == "packets are dropped":
            own_hosts.set_link(1, "down")
        else:
            output_of(*own_hosts.prefix(1), "ss", "--kill", "--tcp", "state", "established")
        for rank in ranks:
            rank.say()
        assert [rank.result() for rank in ranks] == [True, True]
