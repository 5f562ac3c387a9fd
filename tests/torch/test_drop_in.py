"""What a program that was written for Gloo takes for granted. Gloo runs the same checks."""

import contextlib
import gc
import os
import sys
import time
import warnings
import weakref
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError, ReduceOp

import harness
import hccl4py.torch
import torch_jobs
from harness import COMMAND, output_of
from hosts import spread_results

HAS_DISPATCHER = torch.__version__ >= "2.14"
CPU = torch.device("cpu")
set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout


def on_both(check):
    """check(rank, size, group) runs on Gloo too, which shows that it asks for nothing more."""

    def run(rank, size):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for backend in ("gloo", "hccl4py"):
                check(rank, size, dist.new_group(backend=backend, timeout=timedelta(seconds=77)))
                dist.barrier()

    run.__name__, run.__module__ = check.__name__, check.__module__
    return run


def refused_without_dispatcher(group, kind, words):
    if HAS_DISPATCHER or dist.get_backend(group) == "gloo":
        return contextlib.nullcontext()
    return pytest.raises(kind, match=words)


@on_both
def tracers_see_calls(rank, size, group):
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.flop_counter import FlopCounterMode

    def summed(x):
        dist.all_reduce(y := x + 1, group=group)
        return y

    with refused_without_dispatcher(group, DistBackendError, "make_fx.*needs torch 2.14"):
        assert "c10d.allreduce_" in make_fx(summed)(torch.ones(1)).code
    with refused_without_dispatcher(group, DistBackendError, "CommDebugMode.*needs torch 2.14"):
        with CommDebugMode() as counter:
            summed(torch.ones(1))
        assert counter.get_total_counts() == 1
    with FlopCounterMode(display=False):
        assert summed(torch.ones(1)).item() == 2 * size


@on_both
def tensors_without_memory(rank, size, group):
    from torch._subclasses import FakeTensorMode

    with refused_without_dispatcher(group, DistBackendError, "on meta"):
        dist.broadcast(torch.ones(2, device="meta"), 0, group)
    with refused_without_dispatcher(group, ValueError, "no memory"), FakeTensorMode():
        dist.broadcast(torch.ones(2), 0, group)


@on_both
def functional_forms(rank, size, group):
    from torch.distributed import _functional_collectives as functional

    time.sleep(0.1 * rank)
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x := torch.ones(1), group=group, async_op=True)
        assert functional.wait_tensor(x).item() == size
    with refused_without_dispatcher(group, RuntimeError, "No backend type"):
        tensors = [torch.tensor([rank + 1.0]), torch.zeros(1)]
        results = torch.ops._c10d_functional.batch_p2p_ops(
            ["isend", "irecv"], [1 - rank] * 2, [0, 0], tensors, group.group_name
        )
        assert [functional.wait_tensor(each) for each in results][1].item() == 2 - rank


@on_both
def forms_of_arguments(rank, size, group):
    x, out = torch.ones(2), torch.zeros(2)
    group.allreduce(tensors=[x]).wait()
    group.allreduce(tensor=x, op=ReduceOp.SUM, timeout=timedelta(seconds=60)).wait()
    group.broadcast(x.add_(rank), np.int64(1)).wait()
    group.reduce(tensor=x, root=0, op=ReduceOp.MAX).wait()
    assert rank != 0 or x.tolist() == [5, 5]
    outs = (torch.zeros(()), torch.zeros(()))
    group.allgather(input_tensor=torch.tensor(1.0 * rank), output_tensors=outs).wait()
    assert [each.item() for each in outs] == [0, 1]
    for ones in (np.ones(2, int), list(torch.ones(2, dtype=torch.int64)), (np.int32(1), 1)):
        dist.all_to_all_single(out, x.fill_(rank), ones, ones, group)
        assert out.tolist() == [0, 1]
    transfer = {"srcRank": 0} if rank else {"dstRank": 1}
    (group.recv if rank else group.send)(tensors=[x], **transfer, tag=np.int64(3)).wait()
    assert x.tolist() == [0, 0]


@on_both
def parts_of_a_group(rank, size, group):
    assert group._get_backend(CPU).options._timeout == timedelta(seconds=77)
    before = group._get_sequence_number_for_group()
    dist.barrier(group)
    assert group._get_sequence_number_for_group() == before + 1

    store = dist.PrefixStore(f"merged/{dist.get_backend(group)}", group.get_group_store())
    if not HAS_DISPATCHER and dist.get_backend(group) == "gloo":
        return  # On torch 2.13, Gloo's own split and merge can hang.
    for part in (group.split_group([0, 1]), group.merge_remote_group(store, 2)):
        part.allreduce([x := torch.ones(1)]).wait()
        assert x.item() == 2
    alone = group.split_group([1], group_name=f"alone {group.group_name}")
    assert (alone.rank(), alone.size()) == (0, 1) if rank else alone is None


@on_both
def parts_of_a_work(rank, size, group):
    if rank == 1:
        dist.recv(torch.ones(1), 0, group)
    work = dist.all_reduce(x := torch.ones(1), group=group, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        dist.send(torch.ones(1), 1, group)
    harness.eventually(work.is_completed)
    assert (work.is_success(), work.result()[0].item(), x.item()) == (True, 2, 2)

    blocking = dist.AllreduceOptions()
    blocking.asyncOp = False
    assert group.allreduce([x], blocking).get_future().wait()[0].item() == 4

    work = (dist.irecv if rank else dist.isend)(x, 1 - rank, group)
    work.wait()
    assert rank == 0 or work._source_rank() == 0


@on_both
def nothing_is_kept_after_wait(rank, size, group):
    gc.disable()
    hidden = torch.ones(8, requires_grad=True).exp()
    loss, alive = (hidden * hidden).mean(), weakref.ref(hidden)
    dist.all_reduce(loss, group=group, async_op=True).wait()
    del loss, hidden
    harness.eventually(lambda: alive() is None)
    gc.enable()

    flat = torch.ones(1 << 16)
    time.sleep(0.1 * rank)
    work = dist.all_reduce(flat[:100], group=group, async_op=True)
    views = flat.view(4, -1), flat.detach()
    work.wait()
    views[1].untyped_storage().resize_(0)


@on_both
def events_of_the_profiler(rank, size, group):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(2, 3), group=group)
        dist.all_gather([torch.ones(4), torch.ones(4)], torch.ones(4), group)
    prefix = f"{dist.get_backend(group)}:"
    events = {e.name: e.input_shapes for e in profile.events() if e.name.startswith(prefix)}
    assert events == {f"{prefix}all_reduce": [[2, 3]], f"{prefix}all_gather": [[4]]}


@on_both
def patience(rank, size, group):
    """Neither a late rank 0, nor a receive that is only polled, runs out of time."""
    time.sleep(0.5 * (rank == 0))
    group.monitored_barrier(timedelta(seconds=0.3))
    set_timeout(timedelta(seconds=1), group)
    x = torch.ones(1)
    work = None if rank else dist.irecv(x, 1, group, tag=3)
    for _ in range(15):
        time.sleep(0.1)
        dist.barrier(group)
        assert rank or not work.is_completed()
    dist.barrier(group)
    dist.send(x, 0, group, tag=3) if rank else work.wait()


@on_both
def autograd_notices_a_gather(rank, size, group):
    for gather in (dist.all_gather_single, lambda out, *rest: dist.all_gather(list(out), *rest)):
        saved = torch.ones(2, 1)
        loss = (torch.ones(1, requires_grad=True) * saved).sum()
        gather(
            saved, torch.ones(1, 1) if gather is dist.all_gather_single else torch.ones(1), group
        )
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@on_both
def a_sparse_sum_is_covered(rank, size, group):
    """By a barrier, and by destroying its group."""
    for cover in (dist.barrier, lambda g: dist.barrier(g, True).wait(), dist.destroy_process_group):
        time.sleep(0.1 * rank)
        work = dist.all_reduce(x := torch.ones(2).to_sparse(), group=group, async_op=True)
        cover(group)
        if cover is dist.destroy_process_group:
            work.wait()
        assert x.to_dense().tolist() == [2, 2]


def time_outs(rank, size):
    """Each way to shorten a wait, and each way to lengthen it."""
    short, long = timedelta(seconds=0.2), timedelta(seconds=90)

    def call(group, timeout, is_async=True):
        opts = dist.AllreduceOptions()
        opts.timeout, opts.asyncOp = timeout, is_async
        return group.allreduce([torch.ones(1)], opts)

    def by_setter(group, timeout):
        set_timeout(timeout, group)
        dist.all_reduce(torch.ones(1), group=group)

    for way in (
        by_setter,
        lambda group, timeout: call(group, timeout).wait(),
        lambda group, timeout: call(group, timeout).get_future().wait(),
        lambda group, timeout: call(group, timeout, is_async=False),
        lambda group, timeout: group.monitored_barrier(timeout),
    ):
        group = dist.new_group(timeout=long)
        set_timeout(short, group)
        time.sleep(0.5 * rank)
        way(group, long)
        set_timeout(long, group)
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"timeout=0\.2 s.*Missing: rank 1"):
                way(group, short)
        dist.barrier()


def integer_averages(rank, size):
    """Each is exact, though the sum does not fit the type."""
    for dtype in (torch.int8, torch.int16, torch.int32, torch.int64):
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        pairs = [(high, high), (low, low), (high, high - 3), (low, low + 3), (low, high), (-3, 0)]
        means = [abs(a + b) // 2 * (1 if a + b > 0 else -1) for a, b in pairs]
        x = torch.tensor([pair[rank] for pair in pairs], dtype=dtype)
        dist.reduce_scatter_single(out := x.new_empty(3), x, ReduceOp.AVG)
        dist.all_reduce(x, ReduceOp.AVG)
        assert (x.tolist(), out.tolist()) == (means, means[3 * rank : 3 * rank + 3])
    x = torch.tensor([2**64 - 1 - 3 * rank, rank, (2**64 - 1) * rank], dtype=torch.uint64)
    dist.all_reduce(x, ReduceOp.AVG)
    assert x.tolist() == [2**64 - 3, 0, 2**63 - 1]


class SmallestStore(dist.Store):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def add(self, key, amount):
        return self.inner.add(key, amount)

    def wait(self, *arguments):
        self.inner.wait(*arguments)


def groups_of_their_own(rank, size):
    """Twice on each store, with the ranks in another order."""
    inner = dist.PrefixStore("own", dist.group.WORLD.get_group_store())
    for store in (inner, SmallestStore(inner)) * 2:
        group = hccl4py.torch.process_group(store, 1 - rank, 2, timeout=timedelta(seconds=60))
        dist.broadcast(x := torch.tensor([rank]), group=group, group_src=0)
        assert (x.item(), group.rank(), group.size()) == (1, 1 - rank, 2)
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.parallel.DistributedDataParallel(model, process_group=group)(x + 1.0).backward()
        assert model.weight.grad.item() == 2
        group.shutdown()
        with pytest.raises(DistBackendError, match="has been destroyed"):
            group.allreduce([x])
        dist.barrier()
    with pytest.raises(DistBackendError, match=r"init timed out.*missing: rank 1"):
        hccl4py.torch.process_group(dist.HashStore(), 0, 2, timedelta(seconds=0.1))
    with pytest.raises(ValueError, match="rank is 2"):
        hccl4py.torch.process_group(inner, 2, 2)


def test_it_does_what_gloo_does():
    torch_jobs.run(
        2,
        tracers_see_calls,
        tensors_without_memory,
        functional_forms,
        forms_of_arguments,
        parts_of_a_group,
        parts_of_a_work,
        nothing_is_kept_after_wait,
        events_of_the_profiler,
        patience,
        autograd_notices_a_gather,
        a_sparse_sum_is_covered,
        time_outs,
        integer_averages,
        groups_of_their_own,
        GLOO_SOCKET_IFNAME="lo",
        LOCAL_RANK="-1",
    )


GLOO_PROGRAM = """
import sys, torch, torch.distributed as dist
dist.init_process_group()
groups = [dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo")]
groups += [dist.new_group(backend="cpu:gloo"), dist.new_group(backend="cpu:gloo,cuda:gloo")]
with torch.profiler.profile() as profile:
    for group in groups:
        dist.all_reduce(x := torch.ones(1), group=group)
        assert x.item() == 2
dist.monitored_barrier(groups[2])
if dist.get_rank() == 0:
    print([(dist.get_backend(g), dist.get_backend_config(g), g.name()) for g in groups])
    print(sorted({e.name for e in profile.events() if e.name.endswith(":all_reduce")}))
    print(any("hccl4py" in name for name in sys.modules))
dist.destroy_process_group()
"""


def test_a_gloo_program_runs_on_ours_only_on_request_and_keeps_its_names(script):
    def lines(*options, **variables):
        command = *COMMAND, "run", "-n", 2, *options, script(GLOO_PROGRAM)
        return output_of(*command, GLOO_SOCKET_IFNAME="lo", **variables).splitlines()

    names, events, is_imported = lines()
    assert events == "['gloo:all_reduce']"
    assert is_imported == "False"
    assert lines("--as-gloo") == [names, "['hccl4py:all_reduce']", "True"]
    debugged = lines(HCCL4PY_AS_GLOO="1", TORCH_DISTRIBUTED_DEBUG="DETAIL")
    assert "hccl4py:all_reduce" in debugged[1]


def test_the_variable_loads_nothing_without_torch_and_must_be_0_or_1():
    program = "import sys; print('hccl4py' in sys.modules, flush=True); import torch"
    outcome = harness.run(sys.executable, "-c", program, HCCL4PY_AS_GLOO="yes")
    assert outcome.stdout == "False\n"
    assert "HCCL4PY_AS_GLOO is 'yes', but must be 0 or 1" in outcome.stderr


def sum_through_a_file(path):
    dist.init_process_group("gloo", f"file://{path}", rank=int(os.environ["RANK"]), world_size=2)
    with torch.profiler.profile() as profile:
        dist.all_reduce(x := torch.ones(1))
    dist.destroy_process_group()
    return x.item(), "hccl4py:all_reduce" in {event.name for event in profile.events()}


def test_gloos_interface_is_used_across_machines(hosts, tmp_path):
    variables = {"HCCL4PY_AS_GLOO": "1", "GLOO_SOCKET_IFNAME": "net0"}
    outcomes = spread_results(hosts, (0, 1), sum_through_a_file, tmp_path / "store", **variables)
    assert outcomes == [(2, True)] * 2
