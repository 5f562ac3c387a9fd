"""Jobs that span machines, on hosts made of network namespaces."""

import contextlib
import ctypes
import itertools
import os
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import hccl4py
import operator_suite as suite
import tables
from codes import NOT_SUPPORT, PARA, REMOTE, TIMEOUT
from harness import (
    NEVER,
    Child,
    assert_error,
    eventually,
    failure_of,
    fresh,
    in_threads,
    is_asleep,
    listen,
    output_of,
    tell,
)
from hccl4py import _backend, acl
from hosts import spread, spread_results
from method_suite import every_method
from operator_suite import BFP16, FP16, FP32, MAX, PROD, SUM, Case
from test_faults import interrupt_and_check, interrupted, loop_until_one_leaves
from test_init import SUM_TWICE

MIB = 1 << 20


def operator_suite():
    with hccl4py.init() as comm:
        stream = acl.create_stream()
        cases = [
            *suite.every_type(comm.size, (0, 7)),
            *suite.around_thresholds(comm.size, (15, 20)),
        ]
        cases += [
            Case(operator, 300_007, kind, op, operator in suite.IN_PLACE and op == PROD)
            for operator in suite.REDUCTIONS
            for kind, op in ((BFP16, SUM), (FP16, PROD), (FP32, SUM), (BFP16, MAX))
        ]
        suite.run(comm.handle, stream, cases)
        suite.run(
            comm.handle,
            stream,
            [Case(operator, 400_000) for operator in suite.OPERATORS],
            together=True,
        )
        for identity, members in enumerate(([0, 1], list(range(comm.size))[::-1][:3])):
            if comm.rank in members:
                part = hccl4py.create_sub_comm_config(
                    comm.handle, members, identity, members.index(comm.rank)
                )
                suite.run(part, stream, [Case(operator, 50_000) for operator in suite.OPERATORS])
                hccl4py.destroy_comm(part)
        comm.barrier()
        with comm.split(comm.rank % 2) as half:
            assert half.all_gather_object(comm.rank) == list(range(comm.rank % 2, comm.size, 2))


@pytest.mark.parametrize(
    "placement",
    [(0, 0, 1, 1), (0, 1, 1, 2, 2, 2), pytest.param((0, 1, 0, 1, 1), marks=pytest.mark.slow)],
    ids=str,
)
def test_the_operator_suite(hosts, placement):
    spread_results(hosts, placement, operator_suite)


def test_every_method(hosts):
    spread_results(hosts, (0, 0, 1), every_method, (5, 200_001))


def one_large_call_each():
    with hccl4py.init() as comm:
        x = np.ones(2 * MIB, np.float32)
        for method in (comm.broadcast, comm.all_gather, comm.all_reduce, None):
            comm.barrier()
            tell()
            listen()
            if method:
                method(x)


def test_large_data_crosses_to_each_machine_once(hosts):
    sent = []
    with spread(hosts, (0, 0, 1, 1), one_large_call_each) as ranks:
        for _ in range(4):
            [rank.hear() for rank in ranks]
            sent.append(hosts.bytes_sent(0))
            [rank.say() for rank in ranks]
    copies = [round((after - before) / (8 * MIB)) for before, after in itertools.pairwise(sent)]
    assert copies == [1, 2, 1]


def from_a_table(path, rank):
    comm = hccl4py.init_cluster_config(path, rank)
    suite.run(comm, acl.create_stream(), [Case("all_reduce", 100_000)])


def test_ranks_meet_through_a_table(hosts, tmp_path):
    table = tables.version_1([1, 2], host_ips=hosts.addresses)
    table["server_list"][0]["device"][0]["host_port"] = "16667"
    path = tables.save(tmp_path, table)
    variables = [
        {"HCCL_IF_IP": hosts.addresses[0]},
        {"HCCL_SOCKET_IFNAME": "^docker,lo"},
        {"HCCL_SOCKET_IFNAME": "ib,net"},
    ]

    def be_rank(rank):
        fresh(from_a_table, path, rank, prefix=hosts.prefix(min(rank, 1)), **variables[rank])

    in_threads(3, be_rank)


def listening_ports():
    rows = [
        line.split()
        for name in ("tcp", "tcp6")
        for line in Path(f"/proc/net/{name}").read_text().splitlines()[1:]
    ]
    return [int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A"]


def join_in_vain(root_info):
    return failure_of(hccl4py.init_rank_config, 2, root_info, 1)


def offer_a_root_info():
    root_info = hccl4py.get_root_info()
    tell((root_info, listening_ports()))
    listen()
    hccl4py.Communicator(1, root_info, 0).barrier()
    return "libucp" in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    ("variables", "ports"),
    [
        ({}, []),
        ({"HCCL_SOCKET_IFNAME": "=lo", "HCCL_IF_BASE_PORT": "50000"}, [50000]),
        (
            {
                "HCCL_SOCKET_IFNAME": "net",
                "HCCL_IF_BASE_PORT": "50000",
                "HCCL_HOST_SOCKET_PORT_RANGE": "51000-51002,52000",
            },
            [51000],
        ),
    ],
)
def test_a_port_is_opened_only_when_asked_for(hosts, variables, ports):
    with Child(offer_a_root_info, prefix=hosts.prefix(0), **variables) as maker:
        root_info, found = maker.hear()
        assert found == ports
        if not ports:
            error = fresh(join_in_vain, root_info, prefix=hosts.prefix(1))
            assert_error(error, PARA, "another machine", "HCCL_IF_IP", "HCCL_SOCKET_IFNAME")
        maker.say()
        assert maker.result() is False


def hold_the_next_port():
    with socket.create_server(("", 29401)):
        tell()
        listen()


def test_two_node_torchrun_needs_no_second_port_and_no_key(hosts, tmp_path):
    (tmp_path / "job.py").write_text(SUM_TWICE)

    def node(index):
        flags = f"--nnodes 2 --nproc-per-node 2 --node-rank {index} --master-port 29400".split()
        flags += ["--master-addr", hosts.addresses[0], tmp_path / "job.py"]
        torchrun = [*hosts.prefix(index), sys.executable, "-m", "torch.distributed.run"]
        return sorted(
            output_of(*torchrun, *flags, HCCL4PY_SECRET="", HOME=str(tmp_path)).splitlines()
        )

    with Child(hold_the_next_port, prefix=hosts.prefix(0)) as neighbour:
        neighbour.hear()
        assert in_threads(2, node) == [["0 4 0 6", "1 4 1 6"], ["2 4 0 6", "3 4 1 6"]]
    assert not (tmp_path / ".hccl4py").exists()


def handlers():
    actions = [ctypes.create_string_buffer(256) for _ in range(1, 32)]
    for number, action in enumerate(actions, 1):
        ctypes.CDLL(None).sigaction(number, None, action)
    return [action.raw[:8] for action in actions]


def disagree():
    signal.signal(signal.SIGHUP, print)
    before = handlers()
    comm = hccl4py.init()
    assert handlers() == before
    return failure_of(comm.all_reduce, np.ones(100_000 + (comm.rank == 2)))


def test_a_mismatch_is_para_and_signal_handlers_are_left_alone(hosts):
    for error in spread_results(hosts, (0, 0, 1), disagree):
        assert_error(error, PARA, "count=100000", "count=100001")


@pytest.mark.parametrize(("how", "count"), [("kill", 2), ("kill", MIB), ("destroy", 2)])
def test_a_rank_that_leaves_is_remote(hosts, how, count):
    with spread(hosts, (0, 1, 2), loop_until_one_leaves, how, count, **NEVER) as ranks:
        for rank in (ranks[0], ranks[2]):
            error, total = rank.result()
            assert_error(error, REMOTE, "rank 1 ")
            assert total == 2


def send_and_exit(count):
    comm = hccl4py.init()
    if comm.rank == 0:
        comm.broadcast(np.ones(count))
        os._exit(0)
    work = comm.broadcast(np.zeros(count), async_op=True)
    time.sleep(0.5)
    return work.wait().sum()


@pytest.mark.parametrize("count", [1, MIB])
def test_a_rank_that_finished_and_exited_is_no_error(hosts, count):
    with spread(hosts, (0, 1, 1), send_and_exit, count) as ranks:
        assert [rank.result() for rank in ranks[1:]] == [count] * 2


def die_leaving_a_child(is_spawned):
    comm = hccl4py.init()
    first_pid = comm.broadcast(os.getpid())
    if comm.rank == 0:
        comm.barrier()
        return failure_of(comm.barrier)
    if os.fork() == 0:
        sys.exit(0)
    os.wait()
    comm.barrier()
    if is_spawned:  # No fork handler runs. The helper ends with rank 0, whose id it is given.
        os.posix_spawnp("tail", ["tail", f"--pid={first_pid}", "-f", os.devnull], os.environ)
    elif os.fork() == 0:
        with contextlib.suppress(EOFError):
            listen()
    os._exit(0)


@pytest.mark.parametrize("is_spawned", [False, True])
def test_a_forked_child_neither_breaks_the_job_nor_hides_its_parents_death(hosts, is_spawned):
    with spread(hosts, (0, 1), die_leaving_a_child, is_spawned, **NEVER) as ranks:
        assert_error(ranks[0].result(), REMOTE, "rank 1 exited", "collective #3")


def give_up_on_a_late_peer():
    comm = hccl4py.init(config=hccl4py.config_init(hcclExecTimeOut=1 - int(os.environ["RANK"])))
    if comm.rank == 1:
        listen()
    error = failure_of(comm.all_reduce, np.ones(4 * MIB))
    if comm.rank == 0:
        tell()
        listen()
    return error


def test_the_cause_reaches_a_late_peer_behind_a_full_socket(hosts):
    with spread(hosts, (0, 1), give_up_on_a_late_peer, **NEVER) as (first, late):
        first.hear()
        late.say()
        assert_error(late.result(), TIMEOUT, "rank 0 timed out")


def across_a_cut():
    comm = hccl4py.init()
    comm.barrier()
    tell()
    listen()
    return failure_of(comm.all_reduce, np.ones(MIB))


def test_a_cut_link_is_an_error_that_names_the_ranks(hosts):
    with (
        spread(hosts, (0, 2), across_a_cut, HCCL_EXEC_TIMEOUT="3") as ranks,
        contextlib.ExitStack() as repair,
    ):
        [rank.hear() for rank in ranks]
        hosts.set_link(2, "down")
        repair.callback(hosts.set_link, 2, "up")
        [rank.say() for rank in ranks]
        for rank, child in enumerate(ranks):
            assert_error(child.result(), TIMEOUT, f"Missing: rank {1 - rank}", "cut off")


def test_ranks_sleep_while_their_link_is_cut(hosts, tmp_path):
    log, options = tmp_path / "stderr", {"HCCL4PY_STALL_WARNING": "1", **NEVER}
    with (
        log.open("w") as errors,
        spread(hosts, (0, 2), across_a_cut, stderr=errors, **options) as ranks,
    ):
        [rank.hear() for rank in ranks]
        with hosts.dropping(0), hosts.dropping(2):
            [rank.say() for rank in ranks]
            eventually(lambda: "has waited" in log.read_text())
            eventually(lambda: all(is_asleep(rank.process.pid) for rank in ranks))


def send_first():
    comm = hccl4py.init()
    return failure_of(comm.send, np.ones(9), 1 - comm.rank)


def test_a_deadlock_is_named_across_machines(hosts):
    for error in spread_results(hosts, (0, 1), send_first, HCCL_EXEC_TIMEOUT="1"):
        assert_error(error, TIMEOUT, "a cycle of 2 ranks")


def test_ctrl_c(hosts):
    with spread(hosts, (0, 1), interrupted, "collective", **NEVER) as (waiter, peer):
        interrupt_and_check(waiter, peer)


def without_the_module(engine):
    _backend.ENGINE_PATH = engine
    return failure_of(hccl4py.init)


def test_without_the_ucx_module_it_says_what_to_install(hosts, tmp_path):
    errors = spread_results(
        hosts, (0, 1), without_the_module, shutil.copy(_backend.ENGINE_PATH, tmp_path)
    )
    for error in errors:
        assert_error(error, NOT_SUPPORT, "libucx-dev", "libssl-dev")


def alone_with_a_table(path, rank):
    return failure_of(hccl4py.init_cluster_config, path, rank)


@pytest.mark.parametrize(
    ("has_addresses", "variables", "result", "phrase"),
    [
        (True, {}, TIMEOUT, "192.0.2.1 port 60000, where rank 0 should be"),
        (False, {}, PARA, "no usable host_ip"),
        (True, {"HCCL_HOST_SOCKET_PORT_RANGE": "9-1"}, PARA, "HCCL_HOST_SOCKET_PORT_RANGE"),
        (True, {"HCCL_SOCKET_FAMILY": "v6"}, PARA, "HCCL_SOCKET_FAMILY"),
        (True, {"HCCL_IF_IP": "2001:db8::1"}, PARA, "net0 (192.0.2.2)"),
    ],
)
def test_a_table_that_leads_nowhere(hosts, tmp_path, has_addresses, variables, result, phrase):
    path = tables.save(tmp_path, tables.version_1([1, 1], host_ips=hosts.addresses * has_addresses))
    variables = {"HCCL_SOCKET_IFNAME": "net", "HCCL_CONNECT_TIMEOUT": "1", **variables}
    assert_error(
        fresh(alone_with_a_table, path, 1, prefix=hosts.prefix(1), **variables), result, phrase
    )


def broadcast_slowly():
    with hccl4py.init() as world, hccl4py.init() as comm:
        comm._set_timeout(2)
        x = np.full(12 * MIB, comm.rank == 0)
        start = time.monotonic()
        comm.broadcast(x)
        world.barrier()
        return bool(x.all()), time.monotonic() - start > 2


def test_the_timeout_does_not_fire_while_data_flows(hosts):
    shape = [*hosts.prefix(0), "tc", "qdisc"]
    output_of(*shape, *"add dev net0 root tbf rate 25mbit burst 64kb latency 50ms".split())  # noqa: SIM905
    try:
        assert spread_results(hosts, (0, 1), broadcast_slowly) == [(True, True)] * 2
    finally:
        output_of(*shape, "del", "dev", "net0", "root")


def exchange_and_fail():
    with hccl4py.init() as comm:
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        receiving = comm.recv(np.zeros(MIB), before, async_op=True)
        sending = comm.send(np.full(MIB, float(comm.rank)), after, async_op=True)
        total = comm.all_reduce(np.ones(MIB))
        sending.wait()
        assert (set(receiving.wait()), set(total)) == ({before}, {comm.size})
        if comm.rank == 0:
            return comm.local_rank, comm.ranks, None
        return comm.local_rank, comm.ranks, failure_of(comm.barrier).peers


def test_lanes_places_and_the_ranks_at_fault_across_machines(hosts):
    assert spread_results(hosts, (0, 1, 1), exchange_and_fail) == [
        (0, (0, 1, 2), None),
        (0, (0, 1, 2), (0,)),
        (1, (0, 1, 2), (0,)),
    ]
