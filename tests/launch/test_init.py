"""init() under each launcher."""

import contextlib
import os
import resource
import signal
import socket
import sys

import numpy as np
import pytest

import hccl4py
import tables
from codes import PARA, TIMEOUT
from harness import (
    COMMAND,
    PATIENCE,
    Child,
    assert_error,
    eventually,
    failure_of,
    fresh,
    in_threads,
    job,
    listen,
    output_of,
    run,
    tell,
)
from hccl4py import _backend, _devices

SUM_TWICE = """
import os, hccl4py
for _ in range(2):
    with hccl4py.init() as comm:
        line = f"{comm.rank} {comm.size} {comm.device} {comm.all_reduce(comm.rank)}\\n"
os.write(1, line.encode())
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


LAUNCHERS = {
    "hccl4py": "{python} -m hccl4py run -n 3",
    "torchrun": "{python} -m torch.distributed.run --nproc-per-node 3 --master-addr 127.0.0.1 "
    "--master-port {port}",
    "open mpi": "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo "
    "-n 3 {python}",
    "mpich": "mpirun.mpich -launcher fork -hosts 127.0.0.1 -n 3 {python}",
}


def command_of(launcher):
    values = {"python": sys.executable, "port": free_port()}
    return [word.format(**values) for word in LAUNCHERS[launcher].split()]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_jobs_at_once_under_a_real_launcher(script, launcher, tmp_path_factory):
    path = script(SUM_TWICE)
    # Two Open MPI launchers can race for one session directory.
    directories = [str(tmp_path_factory.mktemp("job")) for _ in range(2)]
    for text in in_threads(
        2, lambda index: output_of(*command_of(launcher), path, TMPDIR=directories[index])
    ):
        assert sorted(text.splitlines()) == [f"{rank} 3 {rank} 3" for rank in range(3)]


def describe():
    with hccl4py.init() as first, hccl4py.init(timeout=PATIENCE) as second:
        assert first.all_reduce(np.ones(1, np.float32)) == second.all_reduce(1) == first.size
        return second.rank, second.size, second.device


def describe_all(environments):
    with contextlib.ExitStack() as stack:
        children = [
            stack.enter_context(Child(describe, **{k: str(v) for k, v in each.items()}))
            for each in environments
        ]
        return [child.result() for child in children]


def test_slurm_counts_inside_a_step_only():
    batch = {"SLURM_JOB_ID": os.getpid(), "SLURM_NTASKS": 2, "SLURM_PROCID": 0}
    assert describe_all([batch, {**batch, "SLURM_STEP_ID": 4294967290}]) == [(0, 1, 0)] * 2
    step = [
        {**batch, "SLURM_STEP_ID": 0, "SLURM_PROCID": rank, "SLURM_LOCALID": rank + 7}
        for rank in range(2)
    ]
    assert describe_all(step) == [(0, 2, 7), (1, 2, 0)]


@pytest.mark.parametrize("chip", ["", "a2"])
def test_a_rank_table_in_the_environment(tmp_path, chip):
    table = tables.version_1([2])
    table["server_list"][0]["device"][1]["device_id"] = "5"
    shared = {"RANK_TABLE_FILE": tables.save(tmp_path, table), "HCCL4PY_CHIP": chip}
    assert describe_all([{**shared, "RANK_ID": rank} for rank in range(2)]) == [
        (0, 2, 0),
        (1, 2, 5),
    ]


def device_in_a_container(npus):
    _devices.npus = lambda: npus
    return describe()[2]


@pytest.mark.parametrize(("visible", "device"), [("", 1), ("1,2", 0)])
def test_a_tables_physical_device_is_renumbered(tmp_path, visible, device):
    table = tables.version_1([1])
    table["server_list"][0]["device"][0]["device_id"] = "2"
    variables = {"RANK_TABLE_FILE": str(tables.save(tmp_path, table)), "RANK_ID": "0"}
    assert (
        fresh(device_in_a_container, [1, 2, 5], ASCEND_RT_VISIBLE_DEVICES=visible, **variables)
        == device
    )


NODES = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", {"LOCAL_WORLD_SIZE": 1}),
    "open mpi": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        {"OMPI_COMM_WORLD_LOCAL_SIZE": 1},
    ),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", {"MPI_LOCALNRANKS": 1}),
    "slurm": (
        "SLURM_PROCID",
        "SLURM_NTASKS",
        "SLURM_LOCALID",
        {"SLURM_STEP_ID": 1, "SLURM_NNODES": 2},
    ),
}


@pytest.mark.parametrize("launcher", NODES)
def test_several_nodes_on_cann_get_the_root_info_over_tcp(launcher):
    rank_name, size_name, local_name, others = NODES[launcher]
    shared = {
        size_name: 2,
        **others,
        "HCCL4PY_BACKEND": "cann",
        "ASCEND_HOME_PATH": _backend.SDK_PATH,
        "HCCL4PY_CHIP": "a2",
    }
    ranks = [{**shared, rank_name: rank, local_name: 2 * rank} for rank in range(2)]
    assert_error(
        fresh(failure_of, hccl4py.init, **{k: str(v) for k, v in ranks[1].items()}),
        PARA,
        "MASTER_ADDR",
    )
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port() - 1}
    assert describe_all([{**rank, **master} for rank in ranks]) == [(0, 2, 0), (1, 2, 2)]


def test_strays_do_not_disturb_the_delivery():
    port = free_port()
    shared = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "1",
        "MASTER_ADDR": "localhost",
        "HCCL4PY_PORT": str(port),
    }
    with Child(describe, RANK="0", **shared) as first, contextlib.ExitStack() as strays:

        def connect(junk):
            with contextlib.suppress(ConnectionError):
                strays.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(junk)
                return True

        eventually(lambda: connect(b""))
        for junk in [b"", b"GET / HTTP/1.0\r\n\r\n", os.urandom(5000)] * 70:
            connect(junk)
        assert fresh(describe, RANK="1", **shared) == (1, 2, 1)
        assert first.result() == (0, 2, 0)


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({"RANK": "1"}, "WORLD_SIZE is not"),
        ({"WORLD_SIZE": "2"}, "RANK is not"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is '2'"),
        ({"RANK": "0", "WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({"RANK_ID": "1"}, "RANK_TABLE_FILE is not"),
        ({"PMI_RANK": "1"}, "PMI_SIZE is not"),
        ({"PALS_RANKID": "1"}, "PMI_SIZE or WORLD_SIZE is not"),
        ({"SLURM_STEP_ID": "0", "SLURM_PROCID": "1"}, "SLURM_NTASKS is not"),
        ({"MS_ROLE": "MS_SCHED", "MS_WORKER_NUM": "2"}, "msrun's scheduler"),
        ({"MS_ROLE": "MS_SCHED", "RANK_ID": "0", "RANK_SIZE": "2"}, "msrun's scheduler"),
        (
            {"RANK": "0", "WORLD_SIZE": "1", "PMI_RANK": "1", "PMI_SIZE": "2"},
            "RANK=0 and WORLD_SIZE=1, but PMI_RANK=1 and PMI_SIZE=2",
        ),
        (
            {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"},
            "HCCL4PY_PORT",
        ),
    ],
)
def test_a_half_set_environment_names_the_variable(monkeypatch, variables, phrase):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert_error(failure_of(hccl4py.init), PARA, phrase)


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({"RANK_ID": "0", "RANK_SIZE": "1", "DEVICE_ID": "0"}, ""),
        ({"WORLD_SIZE": "1", "RANK": "", "LOCAL_RANK": "-1"}, ""),
        ({"RANK": "0"}, "RANK=0 is set but WORLD_SIZE is not"),
        ({"RANK_TABLE_FILE": "t.json", "RANK_SIZE": "8"}, "RANK_ID is not"),
        ({"LOCAL_RANK": "1"}, "LOCAL_RANK=1 is set"),
        ({"PMIX_RANK": "0"}, "PMIX_RANK=0 is set"),
    ],
)
def test_a_job_of_one_is_silent_only_if_nothing_suggests_more(
    monkeypatch, capsys, variables, warning
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert describe()[:2] == (0, 1)
    printed = capsys.readouterr().err
    assert warning in printed
    assert bool(printed) == bool(warning)


@pytest.mark.parametrize(
    ("rank", "size", "local_rank"),
    [
        ("MS_NODE_ID", "MS_WORKER_NUM", ""),
        ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID"),
        ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
        ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK"),
        ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_RANK"),
        ("RANK_ID", "RANK_SIZE", "DEVICE_ID"),
    ],
)
def test_launchers_that_are_known_only_by_their_variables(rank, size, local_rank):
    shared = {size: 2, "HCCL4PY_JOB_ID": os.urandom(8).hex()}
    found = describe_all([{**shared, rank: i, local_rank or "UNUSED": i + 3} for i in range(2)])
    assert found == [(i, 2, i + 3 * bool(local_rank)) for i in range(2)]


@pytest.mark.parametrize(
    "outer",
    [
        {"RANK": "0", "WORLD_SIZE": "1"},
        {"RANK": "0", "WORLD_SIZE": "3", "MASTER_PORT": "23456", "LOCAL_WORLD_SIZE": "3"},
        {"RANK_TABLE_FILE": "t.json", "RANK_ID": "0"},
        {"SLURM_STEPID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "3", "SLURM_NNODES": "3"},
        {"RANK_TABLE_FILE": "t.json", "WORLD_SIZE": "8"},
        {"RANK_ID": "0", "RANK_SIZE": "8"},
    ],
    ids=str,
)
def test_the_inner_launcher_counts(script, outer):
    text = output_of(*command_of("mpich"), script(SUM_TWICE), **outer)
    assert sorted(text.splitlines()) == [f"{rank} 3 {rank} 3" for rank in range(3)]


def test_a_scripts_own_defaults_are_pointed_out(script):
    path = script(f"import os; os.environ.update(RANK='0', WORLD_SIZE='1'){SUM_TWICE}")
    done = run(*command_of("mpich"), path)
    assert done.stderr.count("RANK=0 and WORLD_SIZE=1 were set after PMI_RANK=") == 6
    inner = run(*COMMAND, "run", "-n", 1, script(SUM_TWICE), PMI_RANK="1", PMI_SIZE="2")
    assert (inner.stdout, inner.stderr) == ("0 1 0 0\n", "")


def test_a_rank_that_sees_only_its_own_npu_uses_it():
    shared = {"WORLD_SIZE": 2, "HCCL4PY_CHIP": "a2", "HCCL4PY_JOB_ID": os.urandom(8).hex()}
    ranks = [
        {**shared, "RANK": i, "LOCAL_RANK": i, "ASCEND_RT_VISIBLE_DEVICES": 4 + i} for i in (0, 1)
    ]
    assert describe_all(ranks) == [(0, 2, 0), (1, 2, 0)]


def try_until_met(failures):
    for _ in range(failures):
        assert_error(failure_of(hccl4py.init, timeout=0.05), TIMEOUT)
    tell()
    listen()
    return describe()


def test_ranks_meet_however_often_each_has_tried():
    shared = {"WORLD_SIZE": "3", "HCCL4PY_JOB_ID": os.urandom(8).hex()}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, failures in enumerate((2, 0, 3)):
            ranks.append(
                stack.enter_context(Child(try_until_met, failures, RANK=str(rank), **shared))
            )
            ranks[-1].hear()
        [rank.say() for rank in ranks]
        assert [rank.result()[:2] for rank in ranks] == [(rank, 3) for rank in range(3)]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_others_wait_for_a_rank_0_that_is_started_again(number, capfd):
    shared = {"WORLD_SIZE": "3", "HCCL4PY_JOB_ID": os.urandom(8).hex()}
    with contextlib.ExitStack() as stack:

        def start(rank, **more):
            return stack.enter_context(Child(describe, RANK=str(rank), **shared, **more))

        first, second = start(0, HCCL4PY_STALL_WARNING="1"), start(1)
        eventually(lambda: "missing: rank 2" in capfd.readouterr().err)
        first.signal(number)
        first.process.wait(PATIENCE)
        ranks = start(0), second, start(2)
        assert [rank.result()[:2] for rank in ranks] == [(rank, 3) for rank in range(3)]


def init_with_few_descriptors():
    failure_of(hccl4py.init, timeout=0.05)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    used = len(os.listdir("/proc/self/fd"))
    for spare in (0, 1, 2, 3, 50):
        resource.setrlimit(resource.RLIMIT_NOFILE, (used + spare, most))
        error = failure_of(hccl4py.init, timeout=0.05)
    return error


def test_a_failed_init_of_rank_0_leaves_no_server():
    place = {"RANK": "0", "WORLD_SIZE": "2", "HCCL4PY_JOB_ID": os.urandom(8).hex()}
    assert_error(fresh(init_with_few_descriptors, **place), TIMEOUT, "missing: rank 1")


def test_a_daemon_thread_in_init_does_not_spoil_the_exit():
    program = """
import sys, threading, time, hccl4py
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)
sys.modules["slow"] = Slow()
threading.Thread(target=hccl4py.init, daemon=True).start()
time.sleep(1)
"""
    place = {"RANK": "0", "WORLD_SIZE": "2", "HCCL4PY_JOB_ID": os.urandom(8).hex()}
    assert run(sys.executable, "-c", program, **place).returncode == 0


def test_every_rank_learns_why_rank_0_has_no_root_info():
    with job(2, failure_of, hccl4py.init, HCCL_SOCKET_IFNAME="nowhere0") as ranks:
        for rank in ranks:
            assert_error(rank.result(), PARA, "HCCL_SOCKET_IFNAME")


def interrupt_init():
    def alarm(*_):
        raise TimeoutError("the program's own")

    hccl4py.backend()
    from hccl4py._bootstrap import world  # noqa: F401

    signal.signal(signal.SIGALRM, alarm)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(TimeoutError, match="the program's own"):
        hccl4py.init()


@pytest.mark.parametrize("rank", ["0", "1"])
def test_a_signal_handlers_exception_ends_init_as_itself(rank):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if rank == "1" else free_port()
        place = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
        fresh(interrupt_init, RANK=rank, HCCL4PY_PORT=str(port), **place)


@pytest.mark.parametrize(
    "address", ["tcp://node0", "node0:29500", "node[1-4]", "10.0.0.256", "224.0.0.1", "a b"]
)
def test_an_address_that_can_never_work_is_refused(monkeypatch, address):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": address}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MASTER_PORT", "29500")
    assert_error(
        failure_of(hccl4py.init), PARA, f"MASTER_ADDR is {address!r}", "RANK=1 and WORLD_SIZE=2"
    )


def wait_in_vain(timeouts):
    hccl4py.backend()
    tell()
    listen()
    return failure_of(hccl4py.init, timeout=timeouts[int(os.environ["RANK"])])


def test_init_says_who_did_not_come():
    with job(3, wait_in_vain, (PATIENCE, 4)) as ranks:
        [rank.hear() for rank in ranks]
        [rank.say() for rank in ranks[:2]]
        for rank in ranks[:2]:
            error = rank.result()
            assert_error(error, TIMEOUT, "timeout=4 s", "missing: rank 2", "and WORLD_SIZE=3")
            assert error.peers == (2,)


@pytest.mark.parametrize(
    ("places", "phrase"),
    [
        ([(0, 2), (1, 3)], "disagree on their number"),
        ([(0, 3), (1, 3), (1, 3)], "two processes are rank 1"),
    ],
)
def test_init_refuses_ranks_that_disagree(places, phrase):
    identity = os.urandom(8).hex()

    def join(index):
        rank, size = map(str, places[index])
        return fresh(failure_of, hccl4py.init, RANK=rank, WORLD_SIZE=size, HCCL4PY_JOB_ID=identity)

    for error in in_threads(len(places), join):
        assert_error(error, PARA, phrase)


def test_init_names_a_taken_port_and_waits_for_an_initialising_table(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        place = {
            "RANK": "0",
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "1",
            "MASTER_ADDR": "127.0.0.1",
        }
        assert_error(
            fresh(failure_of, hccl4py.init, HCCL4PY_PORT=port, **place), PARA, port, "taken"
        )
    monkeypatch.setenv("RANK_TABLE_FILE", str(tables.save(tmp_path, {"status": "initializing"})))
    monkeypatch.setenv("RANK_ID", "1")
    assert_error(failure_of(hccl4py.init, timeout=0.3), TIMEOUT, "initialising")
    tables.save(tmp_path, tables.version_1([1]))
    assert_error(failure_of(hccl4py.init), PARA, "(RANK_ID) is 1")


@pytest.mark.parametrize(
    ("variable", "timeout", "fires"),
    [("1", 500, "HCCL_CONNECT_TIMEOUT=1 s"), ("500", 1, "timeout=1 s")],
)
def test_the_shorter_of_an_inits_two_limits_fires(variable, timeout, fires, monkeypatch):
    job_id = os.urandom(8).hex()
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "HCCL4PY_JOB_ID": job_id}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HCCL_CONNECT_TIMEOUT", variable)
    assert_error(failure_of(hccl4py.init, timeout=timeout), TIMEOUT, fires)
