"""Calls between hosts made of network namespaces, beside Open MPI and Gloo over TCP.

Usage: network.py [limited|open]   (needs root; prints Markdown)
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import peers
from cases import KIB, MIB, Case, name_size
from overheads import table
from worker import STREAM

sys.path.append(str(peers.HERE.parent / "tests" / "support"))
from hosts import Hosts, ip

WORKER = str(peers.HERE / "worker.py")
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
RATE = 50_000_000
LARGE = 6 * MIB
UNENCRYPTED = "hccl4py, unencrypted"
# Its `han` module is several times slower here, and its own choices suit only short, fast links.
OPEN_MPI = "--mca coll ^han"
OPEN_MPI_PIPELINED = f"{OPEN_MPI} --mca coll_tuned_use_dynamic_rules 1" + "".join(
    f" --mca coll_tuned_{name} {value}"
    for name, value in {
        "bcast_algorithm": "pipeline",
        "bcast_algorithm_segmentsize": 64 * KIB,
        "reduce_algorithm": "pipeline",
        "reduce_algorithm_segmentsize": 64 * KIB,
        "allreduce_algorithm": "ring",
        "allgather_algorithm": "ring",
    }.items()
)


class Cluster(NamedTuple):
    """`delay` is one way, in seconds."""

    hosts: int
    per_host: int
    delay: float
    cases: list[Case]

    def limit(self, case: Case) -> float:
        """Return the microseconds for the fewest bytes on the busiest link, plus the delay."""
        share = (self.hosts - 1) / self.hosts
        copies = {"all_reduce": 2 * share, "all_gather": share, "reduce_scatter": share}
        once = self.delay + case.size_bytes * copies.get(case.operation, 1) / RATE
        if case.operation == "stream":
            return 1e6 * (self.delay + STREAM * case.size_bytes / RATE)
        return 1e6 * (2 * self.delay if case.operation == "ping_pong" else once)


def _from_rest(*operations: str, size_bytes: int = LARGE) -> list[Case]:
    return [Case(0, operation, size_bytes, "from rest") for operation in operations]


_ROOTED = _from_rest("broadcast", "reduce", "all_reduce")
_TRANSFERS = _from_rest("ping_pong", size_bytes=20 * KIB) + _from_rest("stream", size_bytes=KIB)
LIMITED = [
    Cluster(2, 1, 0, _ROOTED),
    Cluster(4, 1, 0, _ROOTED),
    Cluster(4, 2, 0, _ROOTED),
    Cluster(8, 1, 0, _ROOTED + _from_rest("all_gather", "reduce_scatter")),
    Cluster(2, 1, 0.02, _ROOTED + _TRANSFERS),
    Cluster(4, 1, 0.02, _ROOTED),
    Cluster(8, 1, 0.02, _ROOTED),
]
_ALL_REDUCE = [Case(0, "all_reduce", size) for size in (8, 100 * KIB, MIB, 16 * MIB)]
_COPIES = [Case(0, operation, 16 * MIB) for operation in ("broadcast", "all_gather")]
OPEN = [
    Cluster(2, 1, 0, [*_ALL_REDUCE, *_COPIES, Case(0, "ping_pong", KIB)]),
    Cluster(2, 2, 0, _ALL_REDUCE),
]


def _arguments(library: str, cluster: Cluster) -> list[str]:
    return [WORKER, library, json.dumps([case.for_worker() for case in cluster.cases])]


def by_variables(hosts: Hosts, cluster: Cluster, contender: str) -> list[float]:
    size = cluster.hosts * cluster.per_host
    shared = {
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": hosts.addresses[0],
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": "net0",
        "HCCL4PY_SECRET": os.urandom(16).hex(),
        "HCCL4PY_ENCRYPT": "0" if contender == UNENCRYPTED else "1",
    }
    command = ["chrt", "-b", "0", sys.executable, *_arguments("Gloo", cluster)]
    if contender != "Gloo":
        command = [sys.executable, *_arguments(peers.OURS, cluster)]
    ranks = [
        subprocess.Popen(
            [*hosts.prefix(rank // cluster.per_host), *command],
            env=ENVIRONMENT | shared | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if contender == "Gloo" else None,
            text=True,
        )
        for rank in range(size)
    ]
    try:
        return peers.read_times("".join(rank.communicate(timeout=300)[0] for rank in ranks))
    finally:
        for rank in ranks:
            rank.kill()


def by_open_mpi(hosts: Hosts, cluster: Cluster, tuning: str) -> list[float]:
    prefix = peers.MPIS["Open MPI"].prefix
    with tempfile.TemporaryDirectory() as directory:
        # In place of ssh. With a name of its own, each host counts as another machine.
        agent = Path(directory, "agent")
        stem = hosts.names[0].removesuffix("0")
        agent.write_text(
            "#!/bin/sh\nindex=$((${1##*.} - 1))\nshift\n"
            f'exec ip netns exec {stem}$index unshare --uts sh -c "hostname host$index; $*"\n'
        )
        agent.chmod(0o755)
        flags = "--allow-run-as-root --bind-to none --mca pml ob1 --mca btl self,sm,tcp"
        flags += f" --mca btl_tcp_if_include net0 {tuning} --prtemca plm_ssh_no_tree_spawn 1"
        flags += " --mca mpi_yield_when_idle 1" * (cluster.hosts * cluster.per_host > peers.CORES)
        places = ",".join(f"{address}:{cluster.per_host}" for address in hosts.addresses)
        launch = [f"{prefix}/bin/mpiexec", *flags.split(), "--prtemca", "plm_ssh_agent", str(agent)]
        program = ["-H", places, f"{prefix}/bin/python", *_arguments("mpi", cluster)]
        output = subprocess.check_output(
            [*hosts.prefix(0), *launch, *program],
            env=ENVIRONMENT | {"PATH": f"{prefix}/bin:{os.environ['PATH']}"},
            text=True,
            timeout=300,
        )
    return peers.read_times(output)


def measure(
    cluster: Cluster, is_limited: bool, contenders: list[str], rounds: int
) -> dict[str, list[float]]:
    """Return each contender's median for each case. Open MPI counts at its better setting."""
    runs: dict[str, list[list[float]]] = {}
    with Hosts(cluster.hosts) as hosts, contextlib.ExitStack() as stack:
        for name in hosts.names[:-1]:
            ip("-n", name, "route", "replace", "192.0.2.0/24", "dev", "net0", "congctl", "cubic")
            ip("netns", "exec", name, "sysctl", "net.ipv4.tcp_slow_start_after_idle=0")
        if is_limited:
            hosts.limit_rate(RATE)
        if cluster.delay:
            stack.enter_context(hosts.impaired(cluster.delay))
        for _, name in itertools.product(range(rounds), contenders):
            launch = by_open_mpi if name.startswith(OPEN_MPI) else by_variables
            runs.setdefault(name, []).append(launch(hosts, cluster, name))
    times = {
        name: list(map(statistics.median, zip(*each, strict=True))) for name, each in runs.items()
    }
    settings = [times.pop(name) for name in contenders if name.startswith(OPEN_MPI)]
    return times | {"Open MPI": [min(each) for each in zip(*settings, strict=True)]}


def _describe(cluster: Cluster, case: Case) -> tuple[str, ...]:
    return f"{cluster.hosts} x {cluster.per_host}", case.operation, name_size(case.size_bytes)


def on_limited_links() -> str:
    """Return the table, in milliseconds."""
    rows = []
    names = (peers.OURS, "Open MPI", "Gloo")
    for cluster in LIMITED:
        times = measure(cluster, True, [peers.OURS, OPEN_MPI, OPEN_MPI_PIPELINED, "Gloo"], 1)
        for index, case in enumerate(cluster.cases):
            row = [*(times[name][index] for name in names), cluster.limit(case)]
            rows.append(
                (
                    f"{2000 * cluster.delay:.0f}",
                    *_describe(cluster, case),
                    *(f"{time / 1000:,.0f}" for time in row),
                    f"{row[-1] / row[0]:.2f}",
                    f"{min(row[1:3]) / row[0]:.2f}",
                )
            )
    head = ("Round trip", "Hosts x ranks", "Call", "Size", *names, "Limit", "Of the limit", "Ratio")
    return table(head, rows)


def on_open_links(rounds: int = 5) -> str:
    """Return the table, in microseconds."""
    rows = []
    names = (peers.OURS, UNENCRYPTED, "Open MPI", "Gloo")
    for cluster in OPEN:
        contenders = [peers.OURS, UNENCRYPTED, OPEN_MPI, OPEN_MPI_PIPELINED, "Gloo"]
        times = measure(cluster, False, contenders, rounds)
        for index, case in enumerate(cluster.cases):
            row = [times[name][index] for name in names]
            ratios = (f"{min(row[2:]) / own:.2f}" for own in row[:2])
            rows.append((*_describe(cluster, case), *map(peers.name_time, row), *ratios))
    return table(("Hosts x ranks", "Call", "Size", *names, "Ratio", "Ratio, unencrypted"), rows)


if __name__ == "__main__":
    for kind in sys.argv[1:] or ("limited", "open"):
        print({"limited": on_limited_links, "open": on_open_links}[kind]())
