"""init(): from the launcher's environment to a communicator of all the ranks."""

from __future__ import annotations

import errno
import os
import time

from .. import _core, _devices
from .._communicator import Communicator
from .._enums import HcclResult
from .._errors import HcclError
from . import addresses, launchers, store, store_client
from .deadline import Deadline
from .launchers import Placement
from .rendezvous import Outcome, Rendezvous, repeated, secret_for_torchs_store
from .variables import bad_environment, number, text

# How long rank 0 stays to tell the others that the init has failed.
_FAILURE_SECONDS = 2.0

_from_table: Communicator | None = None


def join(timeout: float | None, config: _core.HcclCommConfig | None) -> Communicator:
    """Meet the other ranks."""
    place = launchers.detect()
    try:
        deadline = Deadline(timeout, place.source)
        join_by = _join_by_table if place.table else _join_by_root_info
        comm = join_by(place, deadline, timeout, config)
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
        Communicator._job_rank = place.rank
    return comm


def _join_by_root_info(
    place: Placement, deadline: Deadline, timeout: float | None, config: _core.HcclCommConfig | None
) -> Communicator:
    # A root info needs a device. Where no variable has the local rank, the rendezvous finds it.
    if place.local_rank_variable:
        _devices.thread_device(number(place.local_rank_variable) or 0, place.local_rank_variable)
    elif place.rank == 0:
        _devices.thread_device(0, "the local rank")
    root_info, local_rank = _meet(place, deadline)
    device = _devices.thread_device(local_rank, "this rank's place on its machine")
    return Communicator._of_job(
        range(place.size), place.rank, device, timeout, config, root_info=root_info
    )


def _meet(place: Placement, deadline: Deadline) -> Outcome:
    if place.size == 1:
        return Outcome(bytes(_core.get_root_info()), 0)
    access = store.Access(place.job)
    if place.spans_machines:
        address_variable, port_variable = place.master_variables
        host = addresses.master_host(address_variable)
        if text("TORCHELASTIC_USE_AGENT_STORE") == "True":
            return _meet_under_torchrun(host, place, deadline)
        access = store.Access(place.job, host, addresses.store_port(port_variable), *_core.secret())
    try:
        return (_follow if place.rank else _lead)(access, place, deadline)
    except OSError as error:
        if error.errno is None:  # A signal handler's.
            raise
        explanation = f"the root info could not be delivered: {error}"
        if error.errno == errno.EMFILE:
            explanation += f"; the limit is {os.sysconf('SC_OPEN_MAX')} descriptors (ulimit -n)"
        raise HcclError(HcclResult.HCCL_E_SYSCALL, explanation=explanation) from None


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
        client = dist.TCPStore(host, port, timeout=timedelta(seconds=max(deadline.remaining(), 1)))
        rendezvous = Rendezvous(
            dist.PrefixStore("hccl4py/init", client),
            host,
            place.rank,
            range(place.size),
            deadline,
            secret_for_torchs_store(spans_machines=True),
        )
        return rendezvous.follow() if place.rank else rendezvous.lead()
    except dist.DistError as error:
        raise HcclError(
            HcclResult.HCCL_E_TCP_CONNECT,
            explanation=f"torchrun's store at {host} port {port} failed: {error}",
        ) from error


def _lead(access: store.Access, place: Placement, deadline: Deadline) -> Outcome:
    try:
        server = store.Server(access)
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise
        if not access.host:
            raise repeated(0) from None
        state = "taken" if error.errno == errno.EADDRINUSE else "reserved for root"
        raise bad_environment(
            f"port {access.port} is {state} on rank 0's machine; set HCCL4PY_PORT"
        ) from None
    with server:
        try:
            outcome = Rendezvous(server, access.host, 0, range(place.size), deadline).lead(
                server.serve
            )
        except HcclError as error:
            server.finish(_FAILURE_SECONDS)
            if access.host and error.result == HcclResult.HCCL_E_TIMEOUT:
                error.explanation += f", which should come to {access.host} port {access.port}"
            raise
        server.finish(max(deadline.remaining(), _FAILURE_SECONDS))
        return outcome


def _follow(access: store.Access, place: Placement, deadline: Deadline) -> Outcome:
    """Rank 0 may not be there yet, may still be in its last init, or may be trying again."""
    where = f" at {access.host} port {access.port}" if access.host else ""
    told = ""
    while True:
        try:
            with store_client.Client(access, deadline) as client:
                return Rendezvous(
                    client, access.host, place.rank, range(place.size), deadline
                ).follow()
        except store_client.AbsentError as absence:
            reason = str(absence)
        state = f"missing: rank 0{where}; {reason}" if reason else f"missing: rank 0{where}"
        if deadline.remaining() <= 0:
            raise deadline.error(state, [0])
        # A reason may be a mistake that no wait will mend, so it is shown at once.
        if (reason and not told) or (place.rank == 1 and deadline.is_warning_due()):
            deadline.warn(told := state)
        time.sleep(deadline.pause(place.size))


def _join_by_table(
    place: Placement, deadline: Deadline, timeout: float | None, config: _core.HcclCommConfig | None
) -> Communicator:
    global _from_table
    if (first := _from_table) is not None and first.handle:
        # A chip allows one communicator from a table at a time, so that one introduces the next.
        root_info = first.broadcast_object(first._get_root_info() if first.rank == 0 else None)
        return Communicator._of_job(
            first.ranks, first.rank, first.device, timeout, config, root_info=root_info
        )
    size, _, physical_device, local_rank = _await_table(place, deadline)
    # A table names physical devices.
    physical = _devices.physical_devices()
    wanted = physical.index(physical_device) if physical_device in physical else local_rank
    device = _devices.thread_device(wanted, "this rank's place on its server")
    comm = Communicator._of_job(range(size), place.rank, device, timeout, config, table=place.table)
    if _core.needs_device_memory():
        _from_table = comm
    return comm


def _await_table(place: Placement, deadline: Deadline) -> tuple[int, int, int, int]:
    """Return its numbers of ranks and servers, and this rank's device and place on its server."""
    while True:
        try:
            return _core.read_rank_table(place.table, "", place.rank)
        except HcclError as error:
            if error.result != HcclResult.HCCL_E_AGAIN:
                raise
            if deadline.remaining() <= 0:
                raise deadline.error(error.explanation) from None
        time.sleep(0.1)
