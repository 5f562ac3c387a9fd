"""The machinery of spawn()."""

from __future__ import annotations

import contextlib
import multiprocessing
import operator
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from .._bootstrap import init
from .._enums import HcclResult
from .._errors import HcclError
from . import first_cause, pickling, processes

_EXIT_SECONDS = 5.0


class RankTraceback(Exception):  # noqa: N818
    """The traceback of a rank's exception, as text. It is the `__cause__` of what spawn raises."""


class SpawnTimeoutError(HcclError, TimeoutError):
    """spawn() ran out of time."""


@dataclass
class _Failure:
    time: float
    error: BaseException
    report: first_cause.Report


class _Rank:
    """The parent's view of one rank."""

    def __init__(self, number: int, process: BaseProcess, pipe: Connection) -> None:
        self.number = number
        self.process = process
        self.pipe = pipe
        self.is_done = False
        self.result: Any = None
        self.failure: _Failure | None = None
        self.stack = ""

    def hear(self) -> None:
        """Take the rank's next message, or note its death."""
        try:
            if not self.pipe.poll():
                raise EOFError
            kind, when, payload, text = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            fate = processes.describe_exit(self.process.exitcode or 0)
            error = HcclError(
                HcclResult.HCCL_E_REMOTE,
                explanation=f"rank {self.number} {fate} before it had returned",
                peers=[self.number],
            )
            self.failure = _Failure(time.monotonic(), error, first_cause.Report())
            self.is_done = True
            return
        if kind == "stack":
            self.stack = text
            return
        self.is_done = True
        if kind == "result":
            self.result = pickle.loads(payload)
            return
        pickled_error, report = pickle.loads(payload)
        self.failure = _Failure(when, pickle.loads(pickled_error), report)
        self.failure.error.__cause__ = RankTraceback(f"on rank {self.number}:\n{text.rstrip()}")


def run_ranks(
    fn: Callable[..., Any], size: int, args: tuple[Any, ...], timeout: float | None
) -> list[Any]:
    """Do what spawn() says."""
    if not 1 <= operator.index(size) <= processes.MOST_RANKS:
        raise ValueError(f"nranks is {size}, but must be from 1 to {processes.MOST_RANKS}")
    call = pickling.pickle_call(fn, args)
    deadline = time.monotonic() + (timeout or float("inf"))
    context = multiprocessing.get_context("spawn")
    ranks: list[_Rank] = []
    with processes.ProcessFamily() as group, contextlib.ExitStack() as cleanup:
        for number, environment in enumerate(processes.rank_environments(size)):
            ours, theirs = context.Pipe()
            cleanup.enter_context(ours)
            with (
                theirs,
                _inherited("OMP_NUM_THREADS", environment),
                pickling.main_hidden_unless_importable(),
            ):
                process = context.Process(
                    target=_be_rank, args=(group.id, environment, theirs), name=f"rank-{number}"
                )
                process.start()
            cleanup.callback(_end, process)
            ranks.append(_Rank(number, process, ours))
        for rank in ranks:
            with contextlib.suppress(ConnectionError):
                rank.pipe.send_bytes(call)
        _collect(ranks, deadline, timeout)
        deadline = time.monotonic() + _EXIT_SECONDS
        for rank in ranks:
            rank.process.join(max(0, deadline - time.monotonic()))
    return [rank.result for rank in ranks]


@contextlib.contextmanager
def _inherited(variable: str, environment: dict[str, str]) -> Iterator[None]:
    """Have a rank inherit the variable, since the main script is imported before _be_rank runs."""
    was_set = variable in os.environ
    os.environ.setdefault(variable, environment[variable])
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(variable, None)


def _end(process: BaseProcess) -> None:
    process.kill()
    process.join()
    process.close()


def _hear_any(ranks: list[_Rank], deadline: float) -> bool:
    """Return False if the deadline came first."""
    sources: dict[Any, _Rank] = {
        source: r for r in ranks for source in (r.pipe, r.process.sentinel)
    }
    ready = wait(list(sources), min(max(deadline - time.monotonic(), 0), 3600))
    for rank in {sources[source] for source in ready}:
        rank.hear()
    return bool(ready) or time.monotonic() < deadline


def _collect(ranks: list[_Rank], deadline: float, timeout: float | None) -> None:
    failures: list[_Failure] = []
    while running := [rank for rank in ranks if not rank.is_done]:
        if not _hear_any(running, deadline):
            if failures:
                break
            raise _time_out(running, timeout)
        failures = sorted((rank.failure for rank in ranks if rank.failure), key=lambda f: f.time)
        if first_cause.is_known(failure.report for failure in failures):
            break
        if failures:
            deadline = min(deadline, failures[0].time + first_cause.CAUSE_SECONDS)
    if failures:
        error, _ = first_cause.choose([(failure.error, failure.report) for failure in failures])
        raise error


def _time_out(running: list[_Rank], timeout: float | None) -> HcclError:
    for rank in running:
        with contextlib.suppress(ConnectionError):
            rank.pipe.send_bytes(b"where")
    deadline = time.monotonic() + 0.5
    while silent := [rank for rank in running if not rank.stack and not rank.is_done]:
        if not _hear_any(silent, deadline):
            break
    places = "; ".join(f"rank {rank.number} is {rank.stack or 'not answering'}" for rank in running)
    return SpawnTimeoutError(
        HcclResult.HCCL_E_TIMEOUT, explanation=f"spawn timed out (timeout={timeout:g} s): {places}"
    )


def _be_rank(group: int, environment: dict[str, str], pipe: Connection) -> None:
    processes.enter_group(group)
    os.environ.update(environment)
    os.environ.pop("HCCL4PY_REPORT_SOCKET", None)  # Inherited from an outer `hccl4py run`.
    lock = threading.Lock()

    def tell(kind: str, payload: bytes = b"", text: str = "") -> None:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        with lock:
            pipe.send((kind, time.monotonic(), payload, text))

    comm = None
    dumps: pickling.Dumps = pickle.dumps
    try:
        call = pipe.recv_bytes()
        threading.Thread(target=_answer_where, args=(pipe, tell), daemon=True).start()
        fn, args, dumps = pickling.unpickle_call(call)
        comm = init()
        result = fn(comm, *args)
        comm.close()
        tell("result", dumps(result))
    except BaseException as error:
        # The parent hears of the cause before the other ranks can notice anything.
        payload = _pickle_error(error, environment["RANK"], dumps), first_cause.Report.of(error)
        tell("error", pickle.dumps(payload), traceback.format_exc())
        if comm is not None:
            comm.abort()


def _answer_where(pipe: Connection, tell: Callable[..., None]) -> None:
    with contextlib.suppress(EOFError, OSError):
        pipe.recv_bytes()
        innermost = sys._current_frames()[threading.main_thread().ident or 0]
        frame = traceback.extract_stack(innermost)[-1]
        tell("stack", text=f"at {frame.filename}:{frame.lineno} ({frame.line})")


def _pickle_error(error: BaseException, rank: str, dumps: pickling.Dumps) -> bytes:
    if isinstance(error, SystemExit):  # SystemExit would end the parent silently.
        error = RuntimeError(f"rank {rank} called sys.exit({error.code!r}) before it had returned")
    try:
        payload = dumps(error)
        pickle.loads(payload)
    except Exception:
        # Some exceptions, such as pytest's outcomes, do not survive pickling.
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return payload
