"""Huawei's HCCL collectives for Python, on Ascend NPUs or on any Linux machine's CPUs.

`init()` gives a `Communicator`, which takes arrays. The functions here are the flat API: one for
each C call, taking addresses and counts. Importing the package loads no library.
"""

from . import _hooks, acl, types  # noqa: F401  (_hooks completes the extension module.)
from ._arrays import DeviceArray
from ._backend import backend
from ._bootstrap import init
from ._communicator import Communicator
from ._core import (
    HcclComm,
    HcclCommConfig,
    HcclRootInfo,
    HcclSendRecvItem,
    Work,
    all_gather,
    all_gather_v,
    all_reduce,
    all_to_all,
    all_to_all_v,
    all_to_all_vc,
    barrier,
    batch_send_recv,
    broadcast,
    config_init,
    create_sub_comm_config,
    destroy_comm,
    get_comm_async_error,
    get_comm_config_capability,
    get_comm_name,
    get_error_string,
    get_rank_id,
    get_rank_size,
    get_root_info,
    init_all,
    init_cluster_config,
    init_rank_config,
    recv,
    reduce,
    reduce_scatter,
    reduce_scatter_v,
    scatter,
    send,
)
from ._core import __version__ as __version__
from ._enums import HcclDataType, HcclReduceOp, HcclResult, HcclSendRecvType
from ._errors import AclError, HcclError
from ._launch import spawn

__all__ = [
    "AclError",
    "Communicator",
    "DeviceArray",
    "HcclComm",
    "HcclCommConfig",
    "HcclDataType",
    "HcclError",
    "HcclReduceOp",
    "HcclResult",
    "HcclRootInfo",
    "HcclSendRecvItem",
    "HcclSendRecvType",
    "Work",
    "acl",
    "all_gather",
    "all_gather_v",
    "all_reduce",
    "all_to_all",
    "all_to_all_v",
    "all_to_all_vc",
    "backend",
    "barrier",
    "batch_send_recv",
    "broadcast",
    "config_init",
    "create_sub_comm_config",
    "destroy_comm",
    "get_comm_async_error",
    "get_comm_config_capability",
    "get_comm_name",
    "get_error_string",
    "get_rank_id",
    "get_rank_size",
    "get_root_info",
    "init",
    "init_all",
    "init_cluster_config",
    "init_rank_config",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_v",
    "scatter",
    "send",
    "spawn",
    "types",
]
