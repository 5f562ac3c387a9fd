"""Test hosts: network namespaces, each joined by a veth to a bridge in one more."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from harness import Child


def ip(*arguments):
    return subprocess.run(
        ["ip", *map(str, arguments)], check=True, capture_output=True, text=True
    ).stdout


class Hosts(contextlib.ExitStack):
    """Raises OSError or CalledProcessError where namespaces are not permitted."""

    def __init__(self, count):
        super().__init__()
        stem = f"hccl4py-{os.urandom(4).hex()}"
        self.names = [f"{stem}-{index}" for index in range(count + 1)]
        self.addresses = [f"192.0.2.{index + 1}" for index in range(count)]
        with contextlib.ExitStack() as made:
            for name in self.names:
                ip("netns", "add", name)
                made.callback(ip, "netns", "delete", name)
                ip("-n", name, "link", "set", "lo", "up")
            switch = self.names[-1]
            ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
            for index, address in enumerate(self.addresses):
                veth = f"port{index} up master bridge0 type veth peer name net0"
                ip("-n", switch, "link", "add", *veth.split(), "netns", self.names[index])
                ip("-n", self.names[index], "address", "add", f"{address}/24", "dev", "net0")
                ip("-n", self.names[index], "link", "set", "net0", "up")
            self.enter_context(made.pop_all())

    def prefix(self, host):
        return ["ip", "netns", "exec", self.names[host]]

    def set_link(self, host, state):
        ip("-n", self.names[-1], "link", "set", f"port{host}", state)

    def bytes_sent(self, host):
        return int(
            ip("netns", "exec", self.names[host], "cat", "/sys/class/net/net0/statistics/tx_bytes")
        )

    def limit_rate(self, bytes_per_second):
        """Of each host's link, in both directions, for good."""
        shape = [
            "root",
            "tbf",
            "rate",
            f"{bytes_per_second}bps",
            "burst",
            "96kb",
            "latency",
            "100ms",
        ]
        for host, name in enumerate(self.names[:-1]):
            ip("netns", "exec", name, "tc", "qdisc", "add", "dev", "net0", *shape)
            ip("netns", "exec", self.names[-1], "tc", "qdisc", "add", "dev", f"port{host}", *shape)

    @contextlib.contextmanager
    def impaired(self, delay=0.0, loss=0.0):
        """Within the block, each packet takes `delay` seconds, and a share `loss` never arrives."""
        ports = [f"port{host}" for host in range(len(self.addresses))]
        program = [
            sys.executable,
            Path(__file__).with_name("slow_switch.py"),
            str(delay),
            str(loss),
        ]
        with subprocess.Popen(
            [*self.prefix(-1), *program, *ports], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as switch:
            assert switch.stdout.readline()
            ip("-n", self.names[-1], "link", "set", "bridge0", "down")
            try:
                yield
            finally:
                ip("-n", self.names[-1], "link", "set", "bridge0", "up")

    @contextlib.contextmanager
    def dropping(self, host):
        """Within the block, no packet reaches the host."""
        qdisc = ["netns", "exec", self.names[-1], "tc", "qdisc"]
        ip(*qdisc, "replace", "dev", f"port{host}", "root", "pfifo", "limit", 0)
        try:
            yield
        finally:
            ip(*qdisc, "del", "dev", f"port{host}", "root")


@contextlib.contextmanager
def spread(hosts, placement, function, *args, **variables):
    """Give the Child of each rank; `placement` is each one's host."""
    shared = {
        "WORLD_SIZE": str(len(placement)),
        "MASTER_ADDR": hosts.addresses[placement[0]],
        "MASTER_PORT": "29500",
        **variables,
    }
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Child(function, *args, prefix=hosts.prefix(host), RANK=str(rank), **shared)
            )
            for rank, host in enumerate(placement)
        ]


def spread_results(hosts, placement, function, *args, **variables):
    with spread(hosts, placement, function, *args, **variables) as ranks:
        return [rank.result() for rank in ranks]
