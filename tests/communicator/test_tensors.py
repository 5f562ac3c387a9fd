"""torch tensors on the CPU."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import hccl4py
from codes import PARA
from harness import (
    assert_error,
    comm_threads,
    eventually,
    failure_of,
    fresh,
    on_both_engines,
    results,
    two_ranks,
)
from hccl4py import acl


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.complex64],
    ids=str,
)
def test_tensors_are_reduced_where_they_are(dtype):
    def body(comm):
        whole = (torch.arange(8) * (comm.rank + 1)).to(dtype)
        comm.all_reduce(whole[2:6].view(2, 1, 2))
        gathered = comm.all_gather(whole[:2], async_op=True).wait()
        assert (type(gathered), gathered.dtype) == (torch.Tensor, dtype)
        return whole.tolist(), gathered.tolist()

    assert comm_threads(2, body)[0] == ([0, 1, 6, 9, 12, 15, 6, 7], [0, 1, 0, 2])


def test_torch_and_numpy_agree_on_types():
    def body(comm):
        for ours, theirs in (
            (torch.bfloat16, ml_dtypes.bfloat16),
            (torch.float8_e4m3fn, ml_dtypes.float8_e4m3fn),
            (torch.bool, bool),
        ):
            assert comm.all_gather(torch.ones(1).to(ours), np.zeros(2, theirs)).tolist() == [1, 1]
        return comm.all_reduce(torch.empty(0, 3)).shape

    assert comm_threads(2, body) == [(0, 3)] * 2


def test_refusals():
    z = torch.ones(2, dtype=torch.complex64)
    whole, shrunk = torch.ones(4), torch.ones(4)
    freed = whole[2:]
    whole.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(8)
    with two_ranks() as (comm, peer):
        for tensor, kind, phrase in [
            (torch.ones(1).expand(3), ValueError, "overlap"),
            (freed, ValueError, "no memory of its own"),
            (shrunk, ValueError, "needs 16 bytes of its storage"),
            (torch.ones(2, requires_grad=True), ValueError, "requires grad"),
            (torch.nn.Parameter(torch.ones(2)), ValueError, "requires grad"),
            (z.conj(), ValueError, "conjugated"),
            (z[:1].conj().imag, ValueError, "negated"),
            (torch.ones(2, device="meta"), ValueError, "another device"),
            (torch.ones(2).to_sparse(), TypeError, "sparse"),
        ]:
            with pytest.raises(kind, match=f"x .*{phrase}"):
                comm.all_reduce(tensor)
        with pytest.raises(TypeError, match="Communicator"):
            acl.free(torch.tensor([8]))
        weight = torch.nn.Parameter(torch.ones(2))
        work = peer.all_reduce(torch.ones(2), torch.empty(2), async_op=True)
        with torch.no_grad():
            comm.all_reduce(weight)
        assert weight.tolist() == work.wait().tolist() == [2, 2]


def with_a_dtensor(path):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group("gloo", f"file://{path}", rank=0, world_size=1)
    whole = distribute_tensor(torch.ones(8), init_device_mesh("cpu", (1,)), [Shard(0)])
    with hccl4py.init() as comm:
        for tensor in (whole, whole[2:], whole[::2]):
            with pytest.raises(ValueError, match="x has no memory of its own"):
                comm.all_reduce(tensor)
        return comm.all_gather(whole[2:].to_local()).tolist()


def test_a_tensor_that_wraps_another_is_refused(tmp_path):
    assert fresh(with_a_dtensor, tmp_path / "store", GLOO_SOCKET_IFNAME="lo") == [1] * 6


@on_both_engines
def test_channels_last_on_one_rank_only():
    values = torch.arange(48.0).view(2, 3, 2, 4)

    def body(comm):
        layout = torch.channels_last if comm.rank else torch.contiguous_format
        x = values.clone(memory_format=layout)
        assert torch.equal(comm.all_gather(x), torch.cat([values, values]))
        comm.all_reduce([x, torch.ones(2, 2).T], async_op=True).wait()
        return torch.equal(x, 2 * values) and x.is_contiguous(memory_format=layout)

    assert comm_threads(2, body) == [True] * 2


WRITES = [
    lambda comm, x: comm.all_reduce(x),
    lambda comm, x: comm.all_reduce(x, async_op=True).wait(),
    lambda comm, x: comm.all_reduce([torch.ones(1), x]),
    lambda comm, x: comm.all_reduce(x.detach()[::2]),
    lambda comm, x: comm.all_gather(torch.ones(2), x),
    lambda comm, x: comm.batch_send_recv([(torch.ones(4), 1 - comm.rank)], [(x, 1 - comm.rank)]),
]


@on_both_engines
def test_autograd_notices_a_saved_tensor_that_was_written_but_not_one_that_was_read():
    def body(comm):
        weight = torch.ones(4, requires_grad=True)
        for write in WRITES:
            x = torch.ones(4)
            loss = (weight * x).sum()
            write(comm, x)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
        loss = (weight * x).sum()
        comm.all_gather(x)
        loss.backward()
        with torch.inference_mode():
            return comm.all_reduce(torch.ones(1)).item()

    assert comm_threads(2, body) == [2, 2]


def test_every_rank_refuses_what_would_lose_its_gradient_and_the_advice_works():
    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(context, comm, x):
            context.comm = comm
            return comm.all_reduce(x, torch.empty_like(x))

        @staticmethod
        def backward(context, gradient):
            return None, context.comm.all_reduce(gradient.clone())

    def body(comm):
        x, plain = torch.ones(2, requires_grad=True), torch.ones(1)
        for call in (
            lambda: comm.all_gather(x * 2),
            lambda: comm.gather(x),
            lambda: comm.reduce(x),
            lambda: comm.broadcast(x),
            lambda: comm.broadcast([x]),
            lambda: comm.scatter(x, plain),
            lambda: comm.gather(plain, x),
            lambda: comm.all_gather_v(x),
            lambda: comm.send(x, 1 - comm.rank),
        ):
            with pytest.raises(ValueError, match="requires grad"):
                call()
        assert comm.all_gather(x.detach()).tolist() == [1] * 4
        (Sum.apply(comm, x) * (comm.rank + 1)).sum().backward()
        return x.grad.tolist()

    assert comm_threads(2, body) == [[3, 3]] * 2


@pytest.mark.filterwarnings("ignore")
def test_forward_mode_and_vmap_cannot_miss_a_call():
    forward_ad, x = torch.autograd.forward_ad, torch.ones(2)
    with two_ranks() as (comm, _):
        with forward_ad.dual_level(), pytest.raises(ValueError, match="x has a forward-mode"):
            comm.all_gather(forward_ad.make_dual(x, x))
        with pytest.raises(ValueError, match=r"x is inside a torch\.func"):
            torch.vmap(comm.all_reduce)(x)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_tracing_cannot_miss_a_call():
    with two_ranks() as (comm, _), pytest.raises(ValueError, match="cannot record"):
        torch.jit.trace(lambda x: comm.all_reduce(x * 1), torch.ones(2))


@pytest.mark.filterwarnings("ignore")
def test_no_graph_leaves_out_a_call_unless_an_operator_has_it():
    from torch.fx.experimental.proxy_tensor import make_fx

    constant, x = torch.ones(2), torch.ones(2)
    with hccl4py.Communicator(1, hccl4py.get_root_info(), 0) as comm:

        class Model(torch.nn.Module):
            def forward(self, x):
                return x + comm.all_gather(constant)

        for trace in (
            lambda: make_fx(lambda x: comm.all_reduce(x * 1))(x),
            lambda: make_fx(lambda x: comm.all_reduce(x * 1), pre_dispatch=True)(x),
            lambda: torch.fx.symbolic_trace(Model()),
            lambda: torch.export.export(Model(), (x,), strict=False),
        ):
            with pytest.raises(ValueError, match="cannot record this call"):
                trace()

        @torch.library.custom_op("hccl4py_test::gather", mutates_args=())
        def gather(x: torch.Tensor) -> torch.Tensor:
            return comm.all_gather(x)

        assert make_fx(lambda x: gather(x))(x)(x * 3).tolist() == [3, 3]


def test_a_queued_tensor_cannot_be_resized_until_the_work_is_over():
    with two_ranks() as (comm, peer):
        x = torch.ones(1000)
        works = [comm.all_reduce(x, async_op=True), comm.all_reduce(x[:10], async_op=True)]
        for count, work in zip((1000, 10), works, strict=True):
            with pytest.raises(RuntimeError, match="not resizable"):
                x.untyped_storage().resize_(0)
            peer.all_reduce(torch.ones(count))
            work.wait()
        assert (x[0], x[10]) == (3, 2)
        x.resize_(5000)

        replaced = torch.ones(1 << 20)
        comm.send(replaced, 1, async_op=True)
        replaced.data = torch.zeros(1)
        gc.collect()
        assert peer.recv(torch.empty(1 << 20), 0).sum() == 1 << 20


def test_memory_that_torch_moves_under_a_queued_call_stays_valid_and_gets_its_result():
    with two_ranks() as (comm, peer):
        x, out = torch.ones(1 << 22), torch.zeros(1 << 22)
        gate = comm.barrier(async_op=True)
        work = comm.all_reduce(x, out, async_op=True)
        x.share_memory_(), out.share_memory_()
        litter = [torch.full((1 << 22,), 1000.0) for _ in range(4)]
        peer.barrier()
        assert peer.all_reduce(torch.ones(1 << 22)).unique().tolist() == [2]
        assert work.wait().unique().tolist() == [2]
        assert out.is_shared()
        del gate, litter


def test_calls_stay_in_order_across_a_move_of_their_tensor():
    with two_ranks() as (comm, peer):
        for step, moves_after in itertools.product((1, 2), (1, 2)):
            x = torch.zeros(1000 * step)[::step]
            works = [comm.recv(x, 1, async_op=True)]
            for reduced in (x, [x, torch.ones(1)], x[:1]):
                if len(works) == moves_after:
                    x.share_memory_()
                works.append(comm.all_reduce(reduced, async_op=True))
            works.append(comm.send(x, 1, async_op=True))
            peer.send(torch.full((1000,), 7.0), 0)
            for reduced in (torch.ones(1000), [torch.ones(1000), torch.ones(1)], torch.ones(1)):
                peer.all_reduce(reduced)
            assert peer.recv(torch.zeros(1000), 0).tolist() == [10] + [9] * 999
            works[-1].wait()
            assert x.tolist() == [10] + [9] * 999


@on_both_engines
def test_a_tensor_that_is_copied_for_its_call_is_held_like_any_other():
    with two_ranks() as (comm, peer):
        x = torch.ones(8)
        work = comm.all_reduce([x[::2], x[1::2]], async_op=True)
        with pytest.raises(RuntimeError, match="not resizable"):
            x.untyped_storage().resize_(0)
        x.share_memory_()
        later = comm.all_gather(x, async_op=True)
        peer.all_reduce([torch.ones(4), torch.ones(4)])
        assert peer.all_gather(torch.zeros(8))[:8].tolist() == [2] * 8
        work.wait(), later.wait()


def test_a_gradient_that_is_dropped_while_queued_can_be_resized_afterwards():
    with two_ranks() as (comm, peer):
        weight = torch.ones(4, requires_grad=True)
        weight.sum().backward()
        gradient = weight.grad
        work = comm.all_reduce(gradient, async_op=True)
        weight.grad = None
        peer.all_reduce(torch.ones(4))
        work.wait()
        gradient.untyped_storage().resize_(0)


@pytest.mark.parametrize("count", [100, 1 << 22])
def test_another_thread_may_move_the_input_of_a_blocking_call(count):
    with two_ranks() as (comm, peer), ThreadPoolExecutor(1) as pool:
        x = torch.ones(count)
        sending = pool.submit(comm.send, x, 1)
        eventually(lambda: not x.untyped_storage().resizable())
        x.share_memory_()
        litter = [torch.full((count,), 1000.0) for _ in range(8)]
        assert peer.recv(torch.zeros(count), 0).unique().tolist() == [1]
        sending.result()
        del litter


def test_a_numpy_view_made_while_a_call_is_queued_forbids_resizing_but_a_torch_view_does_not():
    with two_ranks() as (comm, peer):
        viewed, sliced, shared = torch.ones(1 << 20), torch.ones(8), torch.ones(8).share_memory_()
        works = [comm.send(x, 1, async_op=True) for x in (viewed, sliced, sliced.data, shared)]
        views = viewed.numpy(), sliced[2:].view(2, 3)
        assert shared.is_shared()
        assert not shared.untyped_storage().resizable()
        for work, count in zip(works, (1 << 20, 8, 8, 8), strict=True):
            peer.recv(torch.empty(count), 0)
            work.wait()
        with pytest.raises(RuntimeError, match="not resizable"):
            viewed.untyped_storage().resize_(0)
        assert views[0][-1] == 1
        sliced.untyped_storage().resize_(0)


def drop_an_alias(x, older):
    older.clear()


def save_for_backward(x, older):
    older.append(x * torch.ones(1, requires_grad=True))


@pytest.mark.parametrize(
    ("has_alias", "disguise"), [(True, drop_an_alias), (False, save_for_backward)]
)
@pytest.mark.parametrize("count", [8, 1 << 16])
def test_a_numpy_view_keeps_its_memory_whatever_else_changes_the_counts(has_alias, disguise, count):
    with two_ranks() as (comm, peer):
        x = torch.ones(count)
        older = [x.detach()] if has_alias else []
        work = comm.send(x, 1, async_op=True)
        disguise(x, older)
        view = x[1:].numpy()
        assert peer.recv(torch.zeros(count), 0).sum() == count
        work.wait()
        with pytest.raises(RuntimeError, match="not resizable"):
            x.untyped_storage().resize_(0)
        assert view.sum() == count - 1


def test_a_tensor_with_an_older_alias_is_staged_and_stays_resizable():
    with two_ranks() as (comm, peer):
        whole, moved, freed = (torch.arange(4096.0) for _ in range(3))
        aliases = [each.detach() for each in (whole, moved, freed)]
        works = [comm.gather(whole[:2048], whole, async_op=True)]
        works += [comm.all_reduce(x, async_op=True) for x in (moved, moved, freed)]
        moved.share_memory_()
        works.append(comm.all_reduce(moved, async_op=True))
        peer.gather(torch.ones(2048))
        assert works[0].wait().tolist() == [*range(2048), *[1] * 2048]
        for _ in range(4):
            peer.all_reduce(torch.ones(4096))
        assert works[-1].wait().tolist() == list(range(3, 4099))
        whole.untyped_storage().resize_(0)

        work = comm.all_reduce(freed, async_op=True)
        freed.untyped_storage().resize_(0)
        peer.all_reduce(torch.ones(4096))
        assert_error(failure_of(work.wait), PARA, "x was resized")
        del aliases


def bump_as_an_old_torch_does():
    torch.__version__ = torch.torch_version.TorchVersion("2.1.0")
    x = torch.ones(1)
    hccl4py.init().all_reduce(x)
    return x._version


def test_a_torch_before_2_5_has_its_versions_bumped_too():
    assert fresh(bump_as_an_old_torch_does) == 1


def test_a_storage_can_be_freed_straight_after_wait():
    def body(comm):
        x = torch.ones(4)
        for step in range(300):
            x.untyped_storage().resize_(16)
            work = comm.all_reduce(x.view(2, 2), async_op=True)
            if step % 2:
                work.future()
            work.wait()
            x.untyped_storage().resize_(0)

    comm_threads(2, body)


def compiled(steps):
    class Layer(torch.nn.Module):
        def __init__(self, comm):
            super().__init__()
            self.comm = comm

        def forward(self, x):
            total = self.comm.all_reduce(x * (self.comm.rank + 1))
            work = self.comm.all_gather(total + 1, async_op=True)
            return work.wait() * self.comm.size + self.comm.broadcast_object(self.comm.rank)

    with hccl4py.init() as comm:
        layer = torch.compile(Layer(comm), backend="eager")
        return [layer(torch.full((1,), float(step))).tolist() for step in range(steps)]


def test_methods_inside_torch_compile():
    assert results(2, compiled, 2) == [[[2, 2], [8, 8]]] * 2


def queue_under_another_default_type():
    torch.set_default_dtype(torch.bfloat16)
    return comm_threads(2, lambda comm: comm.all_reduce(torch.ones(1), async_op=True).wait().item())


def test_torchs_default_type_does_not_matter():
    assert fresh(queue_under_another_default_type) == [2, 2]


def test_subnormals_survive_torchs_flush_mode():
    def body(comm):
        x = np.full(100, 1, np.uint32).view(np.float32)
        assert torch.set_flush_denormal(True)
        comm.all_reduce(x)
        torch.set_flush_denormal(False)
        return set(x.view(np.uint32))

    assert comm_threads(2, body) == [{2}] * 2
