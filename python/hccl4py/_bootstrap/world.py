"""init(): from the launcher's environment to a communicator of all the ranks."""

from __future__ import annotations

import hashlib
import os
import time
from pathlib import Path

from .. import _core, _devices
from .._communicator import Communicator
from .._enums import HcclResult
from .._errors import HcclError
from . import addresses, launchers
from .deadline import Deadline
from .introduction import Meeting, meet
from .launchers import Placement
from .machines import Outcome
from .rendezvous import Rendezvous
from .variables import bad_environment, number, text

_from_table: Communicator | None = None


def join(timeout: float | None, config: _core.HcclCommConfig | None) -> Communicator:
    """Meet the other ranks."""
    place = launchers.detect()
    try:
        deadline = Deadline(timeout, place.source)
        join_by = _join_by_table if place.table else _join_by_root_info
        comm, shared = join_by(place, deadline, timeout, config)
    except HcclError as error:
        error.rank = place.rank
        is_guessed_local = place.is_span_guessed and not place.spans_machines
        if is_guessed_local and error.result == HcclResult.HCCL_E_TIMEOUT:
            error.explanation += (
                f". Since {place.master_variables[0]} is loopback or not set, only this machine "
                "was looked at; if the job spans others, set it to rank 0's address on every rank"
            )
        error.explanation = f"{error.explanation.strip().rstrip('.')} ({place.source})".strip()
        raise
    if place.size != 1:
        Communicator._job, Communicator._job_rank = _identity(shared), place.rank
    return comm


def _identity(shared: bytes) -> int:
    return int.from_bytes(hashlib.sha256(shared).digest()[:8], "little")


def _join_by_root_info(
    place: Placement, deadline: Deadline, timeout: float | None, config: _core.HcclCommConfig | None
) -> tuple[Communicator, bytes]:
    """Return the communicator and the invitation, whose bytes tell this job from others."""
    # A root info needs a device. Where no variable has the local rank, the rendezvous finds it.
    if place.device_variable:
        _devices.thread_device(number(place.device_variable) or 0, place.device_variable)
    elif place.rank == 0:
        _devices.thread_device(0, "the local rank")
    invitation, local_rank = _meet(place, deadline)
    device = _devices.thread_device(local_rank, "this rank's place on its machine")
    comm = Communicator._of_job(
        range(place.size), place.rank, device, timeout, config, invitation=invitation
    )
    return comm, invitation


def _meet(place: Placement, deadline: Deadline) -> Outcome:
    if place.size == 1:
        return Outcome(bytes(_core.get_root_info()), 0)
    if not place.spans_machines:
        return _meet_at("", 0, place, deadline)
    address_variable, port_variable = place.master_variables
    host = addresses.master_host(address_variable)
    if text("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _meet_under_torchrun(host, place, deadline)
    return _meet_at(host, addresses.init_port(port_variable), place, deadline)


def _meet_at(host: str, port: int, place: Placement, deadline: Deadline) -> Outcome:
    who = place.job, place.rank, place.size, place.source
    return meet(Meeting(host, port, *who, "HCCL4PY_JOB_ID", "HCCL4PY_PORT"), deadline)


def _meet_under_torchrun(host: str, place: Placement, deadline: Deadline) -> Outcome:
    from datetime import timedelta

    try:
        import torch.distributed as dist
    except ImportError as error:
        raise bad_environment(
            f"ranks under torchrun meet through its store, which needs torch here too ({error}); "
            "install it, or unset TORCHELASTIC_USE_AGENT_STORE to use a port of hccl4py's own"
        ) from None
    port = number("MASTER_PORT", 1, 65535) or 0
    try:
        client = dist.TCPStore(
            host, port, timeout=timedelta(seconds=min(max(deadline.remaining(), 1), 3600))
        )
        rendezvous = Rendezvous(
            dist.PrefixStore("hccl4py/init", client),
            host,
            place.rank,
            range(place.size),
            deadline,
            is_trusted=True,
        )
        return rendezvous.follow() if place.rank else rendezvous.lead()
    except dist.DistError as error:
        raise HcclError(
            HcclResult.HCCL_E_TCP_CONNECT,
            explanation=f"torchrun's store at {host} port {port} failed: {error}",
        ) from error


def _join_by_table(
    place: Placement, deadline: Deadline, timeout: float | None, config: _core.HcclCommConfig | None
) -> tuple[Communicator, bytes]:
    global _from_table
    if (first := _from_table) is not None and first.handle:
        # A chip allows one communicator from a table at a time, so later ones use an invitation.
        invitation = first.broadcast_object(first._invite() if first.rank == 0 else None)
        comm = Communicator._of_job(
            first.ranks, first.rank, first.device, timeout, config, invitation=invitation
        )
        return comm, invitation
    size, _, physical_device, local_rank = _await_table(place, deadline)
    # A table names physical devices.
    physical = _devices.physical_devices()
    wanted = physical.index(physical_device) if physical_device in physical else local_rank
    device = _devices.thread_device(wanted, "this rank's place on its server")
    comm = Communicator._of_job(range(size), place.rank, device, timeout, config, table=place.table)
    if _core.needs_device_memory():
        _from_table = comm
    return comm, Path(place.table).read_bytes() + os.fsencode(text("HCCL4PY_JOB_ID"))


def _await_table(place: Placement, deadline: Deadline) -> tuple[int, int, int, int]:
    """Return the table's numbers of ranks and servers, and this rank's device and local rank."""
    while True:
        try:
            return _core.read_rank_table(place.table, "", place.rank)
        except HcclError as error:
            if error.result != HcclResult.HCCL_E_AGAIN:
                raise
            if deadline.remaining() <= 0:
                raise deadline.error(error.explanation) from None
        time.sleep(0.1)
