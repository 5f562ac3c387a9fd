"""All-reduce between two hosts made of network namespaces, beside Open MPI and Gloo over TCP.

Usage: network.py   (needs root; prints Markdown)
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import peers
from cases import MIB, Case, name_size
from overheads import table

sys.path.append(str(peers.HERE.parent / "tests"))
from hosts import Hosts

CASES = [Case(0, "all_reduce", size) for size in (8, MIB, 16 * MIB)]
WORKER = [str(peers.HERE / "worker.py")]
ARGUMENT = json.dumps([case.for_worker() for case in CASES])
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def by_variables(hosts: Hosts, library: str, per_host: int) -> str:
    shared = {
        "WORLD_SIZE": str(2 * per_host),
        "MASTER_ADDR": hosts.addresses[0],
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": "net0",
    }
    command = [
        *["chrt", "-b", "0"] * (library == "Gloo"),
        sys.executable,
        *WORKER,
        library,
        ARGUMENT,
    ]
    ranks = [
        subprocess.Popen(
            [*hosts.prefix(rank // per_host), *command],
            env=ENVIRONMENT | shared | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        for rank in range(2 * per_host)
    ]
    try:
        return "".join(rank.communicate(timeout=300)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()


def by_open_mpi(hosts: Hosts, per_host: int) -> str:
    prefix = peers.MPIS["Open MPI"].prefix
    with tempfile.TemporaryDirectory() as directory:
        # In place of ssh. With a name of its own, the second host counts as another machine.
        agent = Path(directory, "agent")
        enter = " ".join(hosts.prefix(1))
        agent.write_text(
            f'#!/bin/sh\nshift\nexec {enter} unshare --uts sh -c "hostname second; $*"\n'
        )
        agent.chmod(0o755)
        flags = "--allow-run-as-root --bind-to none --mca pml ob1 --mca btl self,sm,tcp"
        flags += " --mca btl_tcp_if_include net0"
        flags += " --mca mpi_yield_when_idle 1" * (2 * per_host > peers.CORES)
        where = [
            "--prtemca",
            "plm_ssh_agent",
            str(agent),
            "-H",
            ",".join(f"{address}:{per_host}" for address in hosts.addresses),
        ]
        command = [
            *hosts.prefix(0),
            f"{prefix}/bin/mpiexec",
            *flags.split(),
            *where,
            f"{prefix}/bin/python",
            *WORKER,
            "mpi",
            ARGUMENT,
        ]
        environment = ENVIRONMENT | {"PATH": f"{prefix}/bin:{os.environ['PATH']}"}
        return subprocess.check_output(command, env=environment, text=True, timeout=300)


def compare(rounds: int = 5) -> str:
    """Return the table."""
    rows = []
    with Hosts(2) as hosts:
        for per_host in (1, 2):
            runs = [
                [
                    peers.read_times(output)
                    for output in (
                        by_variables(hosts, peers.OURS, per_host),
                        by_open_mpi(hosts, per_host),
                        by_variables(hosts, "Gloo", per_host),
                    )
                ]
                for _ in range(rounds)
            ]
            for index, case in enumerate(CASES):
                times = [statistics.median(run[each][index] for run in runs) for each in range(3)]
                rows.append(
                    (
                        str(per_host),
                        name_size(case.size_bytes),
                        *map(peers.name_time, times),
                        f"{times[1] / times[0]:.2f}",
                    )
                )
    return table(("Ranks per host", "Size", "hccl4py", "Open MPI", "Gloo", "Open MPI / ours"), rows)


if __name__ == "__main__":
    print(compare())
