"""The five communicator calls of the flat API: the same objects as in `hccl4py`."""

from ._core import config_init, destroy_comm, get_root_info, init_cluster_config, init_rank_config

__all__ = [
    "config_init",
    "destroy_comm",
    "get_root_info",
    "init_cluster_config",
    "init_rank_config",
]
