"""HCCL's enumerations, with C's names and values."""

from enum import IntEnum


class HcclResult(IntEnum):
    """Success, and the 25 codes that a failure can have."""

    HCCL_SUCCESS = 0
    HCCL_E_PARA = 1
    HCCL_E_PTR = 2
    HCCL_E_MEMORY = 3
    HCCL_E_INTERNAL = 4
    HCCL_E_NOT_SUPPORT = 5
    HCCL_E_NOT_FOUND = 6
    HCCL_E_UNAVAIL = 7
    HCCL_E_SYSCALL = 8
    HCCL_E_TIMEOUT = 9
    HCCL_E_OPEN_FILE_FAILURE = 10
    HCCL_E_TCP_CONNECT = 11
    HCCL_E_ROCE_CONNECT = 12
    HCCL_E_TCP_TRANSFER = 13
    HCCL_E_ROCE_TRANSFER = 14
    HCCL_E_RUNTIME = 15
    HCCL_E_DRV = 16
    HCCL_E_PROFILING = 17
    HCCL_E_CCE = 18
    HCCL_E_NETWORK = 19
    HCCL_E_AGAIN = 20
    HCCL_E_REMOTE = 21
    HCCL_E_SUSPENDING = 22
    HCCL_E_OPRETRY_FAIL = 23
    HCCL_E_OOM = 24
    HCCL_E_IN_STATUS = 1041


class HcclDataType(IntEnum):
    """The 17 element types."""

    HCCL_DATA_TYPE_INT8 = 0
    HCCL_DATA_TYPE_INT16 = 1
    HCCL_DATA_TYPE_INT32 = 2
    HCCL_DATA_TYPE_FP16 = 3
    HCCL_DATA_TYPE_FP32 = 4
    HCCL_DATA_TYPE_INT64 = 5
    HCCL_DATA_TYPE_UINT64 = 6
    HCCL_DATA_TYPE_UINT8 = 7
    HCCL_DATA_TYPE_UINT16 = 8
    HCCL_DATA_TYPE_UINT32 = 9
    HCCL_DATA_TYPE_FP64 = 10
    HCCL_DATA_TYPE_BFP16 = 11
    HCCL_DATA_TYPE_INT128 = 12
    HCCL_DATA_TYPE_HIF8 = 14
    HCCL_DATA_TYPE_FP8E4M3 = 15
    HCCL_DATA_TYPE_FP8E5M2 = 16
    HCCL_DATA_TYPE_FP8E8M0 = 17


class HcclReduceOp(IntEnum):
    """The 4 reduce operations."""

    HCCL_REDUCE_SUM = 0
    HCCL_REDUCE_PROD = 1
    HCCL_REDUCE_MAX = 2
    HCCL_REDUCE_MIN = 3


class HcclSendRecvType(IntEnum):
    """The direction of an HcclSendRecvItem."""

    HCCL_SEND = 0
    HCCL_RECV = 1


class HcclConfig(IntEnum):
    """The keys of set_config and get_config."""

    HCCL_DETERMINISTIC = 0


class HcclConfigType(IntEnum):
    """What config_get_info can be asked."""

    HCCL_CONFIG_TYPE_OP_EXPANSION_MODE = 0
    HCCL_CONFIG_TYPE_HCCL_ALGO = 1
    HCCL_CONFIG_TYPE_UB_MULTI_CHANNEL_NUM = 2
    HCCL_CONFIG_TYPE_DETERMINISTIC = 3
    HCCL_CONFIG_TYPE_UDI = 4


class HcclCommStatus(IntEnum):
    """What comm_get_status returns."""

    HCCL_COMM_STATUS_READY = 0
    HCCL_COMM_STATUS_SUSPENDING = 1
    HCCL_COMM_STATUS_INVALID = 254


class HcclCommStatePhase(IntEnum):
    """When a communicator's state callback is called."""

    HCCL_COMM_STATE_PHASE_DESTROY_PRE = 0
    HCCL_COMM_STATE_PHASE_DESTROY_POST = 1
    HCCL_COMM_STATE_PHASE_RESUME_PRE = 2
    HCCL_COMM_STATE_PHASE_RESUME_POST = 3
