"""Beside Huawei's real torch_npu, which runs on the host engine in rehearsal.

It has no kernels there. So tensors are filled and read by copies, and where the binding has torch
convert or divide one, that is done on the CPU.
"""

import ctypes
import gc
import os
import weakref
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import harness
import hccl4py
import torch_npu_root


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    if torch.version.cuda or torch.version.hip or not torch.__version__.startswith("2.13."):
        pytest.skip(f"torch_npu 2.13 needs a CPU build of torch 2.13, not {torch.__version__}")
    if not (torch_npu_root.PACKAGES / "torch_npu").exists():
        assert not os.environ.get("CI")
        pytest.skip("torch_npu is not installed; `make test` does that")
    return torch_npu_root.build(tmp_path_factory.mktemp("cann"))


def npu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).npu()


def whole(tensor):
    """Its storage, as a flat tensor."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def read(tensor):
    on_cpu = whole(tensor).cpu()
    return on_cpu.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class KernelsOnCpu(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket not in (torch.ops.aten.copy_, torch.ops.aten.div_):
            return function(*args, **(kwargs or {}))
        target, other = args
        on_cpu = read(target)
        function(on_cpu, read(other) if isinstance(other, torch.Tensor) else other)
        whole(target).copy_(whole(on_cpu))
        return target


def every_method(comm):
    rank, peer = comm.rank, 1 - comm.rank

    def own():
        return npu([[1, 2], [10, 20]][rank])

    def check(result, *by_rank):
        assert (result if result is None else read(result).tolist()) == by_rank[rank]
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
    with KernelsOnCpu():
        comm.all_reduce(mean, op="avg")
        comm.all_reduce(half[::2], op="avg", async_op=True).wait()
        comm.all_reduce(several)
    check(mean, [5.5, 11], [5.5, 11])
    assert read(half).tolist() == [40000, 5, 40000]
    assert [read(each).tolist() for each in several] == [[1, 2], [4, 8]]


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


def streams_and_the_task_queue(comm):
    source = torch.full((1 << 16,), comm.rank + 1.0).pin_memory()
    result = torch.zeros(1 << 16).pin_memory()
    side = torch.npu.Stream()
    for stream in (torch.npu.current_stream(), side):
        for scale in range(1, 6):
            with torch.npu.stream(stream):
                x = torch.empty(1 << 16, device="npu")
                # The copies go through torch_npu's queue, and nothing waits for the call.
                x.copy_(source.fill_(scale * (comm.rank + 1.0)), non_blocking=True)
                comm.all_reduce(x, async_op=True)
                result.copy_(x, non_blocking=True)
            stream.synchronize()
            assert set(result.tolist()) == {3 * scale}
    x = npu([comm.rank])
    work = comm.broadcast(x, root=1, stream=side)
    side.synchronize()
    assert read(x).tolist() == [1]
    work.wait()


def dropped_in_flight(comm):
    if comm.rank == 1:
        harness.listen()
        comm.all_reduce(npu([1] * 64))
        assert read(comm.all_reduce(npu([1] * 64))).tolist() == [8] * 64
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
    assert read(work.wait()).tolist() == [8] * 64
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
    assert (read(x).tolist(), on_host.tolist()) == ([512, 1024], [8, 8])

    backend = dist.group.WORLD._get_backend(torch.device("npu"))
    handle = hccl4py.comm_get_handle_with_name(backend.get_hccl_comm_name(comm.rank))
    with hccl4py.Communicator.from_handle(handle) as borrowed:
        assert (borrowed.rank, borrowed.size, borrowed.device) == (comm.rank, 2, comm.rank)
        assert read(borrowed.all_gather(npu([comm.rank]))).tolist() == [0, 1]
    dist.all_reduce(x)
    assert read(x).tolist() == [1024, 2048]
    dist.destroy_process_group()


def under_graph_capture(comm):
    """The engine has no graphs, so the calls that a graph would record run at once."""
    runtime = ctypes.CDLL(f"{os.environ['ASCEND_HOME_PATH']}/lib64/libascendcl.so")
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
    assert read(x).tolist() == [2]


def one_rank():
    with hccl4py.init() as comm:
        assert torch.npu.current_device() == comm.device == comm.rank
        every_method(comm)
        refusals(comm)
        streams_and_the_task_queue(comm)
        dropped_in_flight(comm)
        under_graph_capture(comm)
        beside_its_process_group(comm)


def test_npu_tensors_streams_and_its_process_group(environment, tmp_path):
    with harness.job(2, one_rank, STORE=str(tmp_path / "store"), **environment) as (first, second):
        for _ in range(2):
            first.hear()
            second.say()
        first.result(), second.result()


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


def test_no_call_changes_the_device_that_torch_has_chosen(environment):
    harness.fresh(with_a_chosen_device, LOCAL_RANK="0", RANK="0", WORLD_SIZE="1", **environment)
