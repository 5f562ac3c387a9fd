import os
import re
import subprocess
import textwrap

import pytest
from hypothesis import HealthCheck, settings

import harness
import hccl4py
import npu_jobs
from hccl4py import acl
from hosts import Hosts

# The suite must mean the same on a machine with CANN, or inside somebody's job.
for name in list(os.environ):
    if re.match(
        "HCCL|ASCEND_|SLURM_|OMPI_|PMI|MASTER_|TORCHELASTIC_|RANK|LOCAL_|WORLD_SIZE|"
        "MS_|MV2_|PALS_|HOROVOD_|PADDLE_|DEVICE_ID",
        name,
    ):
        del os.environ[name]
os.environ["HCCL4PY_BACKEND"] = "host"
# Hundreds of fresh interpreters import the test modules.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Keeps the tests away from the user's key file.
os.environ["HCCL4PY_SECRET"] = os.urandom(16).hex()
# A fault should fail a test, not hold it for half an hour.
os.environ["HCCL_EXEC_TIMEOUT"] = "100"
os.environ["HCCL_CONNECT_TIMEOUT"] = "100"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def pair():
    """Two ranks, and a stream for each, all in this thread."""
    comms = hccl4py.init_all([0, 1])
    streams = [acl.create_stream() for _ in comms]
    yield comms, streams
    for comm, stream in zip(comms, streams, strict=True):
        if comm:
            hccl4py.destroy_comm(comm)
        acl.destroy_stream(stream)


@pytest.fixture(scope="session")
def hosts():
    try:
        made = Hosts(3)
    except (OSError, subprocess.CalledProcessError) as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"network namespaces are not permitted here: {error}")
    with made:
        yield made


@pytest.fixture
def own_hosts(hosts):
    """Two more, which a test may reconfigure."""
    with Hosts(2) as made:
        yield made


@pytest.fixture(scope="module")
def npu_process():
    with harness.Child(npu_jobs.serve_tests, **npu_jobs.rehearsing()) as child:
        yield child


@pytest.fixture
def script(tmp_path):
    def write(text):
        path = tmp_path / "my script.py"
        path.write_text(textwrap.dedent(text))
        return path

    return write
