"""Rank 0's address as the user wrote it, and this machine's address on the route to rank 0."""

from __future__ import annotations

import contextlib
import ipaddress
import re
import socket
from collections.abc import Iterator

from .variables import bad_environment, number, text

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

_HOST_NAME = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", re.ASCII)


def literal(host: str) -> IpAddress | None:
    """Return the IP address that `host` spells, None for a name."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
    return None


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or "localhost"."""
    ip = literal(host)
    return ip.is_loopback if ip else host.lower() == "localhost"


def usable_host(host: str) -> str:
    """Return the address or name in its usual form; "" for one that can never work."""
    if ip := literal(host):
        return "" if ip.is_multicast or str(ip) == "255.255.255.255" else str(ip)
    # No top-level domain is a number, so such a name is a mistyped address.
    return host if _HOST_NAME.fullmatch(host) and not re.fullmatch(r"[\d.]+", host) else ""


def master_host(variable: str) -> str:
    """Return the variable's address or name, or refuse one that can never work."""
    host = text(variable)
    if not host:
        raise bad_environment(
            f"the job spans machines, so {variable} must be the address of rank 0's"
        )
    if usable := usable_host(host):
        return usable
    raise bad_environment(
        f"{variable} is {host!r}, but must be one machine's name or IP address, with no port"
    )


def init_port(variable: str) -> int:
    """Return the port on which rank 0 listens in init(). `variable` holds torch's port."""
    if port := number("HCCL4PY_PORT", 1, 65535):
        return port
    if port := number(variable, 1, 65535):
        return port + 1 if port < 65535 else port - 1
    raise bad_environment("the job spans machines, so HCCL4PY_PORT or MASTER_PORT must be set")


def to_try(host: str, listens: bool, keeps_to_loopback: bool) -> tuple[list[str], str]:
    """Return the addresses to listen on or connect to for `host`, or else why there are none."""
    if not host or (listens and towards(host) == host):
        return [host], ""
    if listens and keeps_to_loopback and is_loopback(host):
        return [host if literal(host) else "127.0.0.1"], ""
    # A name, loopback or a forwarded address does not say where the other ranks will come in.
    if listens:
        return ["::" if socket.has_dualstack_ipv6() else "0.0.0.0"], ""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:  # On Kubernetes the name appears only with rank 0's pod.
        return [], f"that name does not resolve: {error.strerror}"
    return [str(target[0]) for *_, target in found], ""


def towards(host: str) -> str:
    """Return the local address of the route to `host`; "" for loopback or none. Sends nothing."""
    targets = []
    with _caught():
        targets = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    for family, kind, _, _, target in targets:
        with _caught(), socket.socket(family, kind) as probe:
            probe.connect(target)
            own = ipaddress.ip_address(probe.getsockname()[0].partition("%")[0])
            own = getattr(own, "ipv4_mapped", None) or own
            return "" if own.is_loopback else str(own)
    return ""


@contextlib.contextmanager
def _caught() -> Iterator[None]:
    """Suppress a system call's failure, but not an OSError that a signal handler raises."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
