"""Communicator's methods against the reference."""

import ctypes

import numpy as np
import pytest

import hccl4py
from codes import PARA, PTR, TIMEOUT
from harness import assert_error, comm_threads, failure_of, flat_threads, on_both_engines, results
from method_suite import every_method


@pytest.mark.parametrize(("size", "chip"), [(1, ""), (3, ""), (2, "a2"), (3, "950")])
def test_every_method_against_the_reference(size, chip):
    results(size, every_method, HCCL4PY_CHIP=chip)


@on_both_engines
def test_the_standard_in_place_forms():
    def body(comm):
        gathered, reduced, rooted = (
            np.zeros((3, 2), np.int32),
            np.arange(6, dtype=np.int32),
            np.zeros((3, 2), np.int32),
        )
        gathered[comm.rank] = rooted[comm.rank] = comm.rank + 1
        comm.all_gather(gathered[comm.rank], gathered)
        comm.gather(rooted[comm.rank], rooted, root=0)
        mine = comm.reduce_scatter(reduced, reduced.reshape(3, 2)[comm.rank])
        comm.all_reduce(gathered, gathered.ravel())
        return gathered[:, 0].tolist(), mine.tolist(), rooted[:, 1].tolist()

    assert comm_threads(3, body) == [
        ([3, 6, 9], [0, 3], [1, 2, 3]),
        ([3, 6, 9], [6, 9], [0, 2, 0]),
        ([3, 6, 9], [12, 15], [0, 0, 3]),
    ]


@on_both_engines
def test_split_nests_and_orders_by_key():
    def body(comm):
        half = comm.split(
            None if comm.rank == 4 else ("even", "odd")[comm.rank % 2], key=-comm.rank
        )
        if half is None:
            return None
        with half, half.split(half.rank) as single:
            return (
                half.rank,
                half.all_gather_object(comm.rank),
                single.size,
                half.device == comm.device,
            )

    expected = [
        (1, [2, 0], 1, True),
        (1, [3, 1], 1, True),
        (0, [2, 0], 1, True),
        (0, [3, 1], 1, True),
        None,
    ]
    assert comm_threads(5, body) == expected


@on_both_engines
def test_name_ranks_and_local_rank():
    def body(comm):
        half = comm.split(comm.rank % 2, key=-comm.rank, name=f"half {comm.rank % 2}")
        with half, half.split(0, key=-half.rank) as again:
            assert again.name not in ("", comm.name, half.name)
            assert hccl4py.get_comm_name(half.handle) == half.name
            assert hccl4py.Communicator.from_handle(again.handle).ranks == again.ranks
            return comm.name, comm.ranks, comm.local_rank, half.name, half.ranks, again.ranks

    config = hccl4py.config_init(hcclCommName="world")
    assert comm_threads(4, body, config=config)[3] == (
        "world",
        (0, 1, 2, 3),
        3,
        "half 1",
        (3, 1),
        (1, 3),
    )


def from_root_infos_within_a_job():
    with hccl4py.init() as world:
        root_info = world.broadcast_object(hccl4py.get_root_info() if world.rank == 0 else None)
        with hccl4py.Communicator(2, root_info, 1 - world.rank) as backwards:
            return backwards.ranks, comm_threads(3, lambda comm: comm.ranks)


def test_a_root_info_keeps_the_jobs_ranks_unless_its_members_share_one():
    assert results(2, from_root_infos_within_a_job) == [((1, 0), [(0, 1, 2)] * 3)] * 2


def test_split_keeps_the_config():
    def body(comm):
        with comm.split(0) as part:
            return failure_of(part.recv, bytearray(1), 1 - part.rank)

    for error in comm_threads(2, body, config=hccl4py.config_init(hcclExecTimeOut=1)):
        assert_error(error, TIMEOUT, "hcclExecTimeOut=1")


@on_both_engines
def test_from_handle_takes_arrays_and_leaves_the_handle_alive():
    def body(handle, _stream, rank):
        for given in (handle, handle.value, ctypes.c_void_p(handle.value)):
            with hccl4py.Communicator.from_handle(given, timeout=100) as comm:
                assert (comm.rank, comm.size, comm.device, comm.timeout) == (rank, 2, rank, 100)
                work = comm.all_reduce(np.ones(2, np.float32), async_op=True)
            assert work.wait().tolist() == [2, 2]
            assert "closed" in repr(comm)
            assert_error(failure_of(comm.barrier), PTR, "closed")
        comm = hccl4py.Communicator.from_handle(handle)
        assert comm.all_reduce(1) == hccl4py.get_rank_size(handle) == 2
        hccl4py.destroy_comm(handle)
        assert_error(failure_of(comm.barrier), PTR, "closed")

    flat_threads(2, body)
    assert_error(failure_of(hccl4py.Communicator.from_handle, None), PTR, "null")
    assert_error(failure_of(hccl4py.Communicator.from_handle, 12345), PARA, "not valid")


def test_a_misplaced_argument_gets_one_sentence():
    x = np.ones(2)
    with hccl4py.init() as comm:
        for call, sentence in [
            (
                lambda: comm.broadcast(x, 0),
                "broadcast() takes 1 argument by position, but got 2; "
                "give root by name, as root=...",
            ),
            (
                lambda: comm.barrier(asynch=True),
                "barrier() has no argument 'asynch'; it takes async_op, stream",
            ),
            (lambda: comm.scatter(x), "scatter() needs the argument out"),
            (lambda: comm.all_reduce(x, x=x), "all_reduce() got x both by position and by name"),
            (lambda: comm.barrier(async_op="yes"), "async_op must be True or False, not str"),
            (lambda: comm.close(True), "close() takes 0 arguments by position, but got 1"),
            (lambda: hccl4py.barrier(comm.handle), "barrier() needs the argument stream"),
            (lambda: hccl4py.HcclSendRecvItem(0, 1), "HcclSendRecvItem() needs the argument count"),
            (
                hccl4py.Communicator.__new__(hccl4py.Communicator).barrier,
                "this Communicator was never initialised",
            ),
        ]:
            with pytest.raises(TypeError) as raised:
                call()
            assert str(raised.value) == sentence
        assert comm.all_reduce(**{"".join("x"): x, "".join(["async", "_op"]): np.True_}).wait() is x
