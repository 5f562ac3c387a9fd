"""What becomes of unfinished calls and callbacks when a program ends."""

import pytest

from harness import COMMAND, NEVER, run


def run_ranks(tmp_path, text, size=2, **variables):
    path = tmp_path / "script.py"
    path.write_text(f"import atexit, sys, time, numpy as np, hccl4py\n{text}")
    return run(*COMMAND, "run", "-n", size, path, **NEVER, **variables)


def test_exit_handlers_may_use_a_communicator_whenever_they_were_registered(tmp_path):
    done = run_ranks(
        tmp_path,
        """
atexit.register(lambda: print("before", comm.all_reduce(1)))
comm = hccl4py.init()
x = np.ones(1)
atexit.register(lambda: print("after", comm.all_reduce(x, async_op=True).future().result()))
half = comm.split(0)
""",
    )
    assert sorted(done.stdout.splitlines()) == ["after [2.]"] * 2 + ["before 2"] * 2


@pytest.mark.parametrize("ending", ["pass", "sys.exit()", "with comm: sys.exit(0)"])
def test_a_clean_exit_delivers_unfinished_sends_for_as_long_as_they_make_progress(tmp_path, ending):
    done = run_ranks(
        tmp_path,
        f"""
comm = hccl4py.init()
if comm.rank == 0:
    for step in range(10):
        comm.send(np.array([step]), 1, async_op=True)
    {ending}
else:
    print([(time.sleep(0.25), int(comm.recv(np.array([0]), 0)[0]))[1] for _ in range(10)])
""",
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{list(range(10))}\n", "")


def test_a_send_that_is_dropped_at_exit_is_reported_on_both_sides(tmp_path):
    done = run_ranks(
        tmp_path,
        """
with hccl4py.init() as comm:
    if comm.rank == 0:
        comm.send(np.ones(4), 1, async_op=True)
        sys.exit(0)
    comm.barrier()
""",
    )
    assert done.returncode == 1
    assert "rank 0 left its communicator without waiting for a call" in done.stderr
    assert "rank 0 left first" in done.stderr


@pytest.mark.parametrize("ending", ["pass", "comm.close()"])
def test_leaving_waits_for_callbacks_and_the_calls_that_they_make(tmp_path, ending):
    done = run_ranks(
        tmp_path,
        f"""
comm = hccl4py.init()
if comm.rank == 0:
    reply = lambda future: (time.sleep(0.2), comm.send(future.result() + 1, 1, async_op=True))
    future = comm.recv(np.zeros(1), 1, async_op=True).future()
    future.add_done_callback(reply)
    future.result()
    {ending}
else:
    time.sleep(0.2)
    comm.send(np.ones(1), 0)
    print(comm.recv(np.zeros(1), 0))
""",
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "[2.]\n", "")


def test_neither_a_blocked_callback_nor_a_busy_daemon_thread_keeps_a_program_alive(tmp_path):
    done = run_ranks(
        tmp_path,
        """
import contextlib, threading
comm = hccl4py.init()
def block(_):
    with contextlib.suppress(hccl4py.HcclError):
        comm.recv(np.zeros(1), 1 - comm.rank)
def churn():
    with contextlib.suppress(hccl4py.HcclError):
        for _ in range(10**7):
            comm.all_reduce(np.ones(1 << 19))
time.sleep(0.2 * comm.rank)
comm.barrier(async_op=True).future().add_done_callback(block if comm.rank == 0 else id)
threading.Thread(target=churn, daemon=True).start()
time.sleep(0.5)
""",
    )
    assert done.returncode == 0


@pytest.mark.parametrize("chip", ["", "a3"])
@pytest.mark.parametrize("ending", ["pass", "with comm: sys.exit(0)"])
def test_a_clean_exit_waits_for_a_slow_peer_and_drops_only_a_receive(tmp_path, ending, chip):
    done = run_ranks(
        tmp_path,
        f"""
comm = hccl4py.init()
if comm.rank == 0:
    comm.send(np.array([7]), 1, async_op=True)
    comm.all_gather(np.array([5]), async_op=True)
    comm.recv(np.array([0]), 1, async_op=True).future()
    {ending}
else:
    time.sleep(3)
    print(comm.recv(np.array([0]), 0), comm.all_gather(np.array([6])))
    while not hccl4py.get_comm_async_error(comm.handle):
        time.sleep(0.05)
""",
        HCCL4PY_CHIP=chip,
    )
    assert (done.returncode, done.stdout) == (0, "[7] [5 6]\n")
    assert "rank 0 left its communicator without waiting for a call that is now" in done.stderr


def test_an_earlier_error_at_the_prompt_does_not_cost_a_send(tmp_path):
    done = run_ranks(
        tmp_path,
        """
import os, subprocess
if os.environ["RANK"] == "0":
    keys = "import hccl4py; comm = hccl4py.init()\\ntypo\\n_ = comm.send(b'x', 1, async_op=True)\\n"
    subprocess.run([sys.executable, "-i"], input=keys, text=True)
else:
    comm = hccl4py.init()
    time.sleep(3)
    print(comm.recv(bytearray(1), 0))
""",
    )
    assert "NameError" in done.stderr
    assert (done.returncode, done.stdout) == (0, "bytearray(b'x')\n")


def test_ranks_that_leave_do_not_wait_for_one_another_for_ever(tmp_path):
    done = run_ranks(
        tmp_path,
        """
comm = hccl4py.init()
comms = [comm.split(0), comm.split(0)]
comm.send(np.ones(9), 1 - comm.rank, async_op=True)
comms[comm.rank].barrier(async_op=True)
""",
    )
    assert done.returncode == 0
    assert done.stderr.count("left its communicator without waiting") == 4


def test_a_program_that_fails_does_not_wait_for_its_peers(tmp_path):
    done = run_ranks(
        tmp_path,
        """
comm = hccl4py.init()
if comm.rank == 0:
    comm.barrier(async_op=True)
    raise KeyError
time.sleep(1000)
""",
    )
    assert done.returncode == 1
    assert "a call that is now dropped" in done.stderr


@pytest.mark.parametrize(
    "program",
    [
        "comm = hccl4py.init(); gather(comm)",
        "gather(hccl4py.init())",
        "with hccl4py.init() as comm: gather(comm); sys.exit(0)",
    ],
)
def test_a_callback_that_is_running_at_exit_is_finished(tmp_path, program):
    done = run_ranks(
        tmp_path,
        f"""
def save(future):
    time.sleep(2.5)
    print("saved", future.result())
def gather(comm):
    if comm.rank == 0:
        work = comm.gather(np.ones(1), async_op=True)
        work.future().add_done_callback(save)
        comm.send(b"go", 1)
        work.wait()
    else:
        comm.recv(bytearray(2), 0)
        comm.gather(np.ones(1))
{program}
""",
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "saved [1. 1.]\n", "")


@pytest.mark.parametrize(
    ("timeout", "ending", "words"),
    [(None, "raise KeyError", "failed while a callback"), (1, "pass", "timed out (timeout=1 s)")],
)
def test_a_stuck_callback_outlasts_neither_a_failure_nor_the_timeout(
    tmp_path, timeout, ending, words
):
    done = run_ranks(
        tmp_path,
        f"""
import threading
comm = hccl4py.init(timeout=60)
other = comm.split(0)
comm._set_timeout({timeout})
if comm.rank == 0:
    other.recv(np.zeros(1), 1, async_op=True)
    comm.barrier(async_op=True).future().add_done_callback(lambda _: threading.Event().wait())
    comm.send(b"go", 1)
    time.sleep(0.5)
    {ending}
else:
    comm.recv(bytearray(2), 0)
    comm.barrier()
    while not hccl4py.get_comm_async_error(other.handle):
        time.sleep(0.05)
""",
    )
    assert words in done.stderr
