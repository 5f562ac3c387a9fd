"""The contenders: how each is installed, and how it is launched at its best."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ENVIRONMENTS = HERE.parent / "build" / "peers"
CORES = len(os.sched_getaffinity(0))
OURS = "hccl4py"


@dataclass(frozen=True)
class Mpi:
    """An MPI from PyPI, in an environment of its own. No rank is bound to a core."""

    package: str
    flags: str
    variables: dict[str, str]
    crowded_flags: str
    crowded_variables: dict[str, str]

    @property
    def prefix(self) -> Path:
        return ENVIRONMENTS / self.package

    def install(self) -> None:
        if (self.prefix / "bin" / "mpiexec").exists():
            return
        subprocess.run([sys.executable, "-m", "venv", self.prefix], check=True)
        wanted = [self.package, "mpi4py", f"numpy=={metadata.version('numpy')}"]
        subprocess.run([self.prefix / "bin" / "pip", "install", "-q", *wanted], check=True)

    def version(self) -> str:
        query = f"from importlib.metadata import version; print(version('{self.package}'))"
        return subprocess.check_output([self.prefix / "bin/python", "-c", query], text=True).strip()


MPIS = {
    "Open MPI": Mpi(
        "openmpi",
        "--allow-run-as-root --bind-to none --mca pml ob1 --mca btl self,sm",
        {},
        "--map-by :OVERSUBSCRIBE --mca mpi_yield_when_idle 1",
        {},
    ),
    "MPICH": Mpi(
        "mpich",
        "-launcher fork -hosts 127.0.0.1",
        {"UCX_TLS": "self,sm"},
        "",
        # With the heavy yield alone, this build spins through its whole time slice.
        {
            "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
            "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
            "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "1",
        },
    ),
    "Intel MPI": Mpi(
        "impi-rt",
        "-bootstrap fork -hosts 127.0.0.1",
        {"I_MPI_FABRICS": "shm", "I_MPI_HYDRA_IFACE": "lo", "I_MPI_PIN": "0"},
        "",
        {"I_MPI_WAIT_MODE": "1"},
    ),
}
CONTENDERS = [OURS, *MPIS, "Gloo"]


def versions() -> dict[str, str]:
    """Return each peer's version."""
    return {name: mpi.version() for name, mpi in MPIS.items()} | {
        "Gloo": f"torch {metadata.version('torch')}"
    }


def launch(contender: str, ranks: int, cases: list[dict[str, object]]) -> list[float | None]:
    """Run the cases in one job, and return each one's microseconds per call."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    arguments = [
        str(HERE / "worker.py"),
        "mpi" if contender in MPIS else contender,
        json.dumps(cases),
    ]
    if mpi := MPIS.get(contender):
        is_crowded = ranks > CORES
        flags = f"{mpi.flags} {mpi.crowded_flags * is_crowded}".split()
        environment |= mpi.variables | (mpi.crowded_variables if is_crowded else {})
        environment["PATH"] = f"{mpi.prefix}/bin:{environment['PATH']}"
        command = [
            f"{mpi.prefix}/bin/mpiexec",
            *flags,
            "-n",
            str(ranks),
            f"{mpi.prefix}/bin/python",
        ]
    else:
        command = [sys.executable, "-m", "hccl4py", "run", "-n", str(ranks)]
    if contender == "Gloo":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
        command = ["chrt", "-b", "0", *command]
    return read_times(
        subprocess.run(
            [*command, *arguments],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
            check=True,
            timeout=900,
        ).stdout
    )


def read_times(output: str) -> Any:
    """Find the worker's line among whatever else a launcher prints."""
    return next(json.loads(line[6:]) for line in output.splitlines() if line.startswith("TIMES "))


def name_time(microseconds: float | None) -> str:
    """Return it with about three significant digits."""
    if microseconds is None:
        return ""
    return f"{microseconds:,.{2 if microseconds < 10 else 1 if microseconds < 100 else 0}f}"
