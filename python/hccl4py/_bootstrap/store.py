"""Getting the root info from rank 0 to the other ranks.

Each rank sends rank 0 the job's key, the size and its rank. Once all have, rank 0 makes the
root info and answers them all; if something is wrong, it answers with the error. One machine uses
an abstract socket, and several use TCP at MASTER_ADDR.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import ipaddress
import json
import os
import selectors
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterable

from .. import _core
from .._enums import HcclResult
from .._errors import HcclError
from . import launchers
from .launchers import Placement

_HELLO = struct.Struct("<32sII")  # The key, the size, the rank.
# The key, the code, rank 0's address; then the root info, or a failure as JSON.
_ANSWER = struct.Struct("<32sI46s")
_MOST_ANSWER_BYTES = 16384
_MOST_PEERS = 1024
_MOST_UNAUTHENTICATED = 128


class Limit:
    """How long the ranks may take to meet."""

    def __init__(self, timeout: float | None) -> None:
        seconds = timeout or launchers.number("HCCL_CONNECT_TIMEOUT", 1, 7200) or 120
        self._setting = f"{'timeout' if timeout else 'HCCL_CONNECT_TIMEOUT'}={seconds:g} s"
        self._start = time.monotonic()
        self._end = self._start + seconds
        warning = launchers.number("HCCL4PY_STALL_WARNING")
        self._next_warning = 60 if warning is None else warning

    def remaining(self) -> float:
        """Return the seconds left, at most an hour, which any system call accepts."""
        return min(self._end - time.monotonic(), 3600)

    def warn_if_due(self, state: str) -> None:
        """Say who is missing after a long wait, and again at doubling intervals."""
        if 0 < self._next_warning <= time.monotonic() - self._start:
            print(f"hccl4py: init has waited {self._next_warning} s; {state}", file=sys.stderr)
            self._next_warning *= 2

    def error(self, state: str, missing: Iterable[int] = ()) -> HcclError:
        """Return the error for having waited in vain."""
        return HcclError(
            HcclResult.HCCL_E_TIMEOUT,
            explanation=f"init timed out ({self._setting}); {state}",
            peers=missing,
        )


def deliver(place: Placement, call: int, limit: Limit, use_address: Callable[[str], None]) -> bytes:
    """Return the root info for the job's `call`th init.

    Across machines, `use_address` is first given this rank's address on the way to the others.
    """
    if place.size == 1:
        return bytes(_core.get_root_info())
    key = hashlib.sha256(os.fsencode(f"hccl4py/{place.job}/{call}")).digest()
    address: str | tuple[str, int]
    if place.spans_machines:
        address = _master_address()
    else:
        address = f"\0hccl4py-init-{os.geteuid()}-{key.hex()[:32]}"
    try:
        if place.rank == 0:
            with _Server(address, key, place.size) as server:
                return server.serve(limit, use_address)
        return _ask(address, key, place, limit, use_address)
    except OSError as error:
        explanation = f"the root info could not be delivered: {error}"
        if error.errno == errno.EMFILE:
            explanation += f"; the limit is {os.sysconf('SC_OPEN_MAX')} descriptors (ulimit -n)"
        raise HcclError(
            HcclResult.HCCL_E_SYSCALL, explanation=explanation, rank=place.rank
        ) from None


def _master_address() -> tuple[str, int]:
    host = launchers.text("MASTER_ADDR")
    if not host:
        raise launchers.bad_environment(
            "the job spans machines, so MASTER_ADDR must be the address of rank 0's"
        )
    port = launchers.number("HCCL4PY_PORT", 1, 65535)
    if port is None and (master_port := launchers.number("MASTER_PORT", 1, 65534)):
        port = master_port + 1  # torch's own store is on MASTER_PORT.
    if port is None:
        raise launchers.bad_environment(
            "the job spans machines, so HCCL4PY_PORT or MASTER_PORT must be set"
        )
    return host, port


def _repeated(rank: int) -> HcclError:
    return launchers.bad_environment(
        f"two processes are rank {rank}; if they are of two jobs, give each its own HCCL4PY_JOB_ID"
    )


def _is_trusted(link: socket.socket) -> bool:
    if link.family != socket.AF_UNIX:
        return True
    _, uid, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.geteuid())


def _own_ip(link: socket.socket) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    ip = ipaddress.ip_address(link.getsockname()[0].partition("%")[0])
    return getattr(ip, "ipv4_mapped", None) or ip


class _Server(contextlib.ExitStack):
    """Rank 0's side."""

    def __init__(self, address: str | tuple[str, int], key: bytes, size: int) -> None:
        super().__init__()
        self._address = address
        self._key = key
        self._size = size
        self._unauthenticated: dict[socket.socket, bytes] = {}
        self._clients: list[socket.socket] = []
        self._missing = set(range(1, size))
        self._selector = self.enter_context(selectors.PollSelector())
        self.callback(self._close_links)

    def serve(self, limit: Limit, use_address: Callable[[str], None]) -> bytes:
        try:
            # Closed before anyone is answered, so that the next init finds the address free.
            with self._listen() as listener:
                self._collect(listener, limit)
            ip = ""
            if not isinstance(self._address, str):
                # MASTER_ADDR may be a name that means loopback here; the clients know better.
                own = min(map(_own_ip, self._clients), key=lambda each: each.is_loopback)
                ip = "127.0.0.1" if own.is_loopback and own.version == 4 else str(own)
                use_address(ip)
            root_info = bytes(_core.get_root_info())
        except HcclError as error:
            is_shared = error.result in (HcclResult.HCCL_E_PARA, HcclResult.HCCL_E_TIMEOUT)
            self._answer(
                error.result if is_shared else HcclResult.HCCL_E_REMOTE,
                "",
                json.dumps([error.explanation, error.peers[:_MOST_PEERS]]).encode(),
            )
            raise
        self._answer(0, ip, root_info)
        return root_info

    def _listen(self) -> socket.socket:
        try:
            if isinstance(self._address, str):
                return socket.create_server(self._address, family=socket.AF_UNIX, backlog=4096)
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            return socket.create_server(
                ("", self._address[1]), family=family, backlog=4096, dualstack_ipv6=both
            )
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        if isinstance(self._address, str):
            raise _repeated(0)
        raise launchers.bad_environment(
            f"port {self._address[1]} is taken on rank 0's machine; set HCCL4PY_PORT"
        )

    def _collect(self, listener: socket.socket, limit: Limit) -> None:
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)
        while self._missing:
            if limit.remaining() <= 0:
                raise limit.error(self._name_missing(), sorted(self._missing))
            limit.warn_if_due(self._name_missing())
            for ready, _ in self._selector.select(min(limit.remaining(), 1)):
                link = ready.fileobj
                assert isinstance(link, socket.socket)
                if link is listener:
                    self._accept(listener)
                elif link in self._unauthenticated:
                    self._hear(link)
                elif link in self._clients:
                    raise self._departure(link, ready.data)

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            link, _ = listener.accept()
            if len(self._unauthenticated) == _MOST_UNAUTHENTICATED:
                self._drop(next(iter(self._unauthenticated)))
            self._unauthenticated[link] = b""
            self._selector.register(link, selectors.EVENT_READ)
            if not _is_trusted(link):
                self._drop(link)

    def _hear(self, link: socket.socket) -> None:
        arrived = _receive(link, _HELLO.size - len(self._unauthenticated[link]))
        self._unauthenticated[link] += arrived
        if arrived and len(self._unauthenticated[link]) < _HELLO.size:
            return
        if not arrived or not self._unauthenticated[link].startswith(self._key):
            self._drop(link)
            return
        _, size, rank = _HELLO.unpack(self._unauthenticated.pop(link))
        self._clients.append(link)
        self._selector.modify(link, selectors.EVENT_READ, rank)
        if size != self._size:
            raise launchers.bad_environment(
                f"the ranks disagree on their number: {self._size} on rank 0, "
                f"but {size} on rank {rank}"
            )
        if rank not in self._missing:
            raise _repeated(rank)
        self._missing.remove(rank)

    def _departure(self, link: socket.socket, rank: int) -> HcclError:
        if reason := _receive(link, 256):
            explanation = f"{reason.decode(errors='replace')}{self._name_missing()}"
            return HcclError(
                HcclResult.HCCL_E_TIMEOUT, explanation=explanation, peers=sorted(self._missing)
            )
        return HcclError(
            HcclResult.HCCL_E_REMOTE,
            explanation=f"rank {rank} died or gave up during init",
            peers=[rank],
        )

    def _name_missing(self) -> str:
        listed = ", ".join(map(str, sorted(self._missing)[:16]))
        return f"missing: rank{'s' * (len(self._missing) > 1)} {listed} of {self._size}"

    def _answer(self, code: int, ip: str, body: bytes) -> None:
        for link in self._clients:
            with contextlib.suppress(OSError):
                link.sendall(_ANSWER.pack(self._key, code, ip.encode()) + body)

    def _drop(self, link: socket.socket) -> None:
        del self._unauthenticated[link]
        self._selector.unregister(link)
        link.close()

    def _close_links(self) -> None:
        for link in (*self._unauthenticated, *self._clients):
            link.close()


def _receive(link: socket.socket, most_bytes: int) -> bytes:
    try:
        return link.recv(most_bytes)
    except ConnectionError:
        return b""


def _connect(address: str | tuple[str, int], seconds: float) -> socket.socket:
    if not isinstance(address, str):
        return socket.create_connection(address, seconds)
    link = socket.socket(socket.AF_UNIX)
    try:
        link.connect(address)
    except OSError:
        link.close()
        raise
    return link


def _ask(
    address: str | tuple[str, int],
    key: bytes,
    place: Placement,
    limit: Limit,
    use_address: Callable[[str], None],
) -> bytes:
    """The other ranks' side. Rank 0 may not be there yet, or may still be in its last init."""
    where = "" if isinstance(address, str) else f" at {address[0]} port {address[1]}"
    state = f"missing: rank 0{where}"
    pause = 0.0005
    while limit.remaining() > 0:
        try:
            with _connect(address, max(limit.remaining(), 0.1)) as link:
                answer = (
                    _exchange(link, _HELLO.pack(key, place.size, place.rank), limit)
                    if _is_trusted(link)
                    else b""
                )
                if len(answer) > _ANSWER.size and answer.startswith(key):
                    return _read_answer(answer, link, place.rank, use_address)
            state = f"rank 0{where} does not answer, or is of another job (HCCL4PY_JOB_ID)"
        except (socket.gaierror, UnicodeError) as error:
            # On Kubernetes the name appears only with rank 0's pod.
            state = f"MASTER_ADDR, {address[0]!r}, does not resolve: {error}"
        except (ConnectionError, TimeoutError):
            pass
        except OSError as error:
            if error.errno not in (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN):
                raise
            state = f"rank 0{where} cannot be reached: {error.strerror}"
        if place.rank == 1:
            limit.warn_if_due(state)
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    raise limit.error(state, [0])


def _exchange(link: socket.socket, hello: bytes, limit: Limit) -> bytes:
    link.sendall(hello)
    answer = b""
    has_given_up = False
    while len(answer) < _MOST_ANSWER_BYTES:
        link.settimeout(1 if has_given_up else max(limit.remaining(), 0.001))
        try:
            arrived = _receive(link, _MOST_ANSWER_BYTES)
        except TimeoutError:
            if has_given_up:
                raise
            if has_given_up := limit.remaining() <= 0:
                # Only rank 0 knows who is missing.
                link.sendall(limit.error("").explanation.encode())
            continue
        if not arrived:
            break
        answer += arrived
    return answer


def _read_answer(
    answer: bytes, link: socket.socket, rank: int, use_address: Callable[[str], None]
) -> bytes:
    _, code, their_ip = _ANSWER.unpack_from(answer)
    body = answer[_ANSWER.size :]
    if code:
        explanation, peers = json.loads(body)
        raise HcclError(code, explanation=explanation, rank=rank, peers=peers)
    if link.family != socket.AF_UNIX:
        own = _own_ip(link)
        use_address(their_ip.rstrip(b"\0").decode() if own.is_loopback else str(own))
    return body
