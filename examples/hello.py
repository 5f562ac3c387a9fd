"""Four processes sum their arrays. Run it with `hccl4py run -n 4 examples/hello.py`."""

import time

import numpy as np

import hccl4py

with hccl4py.init() as comm:
    x = np.full(4, comm.rank + 1, np.float32)
    comm.all_reduce(x)
    print(f"rank {comm.rank} of {comm.size}: {x}")

    gradients = np.ones(1 << 22, np.float32)
    total = comm.all_reduce(gradients, np.empty_like(gradients))
    start = time.perf_counter()
    comm.all_reduce(gradients, total)
    milliseconds = (time.perf_counter() - start) * 1e3
    assert (total == comm.size).all()
    if comm.rank == 0:
        print(f"16 MiB summed in {milliseconds:.1f} ms on the {hccl4py.backend()} back end")
