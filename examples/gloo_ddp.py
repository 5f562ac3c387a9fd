"""An ordinary DDP script for Gloo, which knows nothing of hccl4py.

hccl4py run -n 2 --as-gloo gloo_ddp.py
"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(100):
    x = torch.randn(16, 4)
    optimizer.zero_grad()
    (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()

weights = [None] * dist.get_world_size()
dist.all_gather_object(weights, model.module.weight.tolist())
if dist.get_rank() == 0 and all(each == weights[0] for each in weights):
    print("the ranks agree on the weights", [round(weight, 2) for weight in weights[0][0]])
dist.destroy_process_group()
