"""HCCL's enumerations, each of their members as a constant, and the C structs."""

from . import _enums
from ._core import HcclComm as HcclComm
from ._core import HcclCommConfig as HcclCommConfig
from ._core import HcclRootInfo as HcclRootInfo
from ._core import HcclSendRecvItem as HcclSendRecvItem

# The build writes these names into types.pyi.
for _name, _enum in vars(_enums).items():
    if _name.startswith("Hccl"):
        globals().update({_name: _enum, **_enum.__members__})
