"""The small part of the ACL runtime that a program needs without pyACL or torch_npu."""

from ._core import (
    copy_to_device,
    copy_to_host,
    create_stream,
    destroy_stream,
    device_count,
    free,
    malloc,
    set_device,
    soc_name,
    synchronize_stream,
)

__all__ = [
    "copy_to_device",
    "copy_to_host",
    "create_stream",
    "destroy_stream",
    "device_count",
    "free",
    "malloc",
    "set_device",
    "soc_name",
    "synchronize_stream",
]
