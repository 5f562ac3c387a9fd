"""torch's own distributed tests, from the installed wheel, on our back end. Run it as a script."""

import os

os.environ.update(BACKEND="hccl4py", WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo")

from torch.testing._internal.common_distributed import DistTestCases

import hccl4py.torch  # noqa: F401

# The suite reads these as it is imported.
for feature in ("ddp", "subgroup", "plugin"):
    DistTestCases.backend_feature[feature].add("hccl4py")
DistTestCases.skip_collective["sendrecv anysource"].add("hccl4py")

from torch.testing._internal.common_utils import run_tests  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()


if __name__ == "__main__":
    run_tests()
