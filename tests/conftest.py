import os

from hypothesis import HealthCheck, settings

# The suite must mean the same on a machine with CANN, or inside somebody's job.
for name in list(os.environ):
    if name.startswith(
        (
            "HCCL",
            "ASCEND_",
            "SLURM_",
            "OMPI_",
            "PMI",
            "MASTER_",
            "TORCHELASTIC_",
            "RANK",
            "LOCAL_",
            "WORLD_SIZE",
        )
    ):
        del os.environ[name]
os.environ["HCCL4PY_BACKEND"] = "host"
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
