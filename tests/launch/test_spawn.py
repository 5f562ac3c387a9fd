"""spawn()."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import hccl4py
from codes import REMOTE, TIMEOUT
from harness import assert_error, failure_of, is_alive, output_of, run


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
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cloudpickle", None)
        with pytest.raises(TypeError, match=r"pip install cloudpickle.*top level"):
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


def test_a_timeout_says_where_the_ranks_are():
    start = time.monotonic()
    hccl4py.spawn(scaled_sum, 2, 1)
    seconds = 2 + round(4 * (time.monotonic() - start))  # Ample for the ranks to start.
    error = failure_of(hccl4py.spawn, misbehave, 2, "hang", timeout=seconds)
    assert isinstance(error, TimeoutError)
    assert_error(error, TIMEOUT, f"timeout={seconds} s", "time.sleep(600)", "comm.barrier()")


CELL = """
import hccl4py
from dataclasses import dataclass

@dataclass
class Total:
    value: int

scale = 10
def work(comm):
    import readline
    return Total(comm.all_reduce(scale))

print(hccl4py.spawn(work, 2) == [Total(20)] * 2)
"""


def test_a_function_with_no_module_works_or_says_what_to_do():
    assert output_of(sys.executable, "-", stdin=CELL) == "True\n"
    errors = run(
        sys.executable, "-c", f"import sys; sys.modules['cloudpickle'] = None{CELL}"
    ).stderr
    assert "TypeError: work is defined in a notebook or at a prompt" in errors
    assert "pip install cloudpickle" in errors


def test_a_function_that_the_ranks_cannot_see_is_explained(script):
    path = script("""
        import hccl4py
        if __name__ == "__main__":
            def work(comm): pass
            hccl4py.spawn(work, 2)
    """)
    assert "outside `if __name__" in run(sys.executable, path).stderr


def test_a_rank_may_touch_the_terminal(script):
    path = script("""
        import termios, hccl4py
        def work(comm):
            termios.tcsetattr(2, termios.TCSANOW, termios.tcgetattr(2))
        if __name__ == "__main__":
            hccl4py.spawn(work, 2, timeout=100)
    """)
    ours, theirs = os.openpty()
    with open(ours), open(theirs) as terminal:
        command = ["setsid", "--wait", "--ctty", sys.executable, path]
        assert subprocess.call(command, stdin=terminal, stderr=terminal) == 0


def test_cloudpickle_sends_a_lambda_and_an_inner_function():
    offset = 10

    def inner(comm):
        return comm.rank + offset

    assert hccl4py.spawn(inner, 2) == hccl4py.spawn(lambda comm: inner(comm), 2) == [10, 11]


def test_a_test_module_that_pytest_has_imported_from_off_the_path(tmp_path):
    (folder := tmp_path / "checks/unit").mkdir(parents=True)
    (folder / "test_it.py").write_text(
        "import hccl4py\nclass Own(int): pass\ndef body(comm): return Own(comm.rank)\n"
        "def test(): assert [*map(type, hccl4py.spawn(body, 2))] == [Own, Own]"
    )
    pytest_itself = Path(sys.executable).with_name("pytest")
    assert "1 passed" in output_of(pytest_itself, "--import-mode=importlib", cwd=tmp_path)
