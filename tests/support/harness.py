"""Ways to run ranks: as threads here, or as functions in fresh processes."""

import contextlib
import ctypes
import importlib
import os
import pickle
import re
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import numpy as np

import hccl4py
from hccl4py import HcclError, _backend, acl

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
FOLDERS = [str(folder) for folder in TESTS.glob("*/")]
COMMAND = [sys.executable, "-m", "hccl4py"]
# Seconds without any sign of progress that count as a hang.
PATIENCE = 120
NEVER = {"HCCL_EXEC_TIMEOUT": "0", "HCCL_CONNECT_TIMEOUT": "7200"}

# Caches this small put every threshold of the engine within reach of a quick test.
SMALL_CACHES = {"HCCL4PY_L2_KIB": "128", "HCCL4PY_L3_KIB": "1024"}


def in_threads(size, body):
    """Return [body(0), body(1), ...], run at once."""
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(body, range(size)))


@contextlib.contextmanager
def flat_rank(size, root_info, rank, config=None):
    """Give a communicator and a stream."""
    acl.set_device(rank % acl.device_count())
    comm = hccl4py.init_rank_config(size, root_info, rank, config)
    stream = acl.create_stream()
    try:
        yield comm, stream
    finally:
        if comm:
            hccl4py.destroy_comm(comm)
        with contextlib.suppress(HcclError):
            acl.destroy_stream(stream)


def flat_threads(size, body, config=None):
    """Return each thread rank's body(comm, stream, rank)."""
    acl.set_device(0)
    root_info = hccl4py.get_root_info()

    def run(rank):
        with flat_rank(size, root_info, rank, config) as (comm, stream):
            return body(comm, stream, rank)

    return in_threads(size, run)


def open_rank(size, root_info, rank, timeout=None, **options):
    """A short time-out is for the calls, so it is set only once the ranks have met."""
    comm = hccl4py.Communicator(
        size, root_info, rank, timeout=timeout and max(timeout, PATIENCE), **options
    )
    comm._set_timeout(timeout)
    return comm


def comm_threads(size, body, **options):
    """Return each thread rank's body(communicator)."""
    acl.set_device(0)
    root_info = hccl4py.get_root_info()

    def run(rank):
        device = rank % acl.device_count()
        with open_rank(size, root_info, rank, device=device, **options) as comm:
            return body(comm)

    return in_threads(size, run)


def failure_of(call, *args, **kwargs):
    """Return the HcclError that a call raises."""
    try:
        call(*args, **kwargs)
    except HcclError as error:
        return error
    raise AssertionError(f"{call} raised nothing")


def assert_error(error, result, *phrases):
    assert error.result == result, str(error)
    for phrase in phrases:
        assert phrase in str(error), f"{phrase!r} is not in: {error}"


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def thread_states(pid):
    return {state_of(f"{pid}/task/{thread}") for thread in os.listdir(f"/proc/{pid}/task")}


def wake_ups(pid):
    counts = (
        re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status.read_text(), re.MULTILINE)[1]
        for status in Path(f"/proc/{pid}/task").glob("*/status")
    )
    return sum(map(int, counts))


def is_asleep(pid):
    """Return whether the process neither spins nor polls. A slow machine only lowers its rate."""
    start, before = time.monotonic(), wake_ups(pid)
    never_ran = all(time.sleep(0.007) or thread_states(pid) == {"S"} for _ in range(20))
    return never_ran and wake_ups(pid) - before < 300 * (time.monotonic() - start)


def is_alive(pid):
    try:
        return state_of(pid) != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def resources():
    """Return this process's threads, descriptors and shared mappings."""
    maps = Path("/proc/self/maps").read_text().count("hccl4py-segment")
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), maps


def run(*command, timeout=PATIENCE, stdin=None, cwd=None, **variables):
    """Run a program to its end, capturing its output."""
    return subprocess.run(
        list(map(str, command)),
        env={**os.environ, **variables},
        input=stdin or "",
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
    )


def output_of(*command, **options):
    """Run a program that must succeed, and return what it printed."""
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


_parent = None
_progress_told_at = 0.0


def note_progress():
    """In a Child: show the test that this is slow, and not stuck."""
    global _progress_told_at
    if _parent and time.monotonic() - _progress_told_at > PATIENCE / 10:
        _progress_told_at = time.monotonic()
        _parent.send(("progress", None))


def tell(value=None):
    """In a Child: send the test a message."""
    _parent.send(("message", value))


def listen():
    """In a Child: wait for the test's message."""
    return _parent.recv()


class Child(contextlib.AbstractContextManager):
    """A function of a test module, running in a fresh interpreter."""

    def __init__(self, function, *args, prefix=(), stderr=None, **variables):
        call = pickle.dumps((function, args))
        self._pipe, theirs = Pipe()
        start = f"import sys; sys.path[:0] = {FOLDERS!r}; import harness; "
        start += f"harness.serve({theirs.fileno()})"
        with theirs:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-c", start],
                env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
                pass_fds=[theirs.fileno()],
                stderr=stderr,
            )
        self._pipe.send_bytes(call)

    def say(self, value=None):
        self._pipe.send(value)

    def hear(self, expected="message"):
        kind = "progress"
        while kind == "progress":
            assert self._pipe.poll(PATIENCE), "the child hangs"
            kind, value = self._pipe.recv()
        assert kind == expected, value
        return value

    def result(self):
        value = self.hear("result")
        assert self.process.wait(PATIENCE) == 0
        return value

    def signal(self, number):
        self.process.send_signal(number)

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self._pipe.close()


def serve(descriptor):
    global _parent
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _parent = Connection(descriptor)
    function, args = pickle.loads(_parent.recv_bytes())
    try:
        _parent.send(("result", function(*args)))
    except SystemExit:
        raise
    except BaseException:
        _parent.send(("failure", traceback.format_exc()))


def fresh(function, *args, **variables):
    """Return function(*args) from a fresh interpreter with these environment variables."""
    with Child(function, *args, **variables) as child:
        return child.result()


@contextlib.contextmanager
def job(size, function, *args, **options):
    """Give the Child of each rank. There is no launcher; hccl4py.init() finds the others."""
    shared = {"WORLD_SIZE": str(size), "HCCL4PY_JOB_ID": os.urandom(8).hex(), **options}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Child(function, *args, RANK=str(rank), **shared))
            for rank in range(size)
        ]


def results(size, function, *args, **options):
    with job(size, function, *args, **options) as ranks:
        return [rank.result() for rank in ranks]


def reset_devices(count):
    """After a failure, a rehearsed chip runs nothing until this."""
    for device in range(count):
        assert ctypes.CDLL(_backend.ENGINE_PATH).aclrtResetDeviceForce(device) == 0


def floats(count):
    return np.ones(count, np.float32)


@contextlib.contextmanager
def two_ranks(**options):
    """Both in this thread."""
    acl.set_device(0)
    root_info = hccl4py.get_root_info()
    comms = in_threads(2, lambda rank: open_rank(2, root_info, rank, **options))
    try:
        yield comms
    finally:
        for comm in comms:
            comm.abort()


def on(*chips, **variables):
    """Run a test for each chip: in rehearsal in a fresh process, and for "" here."""
    import pytest

    def decorate(function):
        @pytest.mark.parametrize("chip", chips)
        def test(chip):
            if chip:
                fresh(
                    run_named,
                    function.__module__,
                    function.__name__,
                    HCCL4PY_CHIP=chip,
                    **variables,
                )
            else:
                function()

        test.body = function
        return test

    return decorate


def on_both_engines(function):
    """Run a test here, and again in rehearsal, where host arrays are staged."""
    return on("", "a3")(function)


def run_named(module, name):
    getattr(importlib.import_module(module), name).body()
