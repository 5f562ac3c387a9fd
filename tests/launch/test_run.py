"""hccl4py run."""

import contextlib
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from harness import COMMAND, PATIENCE, ROOT, eventually, is_alive, output_of, run, state_of
from hccl4py import _core
from hccl4py._launch import processes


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
        assert launcher.stdout.read(6) == b"name? "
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


def test_the_first_cause_may_be_slower_to_exit_than_a_rank_that_aborts(script):
    """As torch_npu's watchdog aborts one."""
    path = script("""
        import atexit, os, time
        first = os.environ["RANK"] == "1"
        if first:
            atexit.register(lambda: (open("left", "w").close(), time.sleep(0.5)))
        import hccl4py
        if first:
            raise KeyError("the cause")
        while not os.path.exists("left"):
            time.sleep(0.01)
        os.abort()
    """)
    done = run(*COMMAND, "run", "-n", 2, path, cwd=path.parent)
    assert "rank 1 failed first: it exited with status 1: KeyError" in done.stderr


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
    path = script("""
        import os, pathlib, time, hccl4py
        note = pathlib.Path(__file__ + ".exited")
        if os.environ["RANK"] == "1":
            note.touch()
            os._exit(0)
        while not note.exists():
            time.sleep(0.01)
        hccl4py.init(timeout=3)
    """)
    errors = run(*COMMAND, "run", "-n", 2, path, HCCL4PY_STALL_WARNING="1").stderr
    assert "; missing: rank 1 (the rank and size came from RANK=0 and WORLD_SIZE=2)" in errors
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
        assert launcher.wait(PATIENCE) == (-9 if number == signal.SIGKILL else 128 + number)
    eventually(lambda: not any(map(is_alive, pids)))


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


@contextlib.contextmanager
def launched(path, *flags, **options):
    """Give the launcher of two ranks, and the ranks' pids, which each has printed."""
    command = [*COMMAND, "run", "-n", "2", *flags, path]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: (signal.signal(signal.SIGINT, signal.SIG_DFL), os.setpgrp()),
        **options,
    ) as launcher:
        try:
            yield launcher, [int(launcher.stdout.readline()) for _ in range(2)]
        finally:
            launcher.kill()


SLOW_TO_END = """
    import os, signal, time
    def save(*_):
        time.sleep(2.5 if os.environ["RANK"] == "0" else 600)
        print("saved")
        os._exit(0)
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGUSR1, lambda *_: print("passed on"))
    print(os.getpid())
    time.sleep(600)
"""


def test_ranks_get_time_to_save_and_another_ctrl_c_kills_them(script):
    with launched(script(SLOW_TO_END), "--grace", "600") as (launcher, _):
        launcher.send_signal(signal.SIGUSR1)
        assert [launcher.stdout.readline() for _ in range(2)] == ["passed on\n"] * 2
        launcher.terminate()
        assert launcher.stdout.readline() == "saved\n"
        assert "waiting up to 600 s (--grace) for rank" in launcher.stderr.readline()
        launcher.send_signal(signal.SIGINT)
        assert "1, which SIGTERM had not ended before Ctrl-C" in launcher.stderr.read()
        assert launcher.wait() == 128 + signal.SIGTERM


def test_the_launcher_says_when_it_kills(script):
    with launched(script(SLOW_TO_END), "--grace", "0.1") as (launcher, _):
        launcher.terminate()
        assert "1, which SIGTERM had not ended within 0.1 s (--grace)" in launcher.stderr.read()


def test_ctrl_z_stops_the_ranks_too(script):
    with launched(script(SLOW_TO_END)) as (launcher, pids):
        for number, state in ((signal.SIGTSTP, "T"), (signal.SIGCONT, "S")):
            launcher.send_signal(number)
            eventually(
                lambda state=state: {state_of(pid) for pid in (launcher.pid, *pids)} == {state}
            )


def test_a_reader_that_stalls_or_leaves_does_not_keep_the_job(script):
    path = script("""
        import os, hccl4py
        print(os.getpid())
        hccl4py.init().barrier()
        while True:
            print("0" * 1000)
    """)
    with launched(path) as (launcher, _):
        launcher.stdout.read(100_000)
        launcher.terminate()
        assert launcher.wait(PATIENCE) == 128 + signal.SIGTERM
    with launched(path) as (launcher, _):
        launcher.stdout.close()
        assert launcher.wait(PATIENCE) == 128 + signal.SIGPIPE


def test_a_password_is_read_from_the_terminal_without_echo(script):
    path = script("import getpass, readline; print(getpass.getpass('word? ').upper())")
    ours, theirs = os.openpty()
    command = ["setsid", "--wait", "--ctty", *COMMAND, "run", "-n", "1", path]
    with (
        open(ours, "r+b", buffering=0) as keyboard,
        open(theirs) as terminal,
        subprocess.Popen(
            command, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as launcher,
    ):
        assert launcher.stdout.read(6) == b"word? "
        keyboard.write(b"sesame\n")
        assert b"SESAME" in launcher.stdout.read().split()
        os.set_blocking(ours, False)
        assert keyboard.read() is None


@pytest.mark.parametrize(("millicores", "threads"), [(0, "8"), (4500, "2"), (500, "1")])
def test_the_threads_of_a_rank_follow_the_cpu_quota(monkeypatch, millicores, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(_core, "cpu_quota_millicores", lambda: millicores)
    assert processes.rank_environments(2)[0]["OMP_NUM_THREADS"] == threads


def test_chip_rehearses_even_where_cann_is_installed(script, tmp_path):
    path = script("import hccl4py; print(hccl4py.acl.soc_name())")
    variables = {"HCCL4PY_BACKEND": "", "ASCEND_HOME_PATH": str(tmp_path)}
    assert output_of(*COMMAND, "run", "-n", 1, "--chip", "A2", path, **variables) == "Ascend910B3\n"


def test_a_job_in_the_background_leaves_the_keyboard_to_the_shell(script):
    path = script("import os; print('ready'); print(input().upper())")
    shell = f"""
        set -m
        {shlex.join([*COMMAND, "run", "-n", "1", str(path)])} &
        read -r first; sleep 0.5; read -r second; echo "the shell got $second"
        fg >/dev/null
    """
    ours, theirs = os.openpty()
    command = ["setsid", "--wait", "--ctty", "bash", "-c", shell]
    with (
        open(ours, "wb", buffering=0) as keyboard,
        open(theirs) as terminal,
        subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, stderr=terminal) as bash,
    ):
        assert bash.stdout.readline() == b"ready\n"
        keyboard.write(b"one\ntwo\nthree\n")
        assert bash.stdout.read() == b"the shell got two\nTHREE\n"
