"""init()'s own key-value store, which rank 0 serves while it waits for the other ranks.

On one machine it is an abstract socket, open to the same user. Between machines it is a TCP port,
where both ends first prove that they know the job's secret:

    server: GREETING CHALLENGE    client: JOB NONCE PROOF    server: its PROOF, or why not

After that, each request and each reply is a line of JSON. A key that a client has made lasts as
long as its connection.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import json
import os
import selectors
import socket
import struct
import sys
import time
from dataclasses import dataclass, field

from . import addresses

GREETING = b"hccl4py-store-1"
OTHER_JOB, OTHER_SECRET = b"other-job", b"other-secret"
MOST_HANDSHAKE_BYTES = 256

# With more connections than this that have proved nothing, newcomers wait in the backlog until the
# oldest has had its time to answer. A real client comes again if it is dropped.
_MOST_UNAUTHENTICATED = 128
_ANSWER_SECONDS = 0.25
_SEND_SECONDS = 10


@dataclass(frozen=True)
class Access:
    """Where a job's store is, and what lets one in."""

    job: str
    host: str = ""
    """Empty for a job on one machine."""
    port: int = 0
    secret: bytes = field(default=b"", repr=False)
    advice: str = ""
    """For a rank whose secret is refused."""

    @property
    def job_digest(self) -> bytes:
        return hashlib.sha256(os.fsencode(self.job)).hexdigest()[:32].encode()

    @property
    def local_address(self) -> bytes:
        return b"\0hccl4py-init-%d-%s" % (os.geteuid(), self.job_digest)

    def proof(self, role: bytes, challenge: bytes, nonce: bytes) -> bytes:
        """Return what only an end that has the secret can say."""
        message = b" ".join([GREETING, role, self.job_digest, challenge, nonce])
        return hmac.digest(self.secret, message, "sha256").hex().encode()


def new_nonce() -> bytes:
    """Return a word that has never been used."""
    return os.urandom(16).hex().encode()


def is_another_users(link: socket.socket) -> bool:
    """Return whether the kernel knows the other end to be another user's."""
    if link.family != socket.AF_UNIX:
        return False
    _, uid, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid != os.geteuid())


@dataclass
class _Connection:
    challenge: bytes = field(default_factory=new_nonce)
    since: float = field(default_factory=time.monotonic)
    received: bytes = b""
    keys: set[str] = field(default_factory=set)


class Server(contextlib.ExitStack):
    """The store itself. Its methods are torch.distributed.Store's. Raises OSError."""

    def __init__(self, access: Access) -> None:
        super().__init__()
        self._access = access
        self._values: dict[str, str] = {}
        self._unauthenticated: dict[socket.socket, _Connection] = {}
        self._clients: dict[socket.socket, _Connection] = {}
        self._has_refused = False
        self._listener = self.enter_context(_listen(access))
        self._listener.setblocking(False)
        self._selector = self.enter_context(selectors.PollSelector())
        self._selector.register(self._listener, selectors.EVENT_READ)
        self.callback(self._drop_all)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def compare_set(self, key: str, expected: str, value: str) -> bytes:
        if self._values.get(key, "") == expected:
            self._values[key] = value
        return self._values.get(key, expected).encode()

    def delete_key(self, key: str) -> None:
        self._values.pop(key, None)

    def serve(self, seconds: float) -> None:
        """Answer what has arrived, waiting this long if nothing has."""
        for ready, _ in self._selector.select(seconds):
            link = ready.fileobj
            assert isinstance(link, socket.socket)
            if link is self._listener:
                self._accept()
            elif link in self._unauthenticated or link in self._clients:
                self._hear(link)

    def finish(self, seconds: float) -> None:
        """Free the address, and serve those who still have a key until they have seen the end."""
        self._selector.unregister(self._listener)
        self._listener.close()
        end = time.monotonic() + seconds
        while time.monotonic() < end and any(
            key in self._values for client in self._clients.values() for key in client.keys
        ):
            self.serve(0.05)

    def _accept(self) -> None:
        if len(self._unauthenticated) == _MOST_UNAUTHENTICATED:
            link, oldest = next(iter(self._unauthenticated.items()))
            if time.monotonic() - oldest.since < _ANSWER_SECONDS:
                return time.sleep(0.001)
            self._drop(link)
        try:
            link, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return None
        connection = self._unauthenticated[link] = _Connection()
        self._selector.register(link, selectors.EVENT_READ)
        if is_another_users(link):
            return self._drop(link)
        # The kernel's own time-out, since Python's would look like a signal handler's exception.
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_SECONDS, 0))
        link.setblocking(True)
        return _send(link, GREETING + b" " + connection.challenge)

    def _hear(self, link: socket.socket) -> None:
        connection = self._clients.get(link) or self._unauthenticated[link]
        arrived = b""
        with addresses.caught():
            arrived = link.recv(1 << 16)
        connection.received += arrived
        is_client = link in self._clients
        if not arrived or (not is_client and len(connection.received) > MOST_HANDSHAKE_BYTES):
            self._drop(link)
        elif arrived.endswith(b"\n"):
            line, connection.received = connection.received, b""
            (self._answer if is_client else self._authenticate)(link, line)

    def _authenticate(self, link: socket.socket, line: bytes) -> None:
        job, nonce, proof = [*line.split(), b"", b"", b""][:3]
        challenge = self._unauthenticated[link].challenge
        if job != self._access.job_digest:
            _send(link, OTHER_JOB)
        elif not hmac.compare_digest(proof, self._access.proof(b"client", challenge, nonce)):
            _send(link, OTHER_SECRET)
            if not self._has_refused:
                words = "init refused a process that does not have this rank's secret"
                print(f"hccl4py: {words}", file=sys.stderr)
            self._has_refused = True
        else:
            self._clients[link] = self._unauthenticated.pop(link)
            return _send(link, self._access.proof(b"server", challenge, nonce))
        return self._drop(link)

    def _answer(self, link: socket.socket, line: bytes) -> None:
        method, key, *rest = json.loads(line)
        reply: object
        if method == "check":
            reply = self.check(key)
        else:
            is_new = key not in self._values
            reply = self.compare_set(key, *rest).decode()
            if is_new and key in self._values:
                self._clients[link].keys.add(key)
        _send(link, json.dumps(reply).encode())

    def _drop(self, link: socket.socket) -> None:
        for key in (self._clients.pop(link, None) or self._unauthenticated.pop(link)).keys:
            self.delete_key(key)
        self._selector.unregister(link)
        link.close()

    def _drop_all(self) -> None:
        for link in [*self._unauthenticated, *self._clients]:
            self._drop(link)


def _listen(access: Access) -> socket.socket:
    if not access.host:
        return socket.create_server(access.local_address, family=socket.AF_UNIX, backlog=4096)
    # A name, loopback or a forwarded address does not say where the other ranks will come in.
    if (ip := addresses.literal(access.host)) and addresses.towards(access.host) == access.host:
        family = socket.AF_INET6 if ip.version == 6 else socket.AF_INET
        return socket.create_server((access.host, access.port), family=family, backlog=4096)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", access.port), family=family, backlog=4096, dualstack_ipv6=both)


def _send(link: socket.socket, line: bytes) -> None:
    """A connection that has failed is dropped when it is next read."""
    with addresses.caught():
        link.sendall(line + b"\n", socket.MSG_NOSIGNAL)
