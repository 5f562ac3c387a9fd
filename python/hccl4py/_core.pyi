from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from ctypes import c_void_p
from os import PathLike
from typing import (
    Any,
    Generic,
    Literal,
    Protocol,
    SupportsIndex,
    TypeAlias,
    TypeVar,
    final,
    overload,
)

from typing_extensions import Buffer

from ._enums import HcclReduceOp, HcclResult

class _Tensor(Protocol):
    def data_ptr(self) -> int: ...

class _DLPack(Protocol):
    def __dlpack__(self) -> Any: ...

class _TorchStream(Protocol):
    @property
    def npu_stream(self) -> int: ...

_Int: TypeAlias = SupportsIndex
_Address: TypeAlias = SupportsIndex | c_void_p | None
_Comm: TypeAlias = HcclComm | _Address
_Array: TypeAlias = Buffer | _Tensor | _DLPack | DeviceMemory
_List: TypeAlias = Sequence[SupportsIndex] | _Array
_Matrix: TypeAlias = Sequence[_List] | _List
_Op: TypeAlias = Literal["sum", "prod", "max", "min", "avg"] | HcclReduceOp
_Transfer: TypeAlias = tuple[_Array, _Int] | tuple[_Array, _Int, _Int]
_Stream: TypeAlias = SupportsIndex | c_void_p | _TorchStream
_A = TypeVar("_A", bound=_Array)
_As = TypeVar("_As", bound=_Array | list[Any] | tuple[_Array, ...])
_N = TypeVar("_N", int, float, complex)
_T_co = TypeVar("_T_co", covariant=True)

__version__: str

def attach_library(handles: Sequence[int]) -> list[str]: ...
def current_device() -> int | None: ...
def needs_device_memory() -> bool: ...
def element_sizes() -> dict[str, int]: ...
def data_type_bytes(data_type: int) -> int: ...
def stop_completion_thread() -> None: ...
def set_hooks(hooks: object) -> None: ...
def read_rank_table(path: str, chip: str, rank: int) -> tuple[int, int, int, int]: ...
def chip_supports(chip: str, operator: str, data_type: int, reduce_op: int) -> bool: ...
def set_default_address(ip: str) -> None: ...
def survey() -> str: ...
def secret() -> tuple[bytes, str]: ...
def cpu_quota_millicores() -> int: ...
def launchers() -> list[tuple[str, list[str], str, str, list[str], list[str], list[str], str]]: ...
def hydra_proxy() -> int: ...

# Marks the array's call as part of `method`. That call returns the array itself.
def as_part(array: _A, method: str, root: int = 0) -> _A: ...

class HcclRootInfo:
    def __init__(self, data: Buffer | HcclRootInfo | None = None) -> None: ...
    def __bytes__(self) -> bytes: ...

@final
class HcclComm:
    @property
    def value(self) -> int: ...
    @property
    def _as_parameter_(self) -> c_void_p: ...
    def __index__(self) -> int: ...
    def __bool__(self) -> bool: ...

class HcclCommConfig:
    hcclBufferSize: int
    hcclDeterministic: int
    hcclCommName: str
    hcclUdi: str
    hcclOpExpansionMode: int
    hcclRdmaTrafficClass: int
    hcclRdmaServiceLevel: int
    hcclWorldRankID: int
    hcclJobID: int
    aclGraphZeroCopyEnable: int
    hcclExecTimeOut: int
    hcclAlgo: str
    hcclRetryEnable: str
    hcclRetryParams: str
    hcclBufferName: str
    hcclQos: int
    hcclSymWinMaxMemSizePerRank: int
    hcclChannelSqDepth: int
    def __init__(self, **fields: _Int | str) -> None: ...
    def __getstate__(self) -> tuple[dict[str, int | str]]: ...

@final
class HcclSendRecvItem:
    send_recv_type: int
    buf: int
    count: int
    data_type: int
    remote_rank: int
    def __init__(
        self, send_recv_type: _Int, buf: _Address, count: _Int, data_type: _Int, remote_rank: _Int
    ) -> None: ...

def config_init(**fields: _Int | str) -> HcclCommConfig: ...
def get_root_info() -> HcclRootInfo: ...
def init_rank_config(
    nranks: _Int, root_info: HcclRootInfo | Buffer, rank: _Int, config: HcclCommConfig | None = None
) -> HcclComm: ...
def init_cluster_config(
    cluster_info: str | bytes | PathLike[str] | PathLike[bytes],
    rank: _Int,
    config: HcclCommConfig | None = None,
) -> HcclComm: ...
def create_sub_comm_config(
    hccl_comm: _Comm,
    rank_ids: Iterable[_Int] | None,
    sub_comm_id: _Int,
    sub_comm_rank_id: _Int,
    config: HcclCommConfig | None = None,
) -> HcclComm | None: ...
def init_all(devices: Iterable[_Int]) -> list[HcclComm]: ...
def destroy_comm(comm: _Comm) -> HcclResult: ...
def get_rank_size(hccl_comm: _Comm) -> int: ...
def get_rank_id(hccl_comm: _Comm) -> int: ...
def get_comm_name(hccl_comm: _Comm) -> str: ...
def get_comm_async_error(hccl_comm: _Comm) -> int: ...
def get_error_string(result: _Int) -> str: ...
def get_comm_config_capability() -> int: ...
def init_rank(nranks: _Int, root_info: HcclRootInfo | Buffer, rank: _Int) -> HcclComm: ...
def init_cluster(
    cluster_info: str | bytes | PathLike[str] | PathLike[bytes], rank: _Int
) -> HcclComm: ...
def group_start() -> HcclResult: ...
def group_end() -> HcclResult: ...
def group_status_get() -> bool: ...
def set_config(config: _Int, value: _Int) -> HcclResult: ...
def get_config(config: _Int) -> int: ...
def config_get_info(hccl_comm: _Comm, config_type: _Int) -> int | str: ...
def comm_get_handle_with_name(name: str) -> HcclComm: ...
def comm_get_status(name: str) -> int: ...
def comm_reg_comm_state_callback(
    name: str, callback: Callable[[int, int], object]
) -> HcclResult: ...
def comm_suspend(hccl_comm: _Comm) -> HcclResult: ...
def comm_resume(hccl_comm: _Comm) -> HcclResult: ...
def comm_working_dev_nic_set(
    hccl_comm: _Comm, ranks: Iterable[_Int], use_backup: Iterable[bool]
) -> HcclResult: ...
def comm_set_memory_range(
    hccl_comm: _Comm, base: _Address, size: _Int, alignment: _Int, flags: _Int
) -> HcclResult: ...
def comm_unset_memory_range(hccl_comm: _Comm, base: _Address) -> HcclResult: ...
def comm_activate_comm_memory(
    hccl_comm: _Comm, address: _Address, size: _Int, offset: _Int, handle: _Address, flags: _Int
) -> HcclResult: ...
def comm_deactivate_comm_memory(hccl_comm: _Comm, address: _Address) -> HcclResult: ...
def comm_sym_win_register(hccl_comm: _Comm, address: _Address, size: _Int, flag: _Int) -> int: ...
def comm_sym_win_deregister(window: _Address) -> HcclResult: ...
def comm_sym_win_get(hccl_comm: _Comm, address: _Address, size: _Int) -> tuple[int, int]: ...
def all_reduce(
    hccl_comm: _Comm,
    send_data: _Address,
    recv_data: _Address,
    count: _Int,
    data_type: _Int,
    reduce_op: _Int,
    stream: _Address,
) -> HcclResult: ...
def reduce(
    hccl_comm: _Comm,
    send_data: _Address,
    recv_data: _Address,
    count: _Int,
    data_type: _Int,
    reduce_op: _Int,
    root: _Int,
    stream: _Address,
) -> HcclResult: ...
def broadcast(
    hccl_comm: _Comm, buf: _Address, count: _Int, data_type: _Int, root: _Int, stream: _Address
) -> HcclResult: ...
def all_gather(
    hccl_comm: _Comm,
    send_data: _Address,
    recv_data: _Address,
    send_count: _Int,
    data_type: _Int,
    stream: _Address,
) -> HcclResult: ...
def all_gather_v(
    hccl_comm: _Comm,
    send_data: _Address,
    send_count: _Int,
    recv_data: _Address,
    recv_counts: _List | _Address,
    recv_displs: _List | _Address,
    data_type: _Int,
    stream: _Address,
) -> HcclResult: ...
def scatter(
    hccl_comm: _Comm,
    send_data: _Address,
    recv_data: _Address,
    recv_count: _Int,
    data_type: _Int,
    root: _Int,
    stream: _Address,
) -> HcclResult: ...
def reduce_scatter(
    hccl_comm: _Comm,
    send_data: _Address,
    recv_data: _Address,
    recv_count: _Int,
    data_type: _Int,
    reduce_op: _Int,
    stream: _Address,
) -> HcclResult: ...
def reduce_scatter_v(
    hccl_comm: _Comm,
    send_data: _Address,
    send_counts: _List | _Address,
    send_displs: _List | _Address,
    recv_data: _Address,
    recv_count: _Int,
    data_type: _Int,
    reduce_op: _Int,
    stream: _Address,
) -> HcclResult: ...
def all_to_all(
    hccl_comm: _Comm,
    send_data: _Address,
    send_count: _Int,
    send_type: _Int,
    recv_data: _Address,
    recv_count: _Int,
    recv_type: _Int,
    stream: _Address,
) -> HcclResult: ...
def all_to_all_v(
    hccl_comm: _Comm,
    send_data: _Address,
    send_counts: _List | _Address,
    send_displs: _List | _Address,
    send_type: _Int,
    recv_data: _Address,
    recv_counts: _List | _Address,
    recv_displs: _List | _Address,
    recv_type: _Int,
    stream: _Address,
) -> HcclResult: ...
def all_to_all_vc(
    hccl_comm: _Comm,
    send_data: _Address,
    send_count_matrix: _Matrix | _Address,
    send_type: _Int,
    recv_data: _Address,
    recv_type: _Int,
    stream: _Address,
) -> HcclResult: ...
def send(
    hccl_comm: _Comm,
    send_data: _Address,
    count: _Int,
    data_type: _Int,
    dest_rank: _Int,
    stream: _Address,
) -> HcclResult: ...
def recv(
    hccl_comm: _Comm,
    recv_data: _Address,
    count: _Int,
    data_type: _Int,
    src_rank: _Int,
    stream: _Address,
) -> HcclResult: ...
def batch_send_recv(
    hccl_comm: _Comm, items: Sequence[HcclSendRecvItem], stream: _Address
) -> HcclResult: ...
def barrier(hccl_comm: _Comm, stream: _Address) -> HcclResult: ...
def device_count() -> int: ...
def set_device(i: _Int) -> None: ...
def soc_name() -> str: ...
def create_stream() -> int: ...
def synchronize_stream(stream: _Address, comm: _Comm = None) -> None: ...
def destroy_stream(stream: _Address) -> None: ...
def malloc(nbytes: _Int) -> int: ...
def free(address: _Address) -> None: ...
def copy_to_device(address: _Address, source: _Array) -> None: ...
def copy_to_host(destination: _Array, address: _Address) -> None: ...

class DeviceMemory:
    def __init__(self, comm: Communicator, count: _Int, type: str, itemsize: int) -> None: ...
    def _copy(self, array: object, to_device: bool) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def device(self) -> int: ...
    @property
    def nbytes(self) -> int: ...

@final
class Work(Generic[_T_co]):
    def wait(self, timeout: float | None = None) -> _T_co: ...
    def future(self) -> Future[_T_co]: ...
    def is_completed(self) -> bool: ...
    def __await__(self) -> Generator[Any, None, _T_co]: ...
    @property
    def _lane(self) -> int: ...
    def _watch(self, callback: Callable[[], object]) -> int: ...
    def _peek(self) -> _T_co: ...
    def _unwatch(self, id: int) -> None: ...

class Communicator:
    @overload
    def __init__(
        self,
        size: _Int,
        root_info: HcclRootInfo | Buffer | None,
        table: str | None,
        rank: _Int,
        device: _Int,
        timeout: float | None,
        config: HcclCommConfig | None,
        job_rank: int,
        parent: HcclComm | None,
        parent_ranks: Sequence[int],
    ) -> None: ...
    @overload
    def __init__(self, handle: _Comm, timeout: float | None, owns_handle: bool) -> None: ...
    def _shrink(self) -> HcclComm: ...
    @property
    def name(self) -> str: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def device(self) -> int: ...
    @property
    def timeout(self) -> float | None: ...
    @property
    def handle(self) -> HcclComm: ...
    def close(self) -> None: ...
    def abort(self) -> None: ...
    _job_ranks: list[int]
    @property
    def _is_closed(self) -> bool: ...
    def _acknowledge_failure(self) -> None: ...
    def _await_writers(self, array: _Array) -> None: ...
    def _to_root(self, root: int) -> int: ...
    def _set_timeout(self, timeout: float | None) -> None: ...
    def _leave(self, grace: float) -> None: ...
    def _get_root_info(self) -> HcclRootInfo: ...
    @overload
    def all_reduce(
        self,
        x: _As,
        out: _As | None = None,
        *,
        op: _Op = "sum",
        async_op: Literal[False] = False,
        stream: None = None,
    ) -> _As: ...
    @overload
    def all_reduce(
        self,
        x: _As,
        out: _As | None = None,
        *,
        op: _Op = "sum",
        async_op: Literal[True],
        stream: None = None,
    ) -> Work[_As]: ...
    @overload
    def all_reduce(
        self,
        x: _As,
        out: _As | None = None,
        *,
        op: _Op = "sum",
        async_op: bool = False,
        stream: _Stream | None = None,
    ) -> Work[_As] | Any: ...
    @overload
    def all_reduce(self, x: _N, *, op: _Op = "sum") -> _N: ...
    @overload
    def reduce(
        self,
        x: _A,
        out: _A | None = None,
        *,
        root: _Int = 0,
        op: _Op = "sum",
        async_op: Literal[False] = False,
        stream: None = None,
    ) -> _A | None: ...
    @overload
    def reduce(
        self,
        x: _A,
        out: _A | None = None,
        *,
        root: _Int = 0,
        op: _Op = "sum",
        async_op: Literal[True],
        stream: None = None,
    ) -> Work[_A | None]: ...
    @overload
    def reduce(
        self,
        x: _A,
        out: _A | None = None,
        *,
        root: _Int = 0,
        op: _Op = "sum",
        async_op: bool = False,
        stream: _Stream | None = None,
    ) -> Work[_A | None] | Any: ...
    @overload
    def broadcast(
        self, x: _As, *, root: _Int = 0, async_op: Literal[False] = False, stream: None = None
    ) -> _As: ...
    @overload
    def broadcast(
        self, x: _As, *, root: _Int = 0, async_op: Literal[True], stream: None = None
    ) -> Work[_As]: ...
    @overload
    def broadcast(
        self, x: _As, *, root: _Int = 0, async_op: bool = False, stream: _Stream | None = None
    ) -> Work[_As] | Any: ...
    @overload
    def broadcast(self, x: _N | None, *, root: _Int = 0) -> _N: ...
    @overload
    def all_gather(self, x: _N) -> list[_N]: ...
    @overload
    def all_gather(
        self, x: _A, out: _A | None = None, *, async_op: Literal[False] = False, stream: None = None
    ) -> _A: ...
    @overload
    def all_gather(
        self, x: _A, out: _A | None = None, *, async_op: Literal[True], stream: None = None
    ) -> Work[_A]: ...
    @overload
    def all_gather(
        self, x: _A, out: _A | None = None, *, async_op: bool = False, stream: _Stream | None = None
    ) -> Work[_A] | Any: ...
    @overload
    def reduce_scatter(
        self,
        x: _A,
        out: _A | None = None,
        *,
        op: _Op = "sum",
        async_op: Literal[False] = False,
        stream: None = None,
    ) -> _A: ...
    @overload
    def reduce_scatter(
        self,
        x: _A,
        out: _A | None = None,
        *,
        op: _Op = "sum",
        async_op: Literal[True],
        stream: None = None,
    ) -> Work[_A]: ...
    @overload
    def reduce_scatter(
        self,
        x: _A,
        out: _A | None = None,
        *,
        op: _Op = "sum",
        async_op: bool = False,
        stream: _Stream | None = None,
    ) -> Work[_A] | Any: ...
    @overload
    def scatter(
        self,
        x: _Array | None,
        out: _A,
        *,
        root: _Int = 0,
        async_op: Literal[False] = False,
        stream: None = None,
    ) -> _A: ...
    @overload
    def scatter(
        self,
        x: _Array | None,
        out: _A,
        *,
        root: _Int = 0,
        async_op: Literal[True],
        stream: None = None,
    ) -> Work[_A]: ...
    @overload
    def scatter(
        self,
        x: _Array | None,
        out: _A,
        *,
        root: _Int = 0,
        async_op: bool = False,
        stream: _Stream | None = None,
    ) -> Work[_A] | Any: ...
    @overload
    def all_to_all(
        self, x: _A, out: _A | None = None, *, async_op: Literal[False] = False, stream: None = None
    ) -> _A: ...
    @overload
    def all_to_all(
        self, x: _A, out: _A | None = None, *, async_op: Literal[True], stream: None = None
    ) -> Work[_A]: ...
    @overload
    def all_to_all(
        self, x: _A, out: _A | None = None, *, async_op: bool = False, stream: _Stream | None = None
    ) -> Work[_A] | Any: ...
    @overload
    def all_gather_v(self, x: _A, out: None = None, counts: _List | None = None) -> _A: ...
    @overload
    def all_gather_v(
        self,
        x: _Array,
        out: _A,
        counts: _List | None = None,
        *,
        displs: _List | None = None,
        async_op: Literal[False] = False,
        stream: None = None,
    ) -> _A: ...
    @overload
    def all_gather_v(
        self,
        x: _Array,
        out: _A,
        counts: _List,
        *,
        displs: _List | None = None,
        async_op: Literal[True],
        stream: None = None,
    ) -> Work[_A]: ...
    @overload
    def all_gather_v(
        self,
        x: _Array,
        out: _A | None = None,
        counts: _List | None = None,
        *,
        displs: _List | None = None,
        async_op: bool = False,
        stream: _Stream | None = None,
    ) -> Work[_A] | Any: ...
    @overload
    def reduce_scatter_v(
        self,
        x: _Array,
        out: _A,
        counts: _List,
        *,
        op: _Op = "sum",
        displs: _List | None = None,
        async_op: Literal[False] = False,
        stream: None = None,
    ) -> _A: ...
    @overload
    def reduce_scatter_v(
        self,
        x: _Array,
        out: _A,
        counts: _List,
        *,
        op: _Op = "sum",
        displs: _List | None = None,
        async_op: Literal[True],
        stream: None = None,
    ) -> Work[_A]: ...
    @overload
    def reduce_scatter_v(
        self,
        x: _Array,
        out: _A,
        counts: _List,
        *,
        op: _Op = "sum",
        displs: _List | None = None,
        async_op: bool = False,
        stream: _Stream | None = None,
    ) -> Work[_A] | Any: ...
    @overload
    def all_to_all_v(
        self,
        x: _Array,
        out: _A,
        send_counts: _List,
        recv_counts: _List,
        *,
        send_displs: _List | None = None,
        recv_displs: _List | None = None,
        async_op: Literal[False] = False,
        stream: None = None,
    ) -> _A: ...
    @overload
    def all_to_all_v(
        self,
        x: _Array,
        out: _A,
        send_counts: _List,
        recv_counts: _List,
        *,
        send_displs: _List | None = None,
        recv_displs: _List | None = None,
        async_op: Literal[True],
        stream: None = None,
    ) -> Work[_A]: ...
    @overload
    def all_to_all_v(
        self,
        x: _Array,
        out: _A,
        send_counts: _List,
        recv_counts: _List,
        *,
        send_displs: _List | None = None,
        recv_displs: _List | None = None,
        async_op: bool = False,
        stream: _Stream | None = None,
    ) -> Work[_A] | Any: ...
    @overload
    def all_to_all_vc(
        self,
        x: _Array,
        out: _A,
        matrix: _Matrix,
        *,
        async_op: Literal[False] = False,
        stream: None = None,
    ) -> _A: ...
    @overload
    def all_to_all_vc(
        self, x: _Array, out: _A, matrix: _Matrix, *, async_op: Literal[True], stream: None = None
    ) -> Work[_A]: ...
    @overload
    def all_to_all_vc(
        self,
        x: _Array,
        out: _A,
        matrix: _Matrix,
        *,
        async_op: bool = False,
        stream: _Stream | None = None,
    ) -> Work[_A] | Any: ...
    @overload
    def gather(
        self,
        x: _A,
        out: _A | None = None,
        *,
        root: _Int = 0,
        async_op: Literal[False] = False,
        stream: None = None,
    ) -> _A | None: ...
    @overload
    def gather(
        self,
        x: _A,
        out: _A | None = None,
        *,
        root: _Int = 0,
        async_op: Literal[True],
        stream: None = None,
    ) -> Work[_A | None]: ...
    @overload
    def gather(
        self,
        x: _A,
        out: _A | None = None,
        *,
        root: _Int = 0,
        async_op: bool = False,
        stream: _Stream | None = None,
    ) -> Work[_A | None] | Any: ...
    @overload
    def gather_v(
        self,
        x: _Array,
        out: _A | None,
        counts: _List | None,
        *,
        root: _Int = 0,
        async_op: Literal[False] = False,
        stream: None = None,
    ) -> _A | None: ...
    @overload
    def gather_v(
        self,
        x: _Array,
        out: _A | None,
        counts: _List | None,
        *,
        root: _Int = 0,
        async_op: Literal[True],
        stream: None = None,
    ) -> Work[_A | None]: ...
    @overload
    def gather_v(
        self,
        x: _Array,
        out: _A | None,
        counts: _List | None,
        *,
        root: _Int = 0,
        async_op: bool = False,
        stream: _Stream | None = None,
    ) -> Work[_A | None] | Any: ...
    @overload
    def scatter_v(
        self,
        x: _Array | None,
        out: _A,
        counts: _List | None,
        *,
        root: _Int = 0,
        async_op: Literal[False] = False,
        stream: None = None,
    ) -> _A: ...
    @overload
    def scatter_v(
        self,
        x: _Array | None,
        out: _A,
        counts: _List | None,
        *,
        root: _Int = 0,
        async_op: Literal[True],
        stream: None = None,
    ) -> Work[_A]: ...
    @overload
    def scatter_v(
        self,
        x: _Array | None,
        out: _A,
        counts: _List | None,
        *,
        root: _Int = 0,
        async_op: bool = False,
        stream: _Stream | None = None,
    ) -> Work[_A] | Any: ...
    @overload
    def send(
        self,
        x: _Array,
        peer: _Int,
        *,
        tag: _Int = 0,
        async_op: Literal[False] = False,
        stream: None = None,
    ) -> None: ...
    @overload
    def send(
        self, x: _Array, peer: _Int, *, tag: _Int = 0, async_op: Literal[True], stream: None = None
    ) -> Work[None]: ...
    @overload
    def send(
        self,
        x: _Array,
        peer: _Int,
        *,
        tag: _Int = 0,
        async_op: bool = False,
        stream: _Stream | None = None,
    ) -> Work[None] | Any: ...
    @overload
    def recv(
        self,
        out: _A,
        peer: _Int,
        *,
        tag: _Int = 0,
        async_op: Literal[False] = False,
        stream: None = None,
    ) -> _A: ...
    @overload
    def recv(
        self, out: _A, peer: _Int, *, tag: _Int = 0, async_op: Literal[True], stream: None = None
    ) -> Work[_A]: ...
    @overload
    def recv(
        self,
        out: _A,
        peer: _Int,
        *,
        tag: _Int = 0,
        async_op: bool = False,
        stream: _Stream | None = None,
    ) -> Work[_A] | Any: ...
    @overload
    def batch_send_recv(
        self,
        sends: Iterable[_Transfer] = (),
        recvs: Iterable[_Transfer] = (),
        *,
        async_op: Literal[False] = False,
        stream: None = None,
    ) -> list[Any]: ...
    @overload
    def batch_send_recv(
        self,
        sends: Iterable[_Transfer] = (),
        recvs: Iterable[_Transfer] = (),
        *,
        async_op: Literal[True],
        stream: None = None,
    ) -> Work[list[Any]]: ...
    @overload
    def batch_send_recv(
        self,
        sends: Iterable[_Transfer] = (),
        recvs: Iterable[_Transfer] = (),
        *,
        async_op: bool = False,
        stream: _Stream | None = None,
    ) -> Work[list[Any]] | Any: ...
    @overload
    def barrier(self, *, async_op: Literal[False] = False, stream: None = None) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True], stream: None = None) -> Work[None]: ...
    @overload
    def barrier(
        self, *, async_op: bool = False, stream: _Stream | None = None
    ) -> Work[None] | Any: ...
