"""torch's parallel training on the back end equals training in one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_jobs

close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def network(layers=4, width=16):
    torch.manual_seed(0)
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(width, 32), nn.Tanh(), nn.Linear(32, width))
            for _ in range(layers)
        )
    )


def batches(parts, width=16):
    """For each of three steps, a batch for each part."""
    return torch.randn(3, parts, 8, width, generator=torch.Generator().manual_seed(1))


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x in steps:
        optimizer.zero_grad()
        (model(x) - x.sin()).square().mean().backward()
        optimizer.step()
    return model


def whole(model):
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


class WithUnused(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = network(), nn.Linear(2, 2)

    def forward(self, x):
        return self.used(x)


def ddp(rank, size):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    data = batches(size)
    for make, options, hook, tolerance in [
        (network, {}, None, 1e-5),
        (network, {"gradient_as_bucket_view": True, "static_graph": True}, None, 1e-5),
        (WithUnused, {"find_unused_parameters": True}, None, 1e-5),
        (network, {"gradient_as_bucket_view": True}, fp16_compress_hook, 1e-4),
    ]:
        model = DistributedDataParallel(make(), bucket_cap_mb=0.002, **options)
        if hook:
            model.register_comm_hook(None, hook)
        close(whole(train(model, data[:, rank])), whole(train(make(), data)), atol=tolerance)


def uneven_inputs(rank, size):
    """Rank r has r + 1 batches, and a gradient is the mean over the ranks that still have one."""
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
    with model.join(divide_by_initial_world_size=False):
        for step in range(rank + 1):
            model.zero_grad()
            model(torch.tensor([1.0 * rank])).backward()
            assert model.module.weight.grad.item() == pytest.approx((step + size - 1) / 2)


def power_sgd(rank, size):
    """Its hook makes calls from callbacks, and equal buckets would hide a difference in order."""
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(8)))
    model = DistributedDataParallel(layers, bucket_cap_mb=128 * 128 * 4 / 2**20)
    state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train(model, batches(size, 128)[:, rank].repeat(8, 1, 1))
    assert len(state.error_dict) >= 4
    return torch.cat([p.flatten() for p in whole(model)]).tolist()


def sharded(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for layer in model:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp(rank, size):
    model = sharded(network(), dist.init_device_mesh("cpu", (size,)))
    close(whole(train(model, batches(size)[:, rank])), whole(train(network(), batches(size))))


def two_dimensions(rank, size):
    from torch.distributed.tensor import parallel

    mesh = dist.init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("data", "tensor"))
    model, data = network(), batches(size // 2)
    for layer in model:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(layer, mesh["tensor"], plan)
    train(sharded(model, mesh["data"]), data[:, rank // 2])
    close(whole(model), whole(train(network(), data)))


def pipelines(rank, size):
    from torch.distributed import pipelining

    x, loss = batches(2)[0].flatten(0, 1), nn.functional.mse_loss
    for schedule, each in ((pipelining.Schedule1F1B, 1), (pipelining.ScheduleInterleaved1F1B, 2)):
        model = network(size * each)
        alone = copy.deepcopy(model)
        own = range(rank, len(model), size)
        stages = [
            pipelining.PipelineStage(model[i], i, len(model), torch.device("cpu")) for i in own
        ]
        step = schedule(stages if each > 1 else stages[0], 4, loss).step
        step(*([x] if rank == 0 else []), target=x.sin() if rank == size - 1 else None)
        loss(alone(x), x.sin()).backward()
        for i in own:
            close([p.grad for p in model[i].parameters()], [p.grad for p in alone[i].parameters()])


def functional(rank, size):
    from torch.distributed import _functional_collectives as collectives

    world = dist.group.WORLD

    def spread(x):
        gathered = collectives.all_gather_single(x.sin(), 0, world) * (rank + 1)
        scattered = collectives.reduce_scatter_single(gathered.cos(), "sum", 0, world)
        return collectives.all_reduce(scattered * x, "sum", world)

    def with_break(x):
        dist.all_gather(
            parts := [torch.empty_like(x) for _ in range(size)], x * 2, async_op=True
        ).wait()
        dist.all_reduce(total := sum(parts))
        return total + 1

    inputs = batches(size)[0].requires_grad_()
    expected = (sum((inputs.sin() * (r + 1)).cos() for r in range(size)) * inputs).sum(0)
    (expected.sum() * size).backward()
    for function in (spread, torch.compile(spread, backend="aot_eager", fullgraph=True)):
        x = inputs[rank].detach().requires_grad_()
        result = function(x)
        result.sum().backward()
        close((result + 0, x.grad), (expected, inputs.grad[rank]))
    x = inputs.detach()
    close(torch.compile(with_break, backend="eager")(x[rank]), 2 * size * x.sum(0) + 1)
    out = torch.empty_like(x)
    torch.ops._c10d_functional.all_gather_into_tensor_out(x[rank], size, world.group_name, out=out)
    close(collectives.wait_tensor(out), x)
    dist.all_reduce(unwaited := collectives.all_reduce(x[rank], "sum", world))
    close(unwaited + 0, size * x.sum(0))


def checkpoint(rank, size, directory):
    """Four ranks save it, and two load it."""
    from torch.distributed import checkpoint

    model = sharded(network(), dist.init_device_mesh("cpu", (size,)))
    if size == 4:
        checkpoint.save(train(model, batches(4)[:, rank]).state_dict(), checkpoint_id=directory)
    else:
        checkpoint.load(model.state_dict(), checkpoint_id=directory)
    close(whole(model), whole(train(network(), batches(4))))


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_parallel_training_equals_one_process(size):
    outcomes = torch_jobs.run(
        size, power_sgd, ddp, uneven_inputs, fsdp, two_dimensions, pipelines, functional
    )
    assert all(each[0] == outcomes[0][0] for each in outcomes)


def test_training_on_a_rehearsed_chip():
    torch_jobs.run(2, ddp, fsdp, two_dimensions, pipelines, HCCL4PY_CHIP="a3")


@pytest.mark.slow
def test_a_checkpoint_of_four_ranks_loads_on_two(tmp_path):
    for size in (4, 2):
        torch_jobs.run(size, checkpoint, args=(tmp_path,))
