"""Plain DistributedDataParallel on the "hccl4py" back end, checked against one process.

hccl4py run -n 4 examples/data_parallel.py
"""

import copy

import torch
import torch.distributed as dist
from torch import nn

import hccl4py.torch  # noqa: F401  (torch 2.14 and later need no import)


def train(model: nn.Module, x: torch.Tensor) -> None:
    y = x.sin().sum(dim=1, keepdim=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()


dist.init_process_group("hccl4py")
rank, size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
batches = torch.randn(size, 64, 8)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
alone = copy.deepcopy(model)

train(nn.parallel.DistributedDataParallel(model), batches[rank])

train(alone, batches.flatten(0, 1))
torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=1e-4, atol=1e-5)
if rank == 0:
    print(f"the weights from {size} ranks match one-process training")
dist.destroy_process_group()
