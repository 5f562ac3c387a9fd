"""torch's own distributed tests, from the installed wheel, on our back end. Run it as a script."""

import multiprocessing
import os

os.environ["PYTHONPATH"] = os.path.dirname(os.path.abspath(__file__))
os.environ.update(BACKEND="hccl4py", WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo")

from torch.testing._internal.common_distributed import DistTestCases

import hccl4py.torch  # noqa: F401

# The suite reads these as it is imported.
for feature in ("ddp", "subgroup", "plugin"):
    DistTestCases.backend_feature[feature].add("hccl4py")
DistTestCases.skip_collective["sendrecv anysource"].add("hccl4py")

from torch.testing._internal.common_utils import run_tests  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

# Each test has three processes of its own, and loading torch in them would be most of the time.
STARTER = multiprocessing.get_context("forkserver")
STARTER.set_forkserver_preload(["torch_suite", "torch._dynamo"])


def run_with(environment, target, args, kwargs):
    os.environ.update(environment)
    target(*args, **kwargs)


def make_process(target, args, kwargs=None, **options):
    return STARTER.Process(
        target=run_with, args=(dict(os.environ), target, args, kwargs or {}), **options
    )


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(make_process)


if __name__ == "__main__":
    run_tests()
