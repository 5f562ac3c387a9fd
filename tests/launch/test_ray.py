"""hccl4py.ray on real Ray, in a network namespace that has only loopback."""

import importlib.util
import os
import sys

import numpy as np
import pytest

from harness import COMMAND, FOLDERS, ROOT, Child, output_of, run
from npu_jobs import rehearsing, with_torch_npu

LOOPBACK = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.fixture(autouse=True)
def _needs_ray():
    if sys.version_info >= (3, 15):
        pytest.skip("Ray has no build for Python 3.15")
    if importlib.util.find_spec("ray") is None or run(*LOOPBACK, "true").returncode != 0:
        assert not os.environ.get("CI")
        pytest.skip("it needs Ray, and the right to make a network namespace")


def every_operation(rank, backend, make):
    from ray.util import collective
    from ray.util.collective.types import ReduceOp

    def own(shift=0):
        return make([rank + 1.0 + shift, 5.0 - rank])

    group, found = {"group_name": backend}, []
    collective.init_collective_group(2, rank, backend, **group)
    for op in ReduceOp:
        collective.allreduce(x := own(), op=op, **group)
        collective.reduce(y := own(), 1, op=op, **group)
        collective.reducescatter(z := own(), [own(1), own(2)], op=op, **group)
        found += [x, z] + [y] * rank
    collective.broadcast(x := own(), 1, **group)
    collective.allgather(both := [own(), own()], own(), **group)
    y = own()
    collective.recv(y, 0, **group) if rank else collective.send(y, 1, **group)
    collective.barrier(**group)
    collective.destroy_collective_group(**group)
    return [each.tolist() for each in (*found, x, *both, y)]


def cluster():
    import ray
    import torch
    from ray.experimental.collective import create_collective_group

    import hccl4py.ray

    hccl4py.ray.register()
    hccl4py.ray.register()
    ray.init(num_cpus=2, include_dashboard=False)

    @ray.remote
    class Actor:
        def __init__(self, rank):
            hccl4py.ray.register()
            self.rank, self.device = rank, f"npu:{rank}" if hasattr(torch, "npu") else "cpu"
            if self.device != "cpu":
                torch.npu.set_device(rank)

        def operate(self, backend, kind):
            kinds = {
                "own": lambda values: torch.tensor(values, device=self.device),
                "cpu": torch.tensor,
                "numpy": lambda values: np.array(values, np.float32),
            }
            return every_operation(self.rank, backend, kinds[kind])

        @ray.method(tensor_transport="hccl4py")
        def weights(self):
            large = torch.arange(1 << 16, device=self.device).view(256, 256).T
            return {"large": large, "small": torch.ones(3, device=self.device), "step": 7}

        def load(self, weights):
            large, small, step = weights.values()
            return large[1, 2].item(), small.tolist(), step, str(large.device) == self.device

    actors = [Actor.remote(rank) for rank in range(2)]
    on_gloo, *ours = (
        ray.get([actor.operate.remote(*case) for actor in actors])
        for case in (("gloo", "cpu"), ("hccl4py", "own"), ("hccl4py", "numpy"))
    )
    assert ours == [on_gloo] * 2
    create_collective_group(actors, "hccl4py")
    assert ray.get(actors[1].load.remote(actors[0].weights.remote())) == (513, [1] * 3, 7, True)
    assert ray.experimental.internal_kv._internal_kv_list("hccl4py/") == []
    ray.shutdown()


@pytest.mark.parametrize("chip", ["", pytest.param("a3", marks=pytest.mark.slow)])
def test_its_collectives_agree_with_rays_gloo_and_its_transport_moves_an_object(chip):
    variables = {**QUIET, "GLOO_SOCKET_IFNAME": "lo", **(rehearsing(chip) if chip else {})}
    variables["PYTHONPATH"] = ":".join([*FOLDERS, *filter(None, [variables.get("PYTHONPATH")])])
    with Child(cluster, prefix=LOOPBACK, **variables) as driver:
        driver.result()


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["", "a3"])
def test_the_example(chip):
    around, variables = (
        ([*COMMAND, "rehearse", "--chip", chip], with_torch_npu()) if chip else ([], {})
    )
    example = sys.executable, ROOT / "examples/weight_sync_ray.py"
    output = output_of(*LOOPBACK, *around, *example, **QUIET, **variables)
    assert output.count("2 workers have the trainer's weights") == 3
