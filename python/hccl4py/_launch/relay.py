"""Copying the ranks' output to the launcher's own streams, in whole lines."""

from __future__ import annotations

import os
import queue
import select
import selectors
import threading
import time
from collections.abc import Callable

_PROMPT_SECONDS = 0.2
_LONGEST_LINE_BYTES = 16 << 20


class Target:
    """One of the launcher's streams. After a write fails, output is dropped, so no rank blocks."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.failure: OSError | None = None
        """Written by the relay's thread."""
        self._mid_line: object = None

    def write(self, writer: object, tag: bytes, text: bytes) -> None:
        """Write with `tag` before each line, and never on another writer's unfinished line."""
        data = b"".join(tag + line for line in text.splitlines(keepends=True))
        if self._mid_line is writer:
            data = data.removeprefix(tag)
        elif self._mid_line:
            data = b"\n" + data
        self._mid_line = None if text.endswith((b"\n", b"\r")) else writer
        rest = memoryview(data)
        while rest and not self.failure:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError as error:
                self.failure = error


class Lines:
    """One of a rank's pipes. If `may_prompt`, a line that stays unfinished is shown as it is."""

    def __init__(self, source: int, target: Target, tag: bytes, may_prompt: bool) -> None:
        self.source = source
        self.last_line = b""
        self._target = target
        self._tag = tag
        self._may_prompt = may_prompt
        self._partial = bytearray()
        self._fed_at = 0.0
        self._is_mid_line = False

    def feed(self, data: bytes) -> None:
        """Take more output. Empty `data` means that the pipe has ended."""
        self._fed_at = time.monotonic()
        # A progress bar ends its lines with a carriage return alone.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, len(data) - 1)) + 1
        if end:
            self._write(bytes(self._partial + data[:end]))
            self._partial.clear()
        self._partial += data[end:]
        if not data and (self._partial or self._is_mid_line):
            self._partial += b"\n"
        if not data or len(self._partial) > _LONGEST_LINE_BYTES:
            self._flush()

    def show_prompt(self) -> None:
        """Show a line that has stayed unfinished, since it may be a prompt."""
        if self._may_prompt and time.monotonic() - self._fed_at > _PROMPT_SECONDS:
            self._flush()

    def _flush(self) -> None:
        if self._partial:
            self._write(bytes(self._partial))
            self._partial.clear()

    def _write(self, text: bytes) -> None:
        lines = text.splitlines()
        self.last_line = next(filter(None, map(bytes.strip, reversed(lines))), self.last_line)
        self._is_mid_line = not text.endswith((b"\n", b"\r"))
        self._target.write(self, self._tag, text)


class Relay:
    """A thread does all the writing, so that a reader who stalls cannot stall the launcher."""

    def __init__(self, pipes: list[Lines], errors: Target) -> None:
        self._errors = errors
        self._pipes = pipes
        self._messages: queue.SimpleQueue[Callable[[], str]] = queue.SimpleQueue()
        self._is_finishing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)
        self._thread.start()

    def say(self, message: Callable[[], str]) -> None:
        """Print the launcher's `message()`, which is called after the ranks' output so far."""
        self._messages.put(message)

    def finish(self, seconds: float) -> bool:
        """Have the remaining output written, and return whether the writing ended in `seconds`."""
        self._is_finishing.set()
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        with selectors.PollSelector() as selector:
            for pipe in self._pipes:
                selector.register(pipe.source, selectors.EVENT_READ, pipe)
            while not self._is_finishing.is_set():
                _copy(selector, 0.02)
                for pipe in self._pipes[:2]:
                    pipe.show_prompt()
                self._print_messages(selector)
            _drain(selector)
            for pipe in self._pipes:
                pipe.feed(b"")
            self._print_messages(selector)

    def _print_messages(self, selector: selectors.BaseSelector) -> None:
        while not self._messages.empty():
            _drain(selector)
            self._errors.write(self, b"hccl4py run: ", os.fsencode(self._messages.get()() + "\n"))


def _copy(selector: selectors.BaseSelector, seconds: float) -> bool:
    ready = selector.select(seconds)
    for key, _ in ready:
        data = os.read(key.fd, 1 << 16)
        key.data.feed(data)
        if not data:
            selector.unregister(key.fd)
    return bool(ready)


def _drain(selector: selectors.BaseSelector) -> None:
    """Copy what is in the pipes now. The bound is for a rank that never stops writing."""
    for _ in range(64):
        if not _copy(selector, 0):
            return
