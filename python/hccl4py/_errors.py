"""The two exceptions. Their text is put together only when it is asked for."""

from __future__ import annotations

from collections.abc import Iterable

from . import _core
from ._enums import HcclResult
from ._words import name_ranks, quoted

_CHECK_LOG = "see the CANN log (~/ascend/log)"
_CHECK_NETWORK = "check the network between the machines, and HCCL_SOCKET_IFNAME"
_CHECK_DEVICE_NETWORK = "check the NPUs' network links and addresses (hccn_tool)"
_FREE_MEMORY = "free some memory, raise the limit, or lower HCCL_BUFFSIZE"
_FIND_LATE_RANK = (
    "find the rank that failed first or came late: `hccl4py status` shows it while the job waits, "
    "and HCCL's heartbeat writes it to each rank's log (~/ascend/log)"
)
_CHECK_TABLE = "run `hccl4py check-table --chip`, and compare the table's addresses with hccn_tool"
_FREE_PORT = (
    "if processes share a machine or an NPU, set HCCL_HOST_SOCKET_PORT_RANGE=auto and "
    "HCCL_NPU_SOCKET_PORT_RANGE=auto; otherwise end the earlier job that holds the port"
)
_CHECK_PEER_AND_LINK = f"look whether that peer ended first; if not, {_CHECK_DEVICE_NETWORK}"

# For an error of CANN's that has no published code.
_NEXT_STEPS: dict[int, str] = {
    HcclResult.HCCL_E_PARA: f"check the arguments and the HCCL_ variables, and {_CHECK_LOG}",
    HcclResult.HCCL_E_PTR: "pass a live communicator, a stream, and buffers that are not null",
    HcclResult.HCCL_E_MEMORY: _FREE_MEMORY,
    HcclResult.HCCL_E_INTERNAL: f"check the rank table if there is one, and {_CHECK_LOG}",
    HcclResult.HCCL_E_NOT_SUPPORT: "`hccl4py selftest` lists what this library supports",
    HcclResult.HCCL_E_NOT_FOUND: "check the name; for a rank table, run `hccl4py check-table`",
    HcclResult.HCCL_E_UNAVAIL: f"look for a port or a device that is taken, and {_CHECK_LOG}",
    HcclResult.HCCL_E_SYSCALL: "check this process's limits (ulimit -a)",
    HcclResult.HCCL_E_TIMEOUT: _FIND_LATE_RANK,
    HcclResult.HCCL_E_OPEN_FILE_FAILURE: "check the file's path and permissions",
    HcclResult.HCCL_E_TCP_CONNECT: _CHECK_NETWORK,
    HcclResult.HCCL_E_ROCE_CONNECT: _CHECK_DEVICE_NETWORK,
    HcclResult.HCCL_E_TCP_TRANSFER: _CHECK_NETWORK,
    HcclResult.HCCL_E_ROCE_TRANSFER: _CHECK_DEVICE_NETWORK,
    HcclResult.HCCL_E_RUNTIME: "check that this thread has a device, and that the handles are live",
    HcclResult.HCCL_E_DRV: "check the driver (npu-smi info)",
    HcclResult.HCCL_E_PROFILING: "run without profiling",
    HcclResult.HCCL_E_NETWORK: _CHECK_NETWORK,
    HcclResult.HCCL_E_AGAIN: "try again",
    HcclResult.HCCL_E_REMOTE: _CHECK_PEER_AND_LINK,
    HcclResult.HCCL_E_SUSPENDING: "resume the communicator, or make a new one",
    HcclResult.HCCL_E_OPRETRY_FAIL: _CHECK_DEVICE_NETWORK,
    HcclResult.HCCL_E_OOM: _FREE_MEMORY,
}

# The codes that CANN publishes, and puts in its explanations.
_CANN_CURES = {
    "EI0001": "mend the environment variable that is named",
    "EI0002": _FIND_LATE_RANK,
    "EI0004": _CHECK_TABLE,
    "EI0005": "make every rank pass the same operator, count, type and op",
    "EI0006": f"{_FIND_LATE_RANK}; if none did, compare the NPUs' TLS settings (hccn_tool)",
    "EI0007": "close communicators and streams that are no longer needed",
    "EI0008": "install the same CANN on every machine; `hccl4py info` shows each one's",
    "EI0009": _CHECK_DEVICE_NETWORK,
    "EI0010": "check the NPUs' health (npu-smi info), or try HCCL_INTRA_ROCE_ENABLE=1",
    "EI0011": _FREE_MEMORY,
    "EI0012": "look whether that peer ended first, and that the buffers were whole and still alive",
    "EI0013": _CHECK_PEER_AND_LINK,
    "EI0014": _CHECK_TABLE,
    "EI0015": f"check that every rank came to the init; then {_CHECK_NETWORK}",
    "EI0017": _CHECK_TABLE,
    "EI0018": _CHECK_PEER_AND_LINK,
    "EI0019": _FREE_PORT,
    "EI0020": _FREE_PORT,
    "EJ0001": "end the last job's processes on this NPU (npu-smi info), wait 10 s, and try again",
    "EJ0002": _CHECK_DEVICE_NETWORK,
    "EJ0003": _FREE_PORT,
    "EJ0004": _CHECK_TABLE,
}

# ACL has hundreds of codes. These few say what went wrong better than RUNTIME does.
_ACL_CAUSES: dict[int, HcclResult] = {
    100000: HcclResult.HCCL_E_PARA,
    107000: HcclResult.HCCL_E_PARA,
    107020: HcclResult.HCCL_E_TIMEOUT,
    207000: HcclResult.HCCL_E_NOT_SUPPORT,
    207001: HcclResult.HCCL_E_MEMORY,
    507048: HcclResult.HCCL_E_TIMEOUT,
    507057: HcclResult.HCCL_E_REMOTE,
}


def named_result(code: int) -> int:
    """Return the HcclResult for a code, or the plain int if the enum lacks it."""
    try:
        return HcclResult(code)
    except ValueError:
        return code


class HcclError(Exception):
    """A failed HCCL call. Its text numbers the ranks as the job does.

    Attributes:
        result: The library's code as an int, untouched, even if HcclResult lacks it.
        function: The C function that failed, or "".
        explanation: The library's own words, or "".
        rank: The rank that raised it, in its communicator, if known.
        communicator: The name of the communicator that failed, if known.
        peers: The ranks at fault in that communicator. On a chip, the monitor finds them.
    """

    __module__ = "hccl4py"

    def __init__(
        self,
        result: int,
        function: str = "",
        explanation: str = "",
        rank: int | None = None,
        *,
        communicator: str | None = None,
        peers: Iterable[int] = (),
    ) -> None:
        super().__init__(int(result))
        self.result = int(result)
        self.function = function
        self.explanation = explanation
        self.rank = rank
        self.communicator = communicator
        self.peers = tuple(peers)
        self._peer_pids: tuple[int, ...] = ()
        self._job_ranks: tuple[int, ...] = ()
        self._can_shrink = False
        # hccl4py's own explanations name their remedy, which advice by code alone might not fit.
        self._is_canns = bool(function) or not explanation

    def __str__(self) -> str:
        named = named_result(self.result)
        name = named.name if isinstance(named, HcclResult) else "unknown to HcclResult"
        text = f"HCCL error, HcclResult={self.result} ({name}{self._detail()})"
        if self.function:
            text += f" in {self.function}"
        if self.rank is not None:
            text += f" on rank {self._job_ranks[self.rank] if self._job_ranks else self.rank}"
        if self.communicator:
            text += f" of communicator {quoted(self.communicator)}"
        if self._job_ranks:
            text += f" ({name_ranks(self._job_ranks)})"
        if self.explanation:
            text += f": {self.explanation.strip().rstrip('.')}"
        return f"{text}. Next: {advice}." if (advice := self._advice()) else f"{text}."

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def _advice(self) -> str:
        if self.peers and self.rank not in self.peers:
            if self.result == HcclResult.HCCL_E_TIMEOUT:
                return "find out what keeps the missing ranks"
            if self.result == HcclResult.HCCL_E_REMOTE:
                shrink = "; survivors can go on with shrink()" * self._can_shrink
                return f"look at that rank's own output{shrink}"
        if self.peers or not self._is_canns:
            return ""
        if codes := [code for code in _CANN_CURES if code in self.explanation]:
            return _CANN_CURES[min(codes, key=self.explanation.index)]
        return _NEXT_STEPS.get(self._cause(), _CHECK_LOG)

    def _detail(self) -> str:
        return ""

    def _cause(self) -> int:
        return self.result


class AclError(HcclError):
    """A failed call of the ACL runtime: `result` is HCCL_E_RUNTIME, and `acl_code` is ACL's."""

    __module__ = "hccl4py"

    def __init__(
        self, acl_code: int, function: str = "", explanation: str = "", rank: int | None = None
    ) -> None:
        super().__init__(HcclResult.HCCL_E_RUNTIME, function, explanation, rank)
        self.acl_code = int(acl_code)
        self.args = (self.acl_code,)

    def _detail(self) -> str:
        return f", ACL code {self.acl_code}"

    def _cause(self) -> int:
        return _ACL_CAUSES.get(self.acl_code, self.result)


# A copy of the latest error, for the launcher. The copy was never raised, so it holds no frames.
latest: HcclError | None = None


def make_error(
    result: int,
    function: str,
    explanation: str,
    acl_code: int | None,
    rank: int | None,
    communicator: str | None,
    peers: list[int],
    peer_pids: list[int],
    job_ranks: list[int],
) -> HcclError:
    """Return the exception for a failure in the C++ binding."""
    global latest

    def make() -> HcclError:
        kind, code = (HcclError, result) if acl_code is None else (AclError, acl_code)
        error = kind(code, function, explanation, rank)
        error.communicator, error.peers = communicator, tuple(peers)
        error._peer_pids, error._job_ranks = tuple(peer_pids), tuple(job_ranks)
        error._is_canns &= not _core.is_engine()
        is_lost_peer = result == HcclResult.HCCL_E_REMOTE and communicator is not None
        error._can_shrink = is_lost_peer and not _core.needs_device_memory()
        return error

    latest = make()
    return make()
