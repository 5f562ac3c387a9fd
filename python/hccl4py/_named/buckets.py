"""The memory of buckets, and their broadcasts.

A bucket travels as a list of *spans* of bytes: one for all its packed arrays, and one for each
unpacked array.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import mmap
import sys
import weakref
from typing import Any

from .. import _core, _methods
from .._arrays import DeviceArray, numpy_dtype
from .description import Entry


def check_available(nbytes: int) -> None:
    """Raise MemoryError early: Linux overcommits, and kills the process that uses the memory."""
    if nbytes >= 1 << 20 and nbytes > (available := _core.available_memory()):
        raise MemoryError(f"the arrays need {nbytes:,} bytes, but only {available:,} are available")


class Buffers:
    """Makes the buckets' memory for one call, and broadcasts it."""

    def __init__(self, comm: _core.Communicator, root: int) -> None:
        self._comm = comm
        self._root = root
        self._recent: list[tuple[mmap.mmap, weakref.ref[Any]]] = []
        self._stream: Any = None
        self._work: _core.Work[Any] | None = None

    def allocate(self, place: str, nbytes: int) -> Any:
        """Return a flat array of bytes, in host memory or on this rank's NPU."""
        if place != "npu":
            return self._on_host(nbytes if place == "host" else 0)
        torch = _torch_with_npu()
        return torch.empty(nbytes, dtype=torch.uint8, device=f"npu:{self._comm.device}")

    def view(self, buffer: Any, offset: int, entry: Entry) -> Any:
        """Return the array that lies at this offset. It keeps the buffer alive."""
        if entry.kind == "numpy":
            numpy = importlib.import_module("numpy")
            return numpy.ndarray(entry.shape, numpy_dtype(entry.dtype), buffer, offset)
        torch = sys.modules.get("torch") or importlib.import_module("torch")
        dtype, nbytes = getattr(torch, entry.dtype), entry.nbytes
        if entry.kind == "npu":
            return buffer[offset : offset + nbytes].view(dtype).view(entry.shape)
        if nbytes == 0:
            return torch.empty(entry.shape, dtype=dtype, device="cpu")
        count = nbytes // dtype.itemsize
        return torch.frombuffer(buffer, dtype=dtype, count=count, offset=offset).view(entry.shape)

    def apart(self, buffer: Any, offset: int, entry: Entry) -> tuple[Any, Any]:
        """Return a new unpacked array and its span. Only a host array lies in `buffer`."""
        if entry.kind == "device":
            return (array := DeviceArray(self._comm, entry.shape, entry.dtype)), array
        if entry.kind == "npu":
            buffer, offset = self.allocate("npu", entry.nbytes), 0
        return self.view(buffer, offset, entry), buffer[offset : offset + entry.nbytes]

    def broadcast(self, x: Any) -> None:
        """Broadcast an array or a list of arrays, and wait for the broadcast to end."""
        self._comm.broadcast(x, root=self._root, _as=_methods.BROADCAST_NAMED)

    def start(self, spans: list[Any]) -> None:
        """Queue a broadcast; on an NPU, on its own stream, to overlap the program's kernels."""
        options: dict[str, Any] = {"root": self._root, "_as": _methods.BROADCAST_NAMED}
        if spans and hasattr(spans[0], "is_npu"):
            npu = _torch_with_npu().npu
            options["stream"] = self._stream = self._stream or npu.Stream(spans[0].device)
            self._stream.wait_stream(npu.current_stream(spans[0].device))
        self._work = self._comm.broadcast(spans, async_op=True, **options)

    def advance(self) -> None:
        """Poll the queued broadcast, since the host engine makes progress in the polling thread."""
        if self._work is not None:
            self._work._is_over()

    def finish(self) -> None:
        """Wait for what `start` began."""
        work, self._work = self._work, None
        if work is not None:
            work.wait()

    def _on_host(self, nbytes: int) -> Any:
        """New pages cost as much as the broadcast, so a mapping that holds no array is reused."""
        free = [mapping for mapping, user in self._recent if user() is None]
        self._recent = [each for each in self._recent if each[0] not in free][-1:]
        mapping = next((each for each in free if len(each) >= nbytes), None)
        del free
        if mapping is None:
            check_available(nbytes)
            # With room to spare, which takes no memory, since the next bucket may be larger.
            mapping = mmap.mmap(-1, 1 + nbytes * 5 // 4, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # The kernel may have no huge pages.
                mapping.madvise(mmap.MADV_HUGEPAGE)
        buffer = (ctypes.c_uint8 * nbytes).from_buffer(mapping)
        self._recent.append((mapping, weakref.ref(buffer)))
        return memoryview(buffer).cast("B")


def _torch_with_npu() -> Any:
    torch = importlib.import_module("torch")
    importlib.import_module("torch_npu")
    return torch
