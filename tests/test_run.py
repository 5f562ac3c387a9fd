"""hccl4py run."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from harness import COMMAND, ROOT, eventually, is_alive, output_of, run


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
