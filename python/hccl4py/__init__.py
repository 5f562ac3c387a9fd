"""Huawei's HCCL collectives for Python, on Ascend NPUs or on any Linux machine's CPUs.

`init()` gives a `Communicator`, which takes arrays. The functions here are the flat API: one for
each C call, taking addresses and counts. Importing the package loads no library.
"""

from . import _hooks, acl, comm, ops, types  # noqa: F401  (_hooks completes the extension module.)
from ._arrays import DeviceArray
from ._backend import backend
from ._bootstrap import connect, init
from ._communicator import Communicator
from ._core import *  # The flat API.
from ._core import Work
from ._core import __version__ as __version__
from ._enums import HcclDataType, HcclReduceOp, HcclResult, HcclSendRecvType
from ._errors import AclError, HcclError
from ._launch import spawn
from ._npu import npu_kernel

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
    "comm",
    "comm_activate_comm_memory",
    "comm_deactivate_comm_memory",
    "comm_get_handle_with_name",
    "comm_get_status",
    "comm_reg_comm_state_callback",
    "comm_resume",
    "comm_set_memory_range",
    "comm_suspend",
    "comm_sym_win_deregister",
    "comm_sym_win_get",
    "comm_sym_win_register",
    "comm_unset_memory_range",
    "comm_working_dev_nic_set",
    "config_get_info",
    "config_init",
    "connect",
    "create_sub_comm_config",
    "destroy_comm",
    "get_comm_async_error",
    "get_comm_config_capability",
    "get_comm_name",
    "get_config",
    "get_error_string",
    "get_rank_id",
    "get_rank_size",
    "get_root_info",
    "get_root_info_scalable",
    "group_end",
    "group_enqueue_op",
    "group_start",
    "group_status_get",
    "init",
    "init_all",
    "init_cluster",
    "init_cluster_config",
    "init_rank",
    "init_rank_config",
    "init_rank_scalable",
    "npu_kernel",
    "ops",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_v",
    "scatter",
    "send",
    "set_config",
    "spawn",
    "types",
]
