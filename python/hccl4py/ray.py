"""hccl4py as a back end of ray.util.collective, and as a tensor transport between Ray's actors."""

from __future__ import annotations

import importlib.util
from typing import Any

import ray
from ray.experimental import internal_kv
from ray.experimental.rdt import util as transports
from ray.experimental.rdt.collective_tensor_transport import CollectiveTensorTransport
from ray.util.collective import collective
from ray.util.collective.backend_registry import register_collective_backend
from ray.util.collective.collective_group.base_collective_group import BaseGroup

from . import _core
from ._bootstrap.side import Member
from ._bootstrap.versioned_store import VersionedStore
from ._communicator import Communicator

__all__ = ["register"]

_NAME = "HCCL4PY"
_OPERATIONS: dict[str, Any] = {"SUM": "sum", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}


def register() -> None:
    """Make "HCCL4PY" a back end of ray.util.collective and, if torch is installed, a transport.

    Call register() in the driver before the actors are made, and in each actor. The call may be
    repeated, and raises nothing.
    """
    if not collective.is_backend_available(_NAME):
        register_collective_backend(_NAME, _Group)
    if _NAME not in transports.transport_manager_info and importlib.util.find_spec("torch"):
        import torch

        ray.experimental.register_tensor_transport(_NAME, ["cpu", "npu"], _Transport, torch.Tensor)


class _Keys:
    """One group's part of Ray's key-value store."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def read(self, key: str) -> str | None:
        value = internal_kv._internal_kv_get(self._prefix + key)
        return None if value is None else str(value.decode())

    def create(self, key: str, value: str) -> bool:
        return not internal_kv._internal_kv_put(self._prefix + key, value, overwrite=False)

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True)


class _Group(BaseGroup):
    """Ray passes each tensor in a list of one. The methods block, as on Ray's Gloo back end."""

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        context = ray.get_runtime_context()
        keys = _Keys(f"hccl4py/{[context.namespace, group_name]!r}/")
        host = context.gcs_address.rpartition(":")[0].strip("[]")
        # The store is trusted, since whoever reaches it can run code in the cluster anyway.
        member = Member(rank, world_size, group_name, None, None, None)
        self.comm: Communicator = member.join_in(VersionedStore(keys), host, True, keys.clear)

    @classmethod
    def backend(cls) -> str:
        return _NAME

    @classmethod
    def check_backend_availability(cls) -> bool:
        return True

    def destroy_group(self) -> None:
        _core.leave([self.comm], is_clean=False)

    def barrier(self, options: Any = None) -> None:
        self.comm.barrier()

    def allreduce(self, tensors: list[Any], options: Any) -> None:
        self.comm.all_reduce(_plain(*tensors), op=_OPERATIONS[options.reduceOp.name])

    def reduce(self, tensors: list[Any], options: Any) -> None:
        op = _OPERATIONS[options.reduceOp.name]
        self.comm.reduce(_plain(*tensors), root=options.root_rank, op=op)

    def broadcast(self, tensors: list[Any], options: Any) -> None:
        self.comm.broadcast(_plain(*tensors), root=options.root_rank)

    def allgather(self, outputs: list[list[Any]], tensors: list[Any], options: Any = None) -> None:
        self.comm.all_gather(_plain(*tensors), _joined(*outputs))

    def reducescatter(self, outputs: list[Any], inputs: list[list[Any]], options: Any) -> None:
        op = _OPERATIONS[options.reduceOp.name]
        self.comm.reduce_scatter(_joined(*inputs), _plain(*outputs), op=op)

    def send(self, tensors: list[Any], options: Any) -> None:
        self.comm.send(_plain(*tensors), options.dst_rank)

    def recv(self, tensors: list[Any], options: Any) -> None:
        self.comm.recv(_plain(*tensors), options.src_rank)


def _plain(tensor: Any) -> Any:
    return tensor.detach() if hasattr(tensor, "detach") else tensor


def _joined(tensors: list[Any]) -> Any:
    return _core._Joined([*map(_plain, tensors)])


class _Transport(CollectiveTensorTransport):
    """An object's tensors travel as one list."""

    def tensor_transport_backend(self) -> str:
        return _NAME

    def send_multiple_tensors(self, tensors: list[Any], metadata: Any, route: Any) -> None:
        comm = collective.get_group_handle(route.communicator_name).comm
        comm.send([each.detach().resolve_conj().resolve_neg() for each in tensors], route.dst_rank)

    def recv_multiple_tensors(
        self, obj_id: str, metadata: Any, route: Any, target_buffers: list[Any] | None = None
    ) -> list[Any]:
        import torch

        comm = collective.get_group_handle(route.communicator_name).comm
        # Ray calls this method on its own thread, whose current NPU is not the actor's.
        device = f"npu:{comm.device}" if metadata.tensor_device == "npu" else "cpu"
        tensors = target_buffers or [
            torch.empty(shape, dtype=dtype, device=device) for shape, dtype in metadata.tensor_meta
        ]
        comm.recv([*map(_plain, tensors)], route.src_rank)
        return tensors
