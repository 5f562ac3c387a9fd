"""A connection to the store that rank 0 serves; see store.py."""

from __future__ import annotations

import contextlib
import errno
import hmac
import json
import os
import select
import socket
from typing import Any

from .._enums import HcclResult
from .._errors import HcclError
from . import addresses, store
from .deadline import Deadline
from .variables import bad_environment

# Added to each wait, since a rank whose time is up still asks the store who is missing.
_GRACE_SECONDS = 1.0


class AbsentError(Exception):
    """Rank 0 is not there, for now. The text, if any, says more."""


class Client(contextlib.AbstractContextManager["Client"]):
    """Its methods are torch.distributed.Store's. All raise AbsentError."""

    def __init__(self, access: store.Access, deadline: Deadline) -> None:
        self._access = access
        self._deadline = deadline
        with contextlib.ExitStack() as cleanup:
            self._link = cleanup.enter_context(self._connect())
            self._shake_hands()
            cleanup.pop_all()

    def __exit__(self, *exception: object) -> None:
        self._link.close()

    def check(self, keys: list[str]) -> bool:
        return bool(self._ask("check", keys))

    def compare_set(self, key: str, expected: str, value: str) -> bytes:
        return str(self._ask("compare_set", key, expected, value)).encode()

    def delete_key(self, key: str) -> None:
        """Left to the closing of the connection, since a request may just have been interrupted."""

    def _connect(self) -> socket.socket:
        host, port = self._access.host, self._access.port
        targets: list[tuple[int, Any]] = [(socket.AF_UNIX, self._access.local_address)]
        if host:
            try:
                found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            except socket.gaierror as error:
                # On Kubernetes the name appears only with rank 0's pod.
                raise AbsentError(f"that name does not resolve: {error.strerror}") from None
            targets = [(family, target) for family, *_, target in found]
        failures = []
        for family, target in targets:
            with contextlib.ExitStack() as cleanup:
                link = cleanup.enter_context(socket.socket(family))
                if not (failure := self._try(link, target, len(targets) > 1)):
                    cleanup.pop_all()
                    return link
            failures.append(failure)
        if set(failures) <= {errno.ENETUNREACH, errno.EINVAL}:
            raise HcclError(
                HcclResult.HCCL_E_TCP_CONNECT,
                explanation=f"this machine has no route to rank 0's address, {host}",
            )
        raise AbsentError("" if errno.ECONNREFUSED in failures else os.strerror(failures[0]))

    def _try(self, link: socket.socket, target: Any, has_alternative: bool) -> int:
        """Return 0, or why it did not connect."""
        link.setblocking(False)
        # Lets rank 0 have its port even while this socket has drawn it.
        link.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        failure = link.connect_ex(target)
        if failure == errno.EINPROGRESS:
            seconds = min(self._deadline.remaining(), 3 if has_alternative else 10)
            if not _is_ready(link, select.POLLOUT, seconds):
                return errno.ETIMEDOUT
            failure = link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if failure:
            return failure
        # With nobody listening, TCP connects a socket to itself if it happens to draw that port.
        with addresses.caught():
            if link.getsockname() != link.getpeername() and not store.is_another_users(link):
                link.setblocking(True)
                return 0
        return errno.ECONNREFUSED

    def _shake_hands(self) -> None:
        access = self._access
        greeting, _, challenge = self._receive(store.MOST_HANDSHAKE_BYTES).partition(b" ")
        if greeting != store.GREETING:
            raise bad_environment(
                f"another program listens at {access.host} port {access.port}, where rank 0 "
                "should be; set HCCL4PY_PORT"
            )
        nonce = store.new_nonce()
        self._send(b" ".join([access.job_digest, nonce, access.proof(b"client", challenge, nonce)]))
        answer = self._receive(store.MOST_HANDSHAKE_BYTES)
        if answer == store.OTHER_JOB:
            raise AbsentError("the one there is of another job (HCCL4PY_JOB_ID, HCCL4PY_PORT)")
        if not hmac.compare_digest(answer, access.proof(b"server", challenge, nonce)):
            raise bad_environment(
                f"this rank and the rank 0 at {access.host} port {access.port} have different "
                f"secrets. {access.advice}"
            )

    def _ask(self, *request: object) -> object:
        self._send(json.dumps(request).encode())
        return json.loads(self._receive(1 << 24))

    def _send(self, line: bytes) -> None:
        with addresses.caught():
            self._link.sendall(line + b"\n", socket.MSG_NOSIGNAL)

    def _receive(self, most_bytes: int) -> bytes:
        line = b""
        while not line.endswith(b"\n") and len(line) <= most_bytes:
            if not _is_ready(self._link, select.POLLIN, self._deadline.remaining()):
                raise AbsentError("what listens there does not answer")
            arrived = b""
            with addresses.caught():
                arrived = self._link.recv(1 << 16)
            if not arrived:
                raise AbsentError("")
            line += arrived
        return line.strip()


def _is_ready(link: socket.socket, event: int, seconds: float) -> bool:
    poller = select.poll()
    poller.register(link, event)
    return bool(poller.poll(1000 * (max(seconds, 0) + _GRACE_SECONDS)))
