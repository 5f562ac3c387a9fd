"""`hccl4py run`: start ranks on this machine, watch over them, and report the first failure."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from .._words import name_ranks
from . import first_cause, processes
from .relay import Lines, Relay, Target
from .terminal import Keyboard

# How long the other ranks get to end by themselves after a failure.
_NOTICE_SECONDS = 0.5
# How long a short step may take before the launcher reports it, or stops waiting for it.
_DELAY_SECONDS = 2.0
_POLL_SECONDS = 0.02

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Options:
    """What the command line says."""

    size: int
    command: list[str]
    tag: bool
    grace_seconds: float
    max_failures: int
    environment: dict[str, str]


@dataclass
class _Rank:
    number: int
    process: subprocess.Popen[bytes]
    output: Lines
    errors: Lines
    report: first_cause.Report = field(default_factory=first_cause.Report)
    # When the rank's report came, or else when its exit was seen. Exits alone would misorder the
    # failures, since the rank that failed first may take longer to exit than its peers.
    ended_at: float = math.inf


class _Job:
    def __init__(self, options: Options, cleanup: contextlib.ExitStack) -> None:
        self._options = options
        self._cleanup = cleanup
        self._group = cleanup.enter_context(processes.ProcessFamily())
        self._inbox = cleanup.enter_context(first_cause.Inbox())
        self._keyboard = cleanup.enter_context(Keyboard()) if os.isatty(0) else None
        self._stdout, self._stderr = Target(1), Target(2)
        self.ranks: list[_Rank] = []
        self.failed: list[_Rank] = []
        self.received: list[signal.Signals] = []
        self._handle(_ENDING_SIGNALS, self.received.append)
        self._handle(_PASSED_SIGNALS, self._group.send)
        self._handle((signal.SIGTSTP,), self._suspend)
        for environment in processes.rank_environments(options.size):
            if not self.received:
                self._start(environment)
        pipes = [pipe for rank in self.ranks for pipe in (rank.output, rank.errors)]
        self.relay = Relay(pipes, self._stderr)

    def output_failure(self) -> OSError | None:
        """Return why the output cannot be written, as when its reader has gone."""
        return self._stdout.failure or self._stderr.failure

    def running(self) -> list[_Rank]:
        """Return the ranks whose exit has not been seen."""
        return [rank for rank in self.ranks if rank.process.returncode is None]

    def wait_until(self, condition: Callable[[], object], seconds: float = float("inf")) -> None:
        """Note exits, until the condition holds or every rank has ended."""
        deadline = time.monotonic() + seconds
        while self.running() and not condition() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if self._keyboard:
                self._keyboard.pass_on()
            exited = [rank for rank in self.running() if rank.process.poll() is not None]
            for number, report in self._inbox.take().items():
                self.ranks[number].report = report
                self.ranks[number].ended_at = time.monotonic()
            for rank in exited:
                rank.ended_at = min(rank.ended_at, time.monotonic())
            self.failed += [rank for rank in exited if rank.process.returncode]

    def knows_first_cause(self) -> bool:
        """Return whether a real cause has been seen, and no earlier cause is still exiting."""
        causes = [rank.ended_at for rank in self.failed if not rank.report.only_noticed]
        return bool(causes) and all(
            rank.report.only_noticed or rank.ended_at > min(causes) for rank in self.running()
        )

    def supervise(self) -> bool:
        """Wait for the end, a signal or an output error. Return True once too many ranks fail."""
        allowed, told = min(self._options.max_failures, len(self.ranks) - 1), 0

        def has_news() -> bool:
            return bool(len(self.failed) > told or self.received or self.output_failure())

        while True:
            self.wait_until(has_news, _DELAY_SECONDS)
            if len(self.failed) > allowed:
                return True
            for rank in self.failed[told:]:
                fate = processes.describe_exit(rank.process.returncode)
                self._say(f"rank {rank.number} {fate}; the others go on (--max-failures)")
            told = len(self.failed)
            if has_news() or not (running := self.running()):
                return False
            # Once the other ranks have finished, stopped ranks would keep the job alive for ever.
            has_finished = any(rank.process.returncode == 0 for rank in self.ranks)
            are_stopped = all(processes.is_stopped(rank.process.pid) for rank in running)
            if has_finished and are_stopped and told + len(running) <= allowed:
                for rank in running:
                    rank.process.kill()

    def end(self, number: signal.Signals) -> None:
        """Signal the ranks, and kill those that are left after the grace or another Ctrl-C."""
        grace, seen = self._options.grace_seconds, len(self.received[:1])

        def is_hurried() -> bool:
            return signal.SIGINT in self.received[seen:]

        self._group.send(number)
        self._group.send(signal.SIGCONT)
        self.wait_until(is_hurried, min(grace, _DELAY_SECONDS))
        if self.running() and grace > _DELAY_SECONDS and not is_hurried():
            self._say(f"waiting up to {grace:g} s (--grace) for {_name(self.running())} to end")
            self.wait_until(is_hurried, grace - _DELAY_SECONDS)
        if stayed := self.running():
            when = "before Ctrl-C" if is_hurried() else f"within {grace:g} s (--grace)"
            self._say(f"killed {_name(stayed)}, which {number.name} had not ended {when}")
        self._group.send(signal.SIGKILL)
        for rank in stayed:  # A rank may have left the process group.
            rank.process.kill()
        self.wait_until(lambda: False, _DELAY_SECONDS)

    def _say(self, text: str) -> None:
        self.relay.say(lambda: text)

    def _handle(
        self, numbers: tuple[signal.Signals, ...], action: Callable[[signal.Signals], None]
    ) -> None:
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:
                usual = signal.signal(number, lambda got, _: action(signal.Signals(got)))
                self._cleanup.callback(signal.signal, number, usual)

    def _suspend(self, number: signal.Signals) -> None:
        self._group.send(number)
        if self._keyboard:
            self._keyboard.restore()
        handler = signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.signal(number, handler)
        self._group.send(signal.SIGCONT)

    def _start(self, environment: dict[str, str]) -> None:
        """Start the next rank. Only rank 0 gets the launcher's standard input."""
        number = len(self.ranks)
        may_prompt = number == 0 and self._keyboard is not None
        stdin = self._keyboard.rank_end if self._keyboard else None
        process = subprocess.Popen(
            self._options.command,
            env={
                "PYTHONUNBUFFERED": "1",
                **os.environ,
                **environment,
                **self._options.environment,
                "HCCL4PY_REPORT_SOCKET": self._inbox.destination_for(number),
            },
            stdin=subprocess.DEVNULL if number else stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            preexec_fn=functools.partial(processes.enter_group, self._group.id),
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        assert process.stdout is not None
        assert process.stderr is not None
        tag = f"[{number}] ".encode() if self._options.tag else b""
        output = Lines(process.stdout.fileno(), self._stdout, tag, may_prompt)
        errors = Lines(process.stderr.fileno(), self._stderr, tag, may_prompt)
        self.ranks.append(_Rank(number, process, output, errors))


def _name(ranks: list[_Rank]) -> str:
    return name_ranks([rank.number for rank in ranks])


def _end_after_failure(job: _Job) -> int:
    """Name the first cause, end the other ranks, and return the status to exit with."""
    in_order = sorted(job.failed, key=lambda rank: rank.ended_at)
    first, report = first_cause.choose([(rank, rank.report) for rank in in_order])
    status = first.process.returncode
    cause = f"rank {first.number} failed first: it {processes.describe_exit(status)}"
    rest = ""
    if departed := [rank.number for rank in job.ranks if rank.process.pid in report.pids_at_fault]:
        cause = f"rank {departed[0]} left first, while the others needed it"
        cause += f"; rank {first.number} noticed"
    elif finished := [str(rank.number) for rank in job.ranks if rank.process.returncode == 0]:
        rest = f"\nranks that exited with status 0: {', '.join(finished)}"
    job.wait_until(lambda: job.received, _NOTICE_SECONDS)
    if ended := len(job.running()):
        rest += f"\nended the {ended} other rank{'s' * (ended > 1)} still running"
    job.end(signal.SIGTERM)

    def summary() -> str:
        words = report.summary or first.errors.last_line.decode(errors="replace")
        return f"{cause}: {words}{rest}" if words and status > 0 else cause + rest

    job.relay.say(summary)
    return status if status > 0 else 128 - status


def run(options: Options) -> int:
    """Run the command as several ranks, and return the status to exit with."""
    status = 0
    with contextlib.ExitStack() as cleanup:
        job = _Job(options, cleanup)
        if has_failed := job.supervise():
            job.wait_until(
                lambda: job.received or job.knows_first_cause(), first_cause.CAUSE_SECONDS
            )
        if job.received:
            job.end(job.received[0])
            job.relay.say(lambda: f"stopped by {job.received[0].name}")
            status = 128 + job.received[0]
        elif has_failed:
            status = _end_after_failure(job)
        elif job.output_failure():
            job.end(signal.SIGTERM)
        # A slow reader gets all the output, unless a signal has asked for the end.
        while not job.relay.finish(_DELAY_SECONDS) and not job.received:
            pass
        if job.received:
            status = status or 128 + job.received[0]
        elif not status and (failure := job.output_failure()):
            raise failure
    return status
