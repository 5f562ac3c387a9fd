"""As weight_sync.py, with Ray's actors.

python examples/weight_sync_ray.py
hccl4py rehearse --chip a3 python examples/weight_sync_ray.py   # with NPU tensors
"""

import ray

from weight_sync import Member, free_address

ray.init(include_dashboard=False)
Actor = ray.remote(Member)
# In a cluster, this is an address of the trainer's machine.
where, members = free_address(), [Actor.remote(rank) for rank in range(3)]
ray.get([each.connect.remote(where) for each in members])

for step in range(3):
    ray.get(members[0].train.remote())
    if step == 1:
        ray.kill(members[2])
        members[2] = Actor.remote(2)
        ray.get([each.connect.remote(where) for each in members])
        print("replaced rank 2")
    own, *others = ray.get([each.sync.remote() for each in members])
    print(f"step {step}: {others.count(own)} workers have the trainer's weights")
