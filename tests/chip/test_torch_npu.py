"""`Communicator` on NPU tensors, beside Huawei's real torch_npu in rehearsal."""

import ctypes
import gc
import os
import weakref
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

import harness
import hccl4py
from hccl4py import _backend, _core
from npu_jobs import rehearsing


def npu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).npu()


def every_method(comm):
    rank, peer = comm.rank, 1 - comm.rank

    def own():
        return npu([[1, 2], [10, 20]][rank])

    def check(result, *by_rank):
        assert (result if result is None else result.tolist()) == by_rank[rank]
        assert result is None or result.device == torch.device("npu", rank)

    check(comm.all_reduce(own()), [11, 22], [11, 22])
    check(comm.all_reduce(own(), npu([0, 0]), op="max"), [10, 20], [10, 20])
    check(comm.reduce(own(), root=1), None, [11, 22])
    check(comm.broadcast(own(), root=1), [10, 20], [10, 20])
    check(comm.all_gather(own()), [1, 2, 10, 20], [1, 2, 10, 20])
    check(comm.gather(own()), [1, 2, 10, 20], None)
    check(comm.scatter(own(), npu([0])), [1], [2])
    check(comm.reduce_scatter(own()), [11], [22])
    check(comm.all_to_all(own()), [1, 10], [2, 20])
    check(comm.all_gather_v(npu([rank] * (rank + 1))), [0, 1, 1], [0, 1, 1])
    check(comm.gather_v(npu([rank] * (rank + 1)), None, [1, 2], root=1), None, [0, 1, 1])
    check(comm.scatter_v(npu([4, 5, 6]), npu([0] * (rank + 1)), [1, 2]), [4], [5, 6])
    check(comm.reduce_scatter_v(npu([4, 5, 6]), npu([0] * (rank + 1)), [1, 2]), [8], [10, 12])
    check(comm.all_to_all_v(own(), npu([0, 0]), [1, 1], [1, 1]), [1, 10], [2, 20])
    check(comm.all_to_all_vc(own(), npu([0, 0]), [[0, 2], [2, 0]]), [10, 20], [1, 2])
    check(comm.recv(own(), 0) if rank else comm.send(own(), 1), None, [1, 2])
    check(comm.batch_send_recv([(own(), peer)], [(npu([0, 0]), peer)])[0], [10, 20], [1, 2])
    assert comm.all_reduce(own(), np.zeros(2, np.float32)).tolist() == [11, 22]
    assert comm.all_gather_object(rank) == [0, 1]
    comm.barrier()

    half = npu([40000, 5, 40000], torch.float16)
    several = [npu([rank, 1]), npu([2, 3, 4])[::2]]
    mean = own()
    comm.all_reduce(mean, op="avg")
    comm.all_reduce(half[::2], op="avg", async_op=True).wait()
    comm.all_reduce(several)
    check(mean, [5.5, 11], [5.5, 11])
    assert half.tolist() == [40000, 5, 40000]
    assert [each.tolist() for each in several] == [[1, 2], [4, 8]]


def refusals(comm):
    import torch_npu

    x = npu([1])
    with pytest.MonkeyPatch.context() as patch:
        # Only a kernel could make such a tensor.
        patch.setattr(torch_npu, "get_npu_format", lambda _: 29)
        with pytest.raises(ValueError, match="x has a private NPU format"):
            comm.all_reduce(x)
    with pytest.raises(ValueError, match="x is on device 5"):
        comm.all_reduce(torch.ones(1).to("npu:5"))


def streams(comm):
    source = torch.full((1 << 16,), comm.rank + 1.0).pin_memory()
    result = torch.zeros(1 << 16).pin_memory()
    side = torch.npu.Stream()
    for stream in (torch.npu.current_stream(), side):
        for scale in range(1, 6):
            with torch.npu.stream(stream):
                x = torch.empty(1 << 16, device="npu")
                # Nothing waits for the call.
                x.copy_(source.fill_(scale * (comm.rank + 1.0)), non_blocking=True)
                comm.all_reduce(x, async_op=True)
                result.copy_(x, non_blocking=True)
            stream.synchronize()
            assert set(result.tolist()) == {3 * scale}
    x = npu([comm.rank])
    work = comm.broadcast(x, root=1, stream=side)
    side.synchronize()
    assert x.tolist() == [1]
    work.wait()


def dropped_in_flight(comm):
    if comm.rank == 1:
        harness.listen()
        comm.all_reduce(npu([1] * 64))
        assert comm.all_reduce(npu([1] * 64)).tolist() == [8] * 64
        return
    x, out = npu([7] * 64), npu([0] * 64)
    side = torch.npu.Stream()
    comm.all_reduce(x, out, stream=side)
    work = comm.all_reduce(x, out, stream=side)
    address, alive = x.data_ptr(), weakref.ref(x)
    del x
    gc.collect()
    # torch's allocator would hand out the block again at once.
    assert torch.empty(64, device="npu").data_ptr() != address
    harness.tell()
    assert work.wait().tolist() == [8] * 64
    assert alive() is None


def beside_its_process_group(comm):
    place = {"rank": comm.rank, "world_size": 2, "timeout": timedelta(seconds=harness.PATIENCE)}
    dist.init_process_group("hccl", f"file://{os.environ['STORE']}", **place)
    x, on_host = npu([1, 2]), np.ones(2, np.float32)
    for _ in range(3):
        dist.all_reduce(x)
        comm.all_reduce(x, async_op=True)
        work = dist.all_reduce(x, async_op=True)
        comm.all_reduce(on_host)
        work.wait()
    assert (x.tolist(), on_host.tolist()) == ([512, 1024], [8, 8])

    backend = dist.group.WORLD._get_backend(torch.device("npu"))
    handle = hccl4py.comm_get_handle_with_name(backend.get_hccl_comm_name(comm.rank))
    with hccl4py.Communicator.from_handle(handle) as borrowed:
        assert (borrowed.rank, borrowed.size, borrowed.device) == (comm.rank, 2, comm.rank)
        assert borrowed.all_gather(npu([comm.rank])).tolist() == [0, 1]
    dist.all_reduce(x)
    assert x.tolist() == [1024, 2048]
    dist.destroy_process_group()


def under_graph_capture(comm):
    """The engine has no graphs, so the calls that a graph would record run at once."""
    runtime = ctypes.CDLL(os.environ["CAPTURING"])
    _core.attach_library([runtime._handle, ctypes.CDLL(_backend.ENGINE_PATH)._handle])
    x = npu([1])
    ctypes.c_int.in_dll(runtime, "is_capturing").value = 1
    if comm.rank == 1:
        harness.listen()
    # It must not wait, and so returns though the other rank has made no call.
    assert comm.all_reduce(x) is x
    if comm.rank == 0:
        harness.tell()
    with pytest.raises(ValueError, match="being captured in a graph"):
        comm.all_reduce(x, np.zeros(1, np.float32))
    ctypes.c_int.in_dll(runtime, "is_capturing").value = 0
    assert x.tolist() == [2]


def one_rank():
    with hccl4py.init() as comm:
        assert torch.npu.current_device() == comm.device == comm.rank
        every_method(comm)
        refusals(comm)
        streams(comm)
        dropped_in_flight(comm)
        under_graph_capture(comm)
        beside_its_process_group(comm)


def test_npu_tensors_streams_and_its_process_group(tmp_path):
    paths = {"STORE": str(tmp_path / "store"), "CAPTURING": str(tmp_path / "capturing.so")}
    source = harness.TESTS / "support/doubles/capturing.c"
    harness.output_of("cc", "-shared", "-fPIC", source, "-o", paths["CAPTURING"])
    with harness.job(2, one_rank, **paths, **rehearsing()) as (first, second):
        for _ in range(2):
            first.hear()
            second.say()
        first.result(), second.result()


def with_the_task_queue():
    with hccl4py.init() as comm:
        torch.npu.set_device(comm.device)
        streams(comm)


def test_calls_keep_their_place_among_the_copies_in_torch_npus_task_queue():
    """Without our kernels, which need that queue off."""
    variables = rehearsing() | {"HCCL4PY_REHEARSE": "0", "TASK_QUEUE_ENABLE": "1"}
    harness.results(2, with_the_task_queue, **variables)


def real_device_of(tensor):
    attributes = (ctypes.c_uint32 * 7)()
    runtime = ctypes.CDLL("libascendcl.so")
    assert runtime.aclrtPointerGetAttributes(ctypes.c_void_p(tensor.data_ptr()), attributes) == 0
    return attributes[0]


def with_a_chosen_device():
    def check(size):
        # A new size each time, so that the allocator has to ask the runtime.
        tensor = torch.empty(size << 24, dtype=torch.int8, device="npu")
        assert tensor.device.index == real_device_of(tensor) == 2

    torch.npu.set_device(2)
    check(1)
    with hccl4py.init() as world:
        assert world.device == 2
        check(2)
        with hccl4py.Communicator(1, hccl4py.get_root_info(), 0, device=4) as other:
            check(3)
            assert other.all_reduce(np.ones(1, np.float32)) == world.all_reduce(1.0)
            other.empty(1, "int8")
            check(4)
    check(5)


def test_no_call_changes_the_device_that_torch_has_chosen():
    harness.fresh(with_a_chosen_device, LOCAL_RANK="0", RANK="0", WORLD_SIZE="1", **rehearsing())
