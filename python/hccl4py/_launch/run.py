"""`hccl4py run`: start ranks on this machine, relay their output, and report the first failure."""

from __future__ import annotations

import contextlib
import functools
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import IO, BinaryIO

from . import first_cause, processes

# How long the others get to end by themselves, and then to obey a signal.
_NOTICE_SECONDS = 0.5
_SIGNAL_SECONDS = 2.0
_PROMPT_SECONDS = 0.5
_LONGEST_LINE_BYTES = 16 << 20


class _Relay:
    """Copies one of a rank's pipes to our own stream, in whole lines."""

    def __init__(self, target: BinaryIO, tag: bytes) -> None:
        self._target = target
        self._tag = tag
        self._partial = bytearray()
        self._fed_at = 0.0
        self.last_line = b""

    def feed(self, data: bytes) -> None:
        """Take more output; none means its end."""
        self._fed_at = time.monotonic()
        # A progress bar ends its lines with a carriage return alone.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, len(data) - 1)) + 1
        if end:
            self._write(bytes(self._partial + data[:end]))
            self._partial.clear()
        self._partial += data[end:]
        if not data or len(self._partial) > _LONGEST_LINE_BYTES:
            self._end_line()

    def show_prompt(self) -> None:
        """Take a line that has long been unfinished for a question to the user."""
        if time.monotonic() - self._fed_at > _PROMPT_SECONDS:
            self._end_line()

    def _end_line(self) -> None:
        if self._partial:
            self._write(bytes(self._partial) + b"\n")
            self._partial.clear()

    def _write(self, text: bytes) -> None:
        lines = text.splitlines(keepends=True)
        self.last_line = next(filter(None, map(bytes.strip, reversed(lines))), self.last_line)
        self._target.write(b"".join(self._tag + line for line in lines))
        self._target.flush()


class _Rank:
    def __init__(self, number: int, process: subprocess.Popen[bytes], tag: bool) -> None:
        prefix = f"[{number}] ".encode() if tag else b""
        self.number = number
        self.process = process
        self.output = _Relay(sys.stdout.buffer, prefix)
        self.errors = _Relay(sys.stderr.buffer, prefix)
        self.report = first_cause.Report()


class _Job:
    def __init__(self, group: processes.Group, cleanup: contextlib.ExitStack) -> None:
        self._group = group
        self._cleanup = cleanup
        self._selector = cleanup.enter_context(selectors.PollSelector())
        self._inbox = cleanup.enter_context(first_cause.Inbox())
        self.ranks: list[_Rank] = []
        self.failed: list[_Rank] = []
        self.received: signal.Signals | None = None

    def start(self, command: list[str], environment: dict[str, str], tag: bool) -> None:
        """Start the next rank. Rank 0 gets our standard input."""
        stdin = subprocess.DEVNULL if self.ranks else subprocess.PIPE if _is_foreground() else None
        process = subprocess.Popen(
            command,
            env={
                "PYTHONUNBUFFERED": "1",
                **os.environ,
                **environment,
                "HCCL4PY_REPORT_SOCKET": self._inbox.destination_for(len(self.ranks)),
            },
            stdin=subprocess.DEVNULL if stdin is None and os.isatty(0) else stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            preexec_fn=functools.partial(os.setpgid, 0, self._group.id),
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        rank = _Rank(len(self.ranks), process, tag)
        self.ranks.append(rank)
        assert process.stdout is not None
        assert process.stderr is not None
        self._selector.register(process.stdout, selectors.EVENT_READ, rank.output.feed)
        self._selector.register(process.stderr, selectors.EVENT_READ, rank.errors.feed)
        if process.stdin is not None:
            # The ranks are not in the terminal's process group, so they cannot read it themselves.
            self._selector.register(
                0, selectors.EVENT_READ, functools.partial(_pass_on, process.stdin)
            )

    def running(self) -> list[_Rank]:
        """Return the ranks whose exit has not been seen."""
        return [rank for rank in self.ranks if rank.process.returncode is None]

    def pump_until(self, condition: Callable[[], object], seconds: float = float("inf")) -> None:
        """Relay output and note exits, until the condition holds or every rank has ended."""
        deadline = time.monotonic() + seconds
        while self.running() and not condition() and time.monotonic() < deadline:
            self._relay(0.02)
            if self.ranks[0].process.stdin is not None:
                self.ranks[0].output.show_prompt()
                self.ranks[0].errors.show_prompt()
            exited = [rank for rank in self.running() if rank.process.poll() is not None]
            for number, report in self._inbox.take().items():
                self.ranks[number].report = report
            if exited:
                self.drain()
            self.failed += [rank for rank in exited if rank.process.returncode]

    def drain(self) -> None:
        """Relay what is in the pipes now."""
        for _ in range(64):
            if not self._relay(0):
                return

    def _relay(self, seconds: float) -> bool:
        ready = self._selector.select(seconds)
        for key, _ in ready:
            data = os.read(key.fd, 1 << 16)
            key.data(data)
            if not data:
                self._selector.unregister(key.fileobj)
        return bool(ready)

    def end(self, number: signal.Signals) -> None:
        """Signal the ranks, and kill those that stay."""
        self._group.send(number)
        self._group.send(signal.SIGCONT)
        self.pump_until(lambda: False, _SIGNAL_SECONDS)
        self._group.send(signal.SIGKILL)
        self.pump_until(lambda: False, _SIGNAL_SECONDS)


def _is_foreground() -> bool:
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False


def _pass_on(pipe: IO[bytes], data: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):
        if data:
            pipe.write(data)
        else:
            pipe.close()


def _summarise(job: _Job) -> tuple[str, int]:
    """Return the first cause in words, and the status to exit with."""
    first, report = first_cause.choose([(rank, rank.report) for rank in job.failed])
    status = first.process.returncode
    text = f"rank {first.number} failed first: it {processes.describe_exit(status)}"
    if departed := [rank.number for rank in job.ranks if rank.process.pid in report.pids_at_fault]:
        text = f"rank {departed[0]} left first, while the others needed it"
        text += f"; rank {first.number} noticed"
    words = report.summary or first.errors.last_line.decode(errors="replace")
    if words and status > 0:
        text += f": {words}"
    finished = ", ".join(str(rank.number) for rank in job.ranks if rank.process.returncode == 0)
    if finished and not departed:
        text += f"\nhccl4py run: ranks that exited with status 0: {finished}"
    return text, status if status > 0 else 128 - status


def run(size: int, command: list[str], tag: bool) -> int:
    """Run the command as `size` ranks, and return the status to exit with."""
    with processes.Group() as group, contextlib.ExitStack() as cleanup:
        job = _Job(group, cleanup)

        def note(number: int, _frame: object) -> None:
            job.received = signal.Signals(number)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                cleanup.callback(signal.signal, number, signal.signal(number, note))
        for environment in processes.rank_environments(size):
            job.start(command, environment, tag)

        job.pump_until(lambda: job.failed or job.received)
        job.pump_until(
            lambda: job.received or first_cause.is_known(rank.report for rank in job.failed),
            first_cause.CAUSE_SECONDS,
        )
        if job.received:
            job.end(job.received)
            summary, status = f"stopped by {job.received.name}", 128 + job.received
        elif job.failed:
            summary, status = _summarise(job)
            job.pump_until(lambda: job.received, _NOTICE_SECONDS)
            if ended := len(job.running()):
                summary += (
                    f"\nhccl4py run: ended the {ended} other rank{'s' * (ended > 1)} still running"
                )
            job.end(signal.SIGTERM)
        else:
            summary, status = "", 0
        job.drain()
        for rank in job.ranks:
            rank.output.feed(b"")
            rank.errors.feed(b"")
    if summary:
        print(f"hccl4py run: {summary}", file=sys.stderr)
    return status
