"""Training that loses a rank half-way, and finishes without it.

hccl4py run -n 4 --max-failures 1 examples/survive.py
"""

import os
import signal
from collections.abc import Iterator

import numpy as np

import hccl4py

STEPS = 200

chance = np.random.default_rng(0)
features, truth = chance.normal(size=(1200, 8)), chance.normal(size=8)
targets = features @ truth


def train(comm: hccl4py.Communicator, step: int, weights: np.ndarray) -> Iterator[tuple]:
    """Yield each finished step. The data is shared among however many ranks there are."""
    x, y = features[comm.rank :: comm.size], targets[comm.rank :: comm.size]
    while step < STEPS:
        if step == STEPS // 2 and comm.ranks[comm.rank] == 0 and comm.size > 1:
            os.kill(os.getpid(), signal.SIGKILL)
        gradient = comm.all_reduce(x.T @ (x @ weights - y) / len(features))
        step, weights = step + 1, weights - 0.1 * gradient
        yield step, weights


comm = hccl4py.init()
state = 0, np.zeros(8)
while True:
    try:
        # A call may have ended on some ranks and failed on others, so they start from one's state.
        for latest in train(comm, *comm.broadcast_object(state)):
            state = latest
        comm.barrier()
        break
    except hccl4py.HcclError as error:
        if error.result not in (
            hccl4py.HcclResult.HCCL_E_REMOTE,
            hccl4py.HcclResult.HCCL_E_TIMEOUT,
        ):
            raise
        comm = comm.shrink()
        if comm.rank == 0:
            print(f"going on from step {state[0]} with ranks {comm.ranks}")

assert np.allclose(state[1], truth, atol=1e-6)
if comm.rank == 0:
    print(f"finished {state[0]} steps on {comm.size} ranks")
comm.close()
