"""An ordinary Ascend script, with a bug: it reads a sum that it has not waited for.

hccl4py run -n 2 --chip a2 examples/ascend_race.py          # stops at the race
hccl4py run -n 2 --chip a2 examples/ascend_race.py --wait   # is right
"""

import os
import sys

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401

torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")

model = torch.nn.Linear(4, 1, bias=False).npu()
model(torch.full((4,), dist.get_rank() + 1.0).npu()).backward()

work = dist.all_reduce(model.weight.grad, async_op=True)
if "--wait" in sys.argv:
    work.wait()
mean = model.weight.grad / dist.get_world_size()

work.wait()
print("the mean gradient is", mean.tolist())
dist.destroy_process_group()
