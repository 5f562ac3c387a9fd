"""Mappings, lists in transfers, tied arrays, and the forms that take numbers or torch's names."""

import asyncio
import pickle
import resource
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist

import hccl4py
from codes import PARA, REMOTE
from harness import assert_error, comm_threads, failure_of, floats, on, on_both_engines, results

LARGE = 1 << 16


@on_both_engines
def test_mappings_match_by_key_in_any_order():
    def body(comm):
        pairs = [(name, floats(2) * scale * (comm.rank + 1)) for name, scale in (("a", 1), (7, 10))]
        arrays = dict(reversed(pairs) if comm.rank else pairs)
        assert comm.all_reduce(arrays) is arrays
        with pytest.raises(ValueError, match="the same text"):
            comm.all_reduce({**arrays, "7": floats(1)})
        arrays["a"] += comm.rank
        comm.broadcast(types.MappingProxyType(arrays), root=1, async_op=True).wait()
        return arrays["a"].tolist(), arrays[7].tolist()

    assert comm_threads(2, body) == [([4, 4], [30, 30])] * 2


def test_mappings_with_other_keys_are_an_error():
    for error in comm_threads(2, lambda comm: failure_of(comm.broadcast, {comm.rank: floats(1)})):
        assert_error(error, PARA, "digest of its keys, sizes and types")


@on("", "a2", "950")
def test_a_list_is_one_transfer():
    def arrays(value):
        return [
            floats(3) * value,
            torch.full((LARGE, 2), value)[:, 1],
            floats(0),
            floats(1) * value,
        ]

    def body(comm):
        if comm.rank == 0:
            first = comm.send(arrays(1), 1, tag=5, async_op=True)
            return comm.send([], 1), comm.send(tuple(arrays(2)), 1), first.wait()
        first = comm.recv(arrays(0), 0, tag=5, async_op=True)
        assert comm.recv([], 0) == []
        second = comm.recv(arrays(0), 0)
        return [[float(x.sum()) for x in each] for each in (first.wait(), second)]

    assert comm_threads(2, body) == [(None,) * 3, [[3, LARGE, 0, 1], [6, 2 * LARGE, 0, 2]]]


@pytest.mark.parametrize(("sizes", "tag"), [((1, 3), 0), ((3, 1), 1), ((3, 1, LARGE), 0)])
def test_the_two_lists_of_a_transfer_are_compared(sizes, tag):
    def body(comm):
        if comm.rank == 0:
            return failure_of(comm.send, [floats(3), floats(1)], 1)
        return failure_of(comm.recv, [*map(floats, sizes)], 0, tag=tag)

    for error in comm_threads(2, body):
        assert_error(error, PARA, "send_list(digest of its tag, keys, sizes", "recv_list(")


@on_both_engines
def test_arrays_may_be_tied_on_some_ranks_only():
    def body(comm):
        def arrays():
            x = floats(LARGE) * (comm.rank + 1)
            return [x, x.copy() if comm.rank else x, x]

        found = (
            comm.all_reduce(arrays()),
            comm.broadcast(arrays()),
            comm.broadcast(arrays(), root=1),
        )
        return [np.unique(each).tolist() for each in found]

    assert comm_threads(2, body) == [[[3], [1], [2]]] * 2


def growth_in_mib():
    with hccl4py.init() as comm:
        tied = np.full(16 << 20, comm.rank, np.float32)
        comm.broadcast(tied)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        comm.broadcast([tied, floats(1), tied])
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before >> 10


def test_a_broadcast_copies_no_tied_array():
    assert max(results(2, growth_in_mib)) < 16


@on_both_engines
def test_reduce_and_gather_take_numbers():
    def body(comm):
        return (
            comm.reduce(2**70 + comm.rank, root=1),
            comm.reduce(np.float32(comm.rank), op="avg"),
            comm.gather(comm.rank / 2, root=1),
        )

    assert comm_threads(2, body) == [(None, 0.5, None), (2**71 + 1, None, [0, 0.5])]


def test_the_roots_of_numbers_are_compared():
    for error in comm_threads(2, lambda comm: failure_of(comm.gather, 1, root=comm.rank)):
        assert_error(error, PARA, "gather(a number, root=0)", "gather(a number, root=1)")


def test_torchs_reductions_and_devices():
    kinds = dist.ReduceOp

    def body(comm):
        with pytest.raises(ValueError, match=r"BAND.*but must be 'sum'"):
            comm.all_reduce(floats(1), op=kinds.BAND)
        ops = kinds.SUM, kinds.PRODUCT, kinds.MAX, kinds(kinds.MIN), kinds.AVG
        return [comm.all_reduce(floats(1) * (comm.rank + 2), op=op)[0] for op in ops]

    assert comm_threads(2, body) == [[5, 6, 3, 2, 2.5]] * 2
    hccl4py.acl.set_device(1)
    for device, index in ((torch.device("cpu"), 1), ("npu", 1), ("npu:3", 3), (np.int64(2), 2)):
        with hccl4py.Communicator(1, hccl4py.get_root_info(), 0, device=device) as comm:
            assert comm.device == index
    with pytest.raises(ValueError, match=r"device is device\(type='cuda'"):
        hccl4py.Communicator(1, bytes(4108), 0, device=torch.device("cuda"))


class Unloadable:
    def __reduce__(self):
        return pickle.loads, (b"no pickle",)


@on_both_engines
def test_objects_are_received_asynchronously_in_order_with_other_receives():
    objects = [None, "x" * (1 << 20), {"a": [1]}]

    def body(comm):
        if comm.rank == 0:
            for each in objects:
                comm.send_object(each, 1)
                comm.send(floats(2), 1)
            return comm.send_object(Unloadable(), 1)
        works = [
            (comm.recv_object(0, async_op=True), comm.recv(floats(2) * 0, 0, async_op=True))
            for _ in objects
        ]
        last = comm.recv_object(0, async_op=True)
        assert isinstance(last.future().exception(), pickle.UnpicklingError)

        async def second():
            return await works[1][0]

        found = [works[0][0].future().result(), asyncio.run(second()), works[2][0].wait()]
        assert works[2][0].wait() is found[2]
        return found, [work.wait().sum() for _, work in works]

    assert comm_threads(2, body) == [None, (objects, [2] * 3)]


def test_such_a_receive_does_not_block_and_fails_with_its_peer():
    def body(comm):
        work = comm.rank and comm.recv_object(0, async_op=True)
        comm.barrier()
        return failure_of(work.wait) if work else None

    assert_error(comm_threads(2, body)[1], REMOTE, "recv_object")
