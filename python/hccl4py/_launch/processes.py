"""What `hccl4py run` and spawn() share: the ranks' environment, and leaving no orphan."""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import signal
import socket
import subprocess
import termios
from collections.abc import Mapping

from .. import _core

MOST_RANKS = 1024


def rank_environments(size: int) -> list[dict[str, str]]:
    """Return the variables to add for each rank of a new job on this machine."""
    # A job id or port that is inherited from an outer job would make two inner ones clash.
    chosen: Mapping[str, str] = {} if "RANK" in os.environ else os.environ
    cores = len(os.sched_getaffinity(0))
    if quota := _core.cpu_quota_millicores():
        cores = min(cores, quota // 1000)
    threads = max(1, cores // size)
    shared = {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "HCCL4PY_JOB_ID": chosen.get("HCCL4PY_JOB_ID") or secrets.token_hex(8),
        "MASTER_ADDR": "127.0.0.1",  # These two are for torch.distributed.
        "MASTER_PORT": chosen.get("MASTER_PORT") or str(_free_port()),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
    }
    # An outer torchrun's store is not at this port.
    if "TORCHELASTIC_USE_AGENT_STORE" in os.environ:
        shared["TORCHELASTIC_USE_AGENT_STORE"] = "False"
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def describe_exit(status: int) -> str:
    """Put a Popen-style return code into words."""
    if status >= 0:
        return f"exited with status {status}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"


def is_stopped(child: int) -> bool:
    """Return whether a signal has stopped a child process."""
    news = os.waitid(os.P_PID, child, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return news is not None and news.si_code == os.CLD_STOPPED


def enter_group(group: int) -> None:
    """In a rank: join the job's process group, and give up the controlling terminal.

    The kernel stops a process that touches its controlling terminal from outside the foreground
    group. Without one, a rank can use a terminal on its standard streams like any other file.
    """
    os.setpgid(0, group)
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)


class ProcessFamily(contextlib.AbstractContextManager["ProcessFamily"]):
    """A process group that dies with this process, even if this process gets SIGKILL.

    The group's leader is a shell, which kills the group when a pipe from this process closes.
    """

    def __init__(self) -> None:
        self._leader = subprocess.Popen(
            [
                "/bin/sh",
                "-c",
                "trap '' INT TERM HUP QUIT TSTP USR1 USR2; echo; read _; kill -KILL 0",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            preexec_fn=os.setpgrp,
        )
        assert self._leader.stdout is not None
        self._leader.stdout.readline()
        self.id = self._leader.pid

    def send(self, number: signal.Signals) -> None:
        """Signal every process in the group."""
        os.killpg(self.id, number)

    def __exit__(self, *exception: object) -> None:
        self.send(signal.SIGKILL)
        self._leader.communicate()
