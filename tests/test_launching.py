"""hccl4py run, spawn(), and init() under each launcher."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

import hccl4py
import tables
from harness import (
    COMMAND,
    PARA,
    REMOTE,
    ROOT,
    TIMEOUT,
    Child,
    assert_error,
    eventually,
    failure_of,
    fresh,
    in_threads,
    is_alive,
    job,
    output_of,
    run,
)
from hccl4py import _backend

SUM_TWICE = """
import os, hccl4py
for _ in range(2):
    with hccl4py.init() as comm:
        line = f"{comm.rank} {comm.size} {comm.device} {comm.all_reduce(comm.rank)}\\n"
os.write(1, line.encode())
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        path = tmp_path / "my script.py"
        path.write_text(textwrap.dedent(text))
        return path

    return write


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_run_sets_the_variables_and_passes_arguments_and_input(script, tmp_path):
    path = script("""
        import os, sys
        values = (os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        print(*values, sys.argv[1:], repr(sys.stdin.read()), end="")
    """)
    arguments = ["-n", "$(x) y", "--tag", "-m"]
    expected = [f"[0] 0 2 0 {arguments} 'in'", f"[1] 1 2 1 {arguments} ''"]
    for flags in (["-n", 2, "--tag", path], ["--tag", "-n", 2, "-m", path.stem]):
        text = output_of(*COMMAND, "run", *flags, *arguments, stdin="in", cwd=tmp_path)
        assert sorted(text.splitlines()) == expected


def test_rank_0_can_ask_a_question_on_a_terminal(script):
    path = script("print(input('name? ').upper())")
    ours, theirs = os.openpty()
    command = ["setsid", "--wait", "--ctty", *COMMAND, "run", "-n", "1", path]
    with (
        open(ours, "wb", buffering=0) as keyboard,
        open(theirs) as terminal,
        subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE) as launcher,
    ):
        assert launcher.stdout.readline() == b"name? \n"
        keyboard.write(b"ada\n")
        assert launcher.stdout.read() == b"ADA\n"


def test_lines_stay_whole(script):
    path = script("""
        import os
        for _ in range(30):
            for _ in range(100):
                os.write(1, os.environ["RANK"].encode() * 999)
            os.write(1, b"\\n")
    """)
    assert sorted(output_of(*COMMAND, "run", "-n", 3, path).split()) == [
        digit * 99_900 for digit in "012" for _ in range(30)
    ]


@pytest.mark.parametrize(
    ("action", "status", "summary"),
    [
        (
            "atexit.register(time.sleep, 1); raise KeyError('the cause')",
            1,
            "rank 2 failed first: it exited with status 1: KeyError: 'the cause'",
        ),
        ("os.kill(os.getpid(), 9)", 137, "rank 2 failed first: it was killed by SIGKILL"),
        ("sys.exit(0)", 1, "rank 2 left first"),
        ("comm.close(); time.sleep(600)", 1, "rank 2 left first"),
        ("sys.exit(3)", 3, "rank 2 failed first: it exited with status 3"),
    ],
)
def test_the_summary_points_at_the_first_cause(script, action, status, summary):
    path = script(f"""
        import atexit, os, signal, sys, time, hccl4py
        with hccl4py.init() as comm:
            if comm.rank == 2:
                {action}
            if comm.rank == 3:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                time.sleep(600)
            comm.barrier()
    """)
    done = run(*COMMAND, "run", "-n", 4, "--grace", 1, path)
    assert done.returncode == status
    assert f"hccl4py run: {summary}" in done.stderr


@pytest.mark.parametrize(
    "reaction",
    [
        "raise RuntimeError('in other words') from error",
        "print('giving up', file=sys.stderr); sys.exit(1)",
    ],
)
def test_the_first_cause_does_not_depend_on_what_the_ranks_print(script, reaction):
    path = script(f"""
        import sys, time, hccl4py
        comm = hccl4py.init()
        if comm.rank == 1:
            comm.abort()
            time.sleep(1)
            raise KeyError("HcclResult=21 is only text here")
        try:
            comm.barrier()
        except hccl4py.HcclError as error:
            {reaction}
    """)
    done = run(*COMMAND, "run", "-n", 2, path)
    assert "hccl4py run: rank 1 failed first: it exited with status 1: KeyError" in done.stderr


def test_the_first_cause_of_ranks_that_run_the_program_as_a_child(script):
    path = script("""
        import subprocess, sys, time
        if not sys.argv[1:]:
            sys.exit(subprocess.call([sys.executable, __file__, "child"]))
        import hccl4py
        comm = hccl4py.init()
        if comm.rank == 1:
            comm.abort()
            time.sleep(1)
            raise KeyError("the cause")
        comm.barrier()
    """)
    assert (
        "rank 1 failed first: it exited with status 1: KeyError"
        in run(*COMMAND, "run", "-n", 2, path).stderr
    )


def test_the_summary_gives_the_rank_in_the_job_and_not_in_a_split(script):
    path = script("""
        import hccl4py
        with hccl4py.init() as comm, comm.split(comm.rank // 2) as half:
            if comm.rank != 3:
                half.barrier()
    """)
    assert "hccl4py run: rank 3 left first" in run(*COMMAND, "run", "-n", 4, path).stderr


def test_a_rank_that_exits_before_init_is_pointed_out(script):
    path = script("import os, hccl4py; os.environ['RANK'] == '1' or hccl4py.init(timeout=3)")
    errors = run(*COMMAND, "run", "-n", 2, path, HCCL4PY_STALL_WARNING="1").stderr
    assert "init has waited 1 s; missing: rank 1" in errors
    assert "exited with status 0: 1" in errors


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_orphan_outlives_the_launcher(script, number):
    path = script("""
        import os, subprocess, time
        helper = subprocess.Popen(["sh", "-c", "trap '' INT TERM; exec sleep 600"])
        print(os.getpid(), helper.pid)
        time.sleep(600)
    """)
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        [*COMMAND, "run", "-n", "2", path],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=default,
    ) as launcher:
        pids = [int(pid) for _ in range(2) for pid in launcher.stdout.readline().split()]
        launcher.send_signal(number)
        assert launcher.wait(60) == (-9 if number == signal.SIGKILL else 128 + number)
    eventually(lambda: not any(map(is_alive, pids)))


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
    with hccl4py.init() as first, hccl4py.init(timeout=60) as second:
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
    _backend.npus = lambda: npus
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

        eventually(lambda: connect(b""), 60)
        for junk in [b"", b"GET / HTTP/1.0\r\n\r\n", os.urandom(5000)] * 70:
            connect(junk)
        assert fresh(describe, RANK="1", **shared) == (1, 2, 1)
        assert first.result() == (0, 2, 0)


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({"RANK": "0"}, "WORLD_SIZE is not"),
        ({"WORLD_SIZE": "2"}, "RANK is not"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is '2'"),
        ({"RANK": "0", "WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({"RANK_ID": "0"}, "RANK_TABLE_FILE is not"),
        ({"RANK_TABLE_FILE": "t.json"}, "RANK_ID is not"),
        ({"PMI_RANK": "0"}, "PMI_SIZE is not"),
        ({"SLURM_STEP_ID": "0", "SLURM_PROCID": "0"}, "SLURM_NTASKS is not"),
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


def wait_in_vain():
    rank = os.environ["RANK"]
    return None if rank == "2" else failure_of(hccl4py.init, timeout=4 if rank == "1" else 100)


def test_init_says_who_did_not_come():
    with job(3, wait_in_vain) as ranks:
        for rank in ranks[:2]:
            error = rank.result()
            assert_error(error, TIMEOUT, "timeout=4 s", "missing: rank 2")
            assert error.peers == (2,)


def scaled_sum(comm, factor):
    return comm.rank, comm.all_reduce(np.array([comm.rank * factor])).tolist(), os.getpid()


def misbehave(comm, how):
    if comm.rank == 1:
        if how == "raise":
            raise KeyError("the cause")
        if how == "fail":
            pytest.fail("does not pickle")
        if how == "exit":
            sys.exit(0)
        if how == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)
    comm.barrier()


def test_spawn_returns_results_in_rank_order():
    found = hccl4py.spawn(scaled_sum, 3, 10)
    assert [each[:2] for each in found] == [(rank, [30]) for rank in range(3)]
    assert not any(is_alive(pid) for *_, pid in found)
    with pytest.raises(TypeError, match="top level"):
        hccl4py.spawn(lambda comm: 0, 2)
    with pytest.raises(ValueError, match="nranks"):
        hccl4py.spawn(scaled_sum, 0)


def test_spawn_raises_the_first_cause():
    with pytest.raises(KeyError, match="the cause") as raised:
        hccl4py.spawn(misbehave, 3, "raise")
    assert "on rank 1" in str(raised.value.__cause__)
    assert 'raise KeyError("the cause")' in str(raised.value.__cause__)
    with pytest.raises(RuntimeError, match="Failed: does not pickle"):
        hccl4py.spawn(misbehave, 2, "fail")
    with pytest.raises(RuntimeError, match=r"rank 1 called sys.exit\(0\)"):
        hccl4py.spawn(misbehave, 2, "exit")
    assert_error(
        failure_of(hccl4py.spawn, misbehave, 3, "die"), REMOTE, "rank 1 was killed by SIGKILL"
    )
    error = failure_of(hccl4py.spawn, misbehave, 2, "hang", timeout=6)
    assert isinstance(error, TimeoutError)
    assert_error(error, TIMEOUT, "timeout=6 s", "time.sleep(600)", "comm.barrier()")


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        ("data_parallel", ""),
        ("mixture_of_experts", ""),
        ("mixture_of_experts", "a2"),
        ("conjugate_gradient", "a3"),
    ],
)
def test_the_examples(name, chip):
    assert " match " in output_of(
        *COMMAND, "run", "-n", 3, Path(ROOT, "examples", f"{name}.py"), HCCL4PY_CHIP=chip
    )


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
