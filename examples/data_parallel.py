"""Data-parallel training of a small torch model, checked against training in one process.

hccl4py run -n 4 examples/data_parallel.py
"""

import copy

import torch
from torch import nn

import hccl4py


def train(
    model: nn.Module, x: torch.Tensor, y: torch.Tensor, comm: hccl4py.Communicator | None
) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    works = []
    if comm is not None:
        # Each gradient sets off as soon as it exists, while the backward pass goes on.
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(
                lambda p: works.append(comm.all_reduce(p.grad, op="avg", async_op=True))
            )
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        while works:
            works.pop().wait()
        optimizer.step()


with hccl4py.init() as comm:
    torch.manual_seed(comm.rank)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    with torch.no_grad():
        for parameter in model.parameters():
            comm.broadcast(parameter)
    alone = copy.deepcopy(model)

    x = torch.randn(64, 8)
    y = x.sin().sum(dim=1, keepdim=True)
    train(model, x, y, comm)

    train(alone, comm.all_gather(x), comm.all_gather(y), None)
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=1e-4, atol=1e-5)
    if comm.rank == 0:
        print(f"the weights from {comm.size} ranks match one-process training")
