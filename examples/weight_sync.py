"""A trainer syncs its model to two workers. One is killed, and its successor joins.

python examples/weight_sync.py
hccl4py rehearse --chip a3 python examples/weight_sync.py   # with NPU tensors

The trainer gives its orders on the workers' standard input, where a real system has its RPC.
"""

from __future__ import annotations

import socket
import subprocess
import sys

import torch

import hccl4py


class Member:
    """Rank 0 is the trainer."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.device = f"npu:{rank}" if hasattr(torch, "npu") else "cpu"
        layers = torch.nn.Embedding(100, 8), torch.nn.Linear(8, 100)
        self.model = torch.nn.Sequential(*layers).to(self.device)
        self.model[1].weight = self.model[0].weight  # Tied, and so sent once.
        self.comm: hccl4py.Communicator | None = None

    def connect(self, where: str) -> None:
        if self.comm is not None:
            self.comm.close()
        self.comm = hccl4py.connect(where, self.rank, 3, name="weights", device=self.device)

    def train(self) -> None:
        tokens = torch.arange(100, device=self.device)
        self.model.zero_grad()
        torch.nn.functional.cross_entropy(self.model(tokens), tokens.roll(1)).backward()
        torch.optim.SGD(self.model.parameters(), lr=0.1).step()

    def sync(self) -> str:
        """Return a fingerprint of the weights."""
        if self.rank == 0:
            self.comm.broadcast_named(self.model.state_dict())
        else:
            self.comm.broadcast_named(None, on_bucket=self.load)
        return str([weight.sum().item() for weight in self.model.parameters()])

    def load(self, pairs: list[tuple[str, torch.Tensor]]) -> None:
        self.model.load_state_dict(dict(pairs), strict=False)


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def start_worker(rank: int) -> subprocess.Popen[str]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, __file__, str(rank)], text=True, **pipes)


def work(rank: int) -> None:
    worker = Member(rank)
    for order, *arguments in map(str.split, sys.stdin):
        if answer := getattr(worker, order)(*arguments):
            print(answer, flush=True)


def main() -> None:
    trainer, where, workers = Member(0), free_address(), [start_worker(1), start_worker(2)]

    def on_all(order: str, *arguments: str) -> object:
        for worker in workers:
            print(order, *arguments, file=worker.stdin, flush=True)
        return getattr(trainer, order)(*arguments)

    on_all("connect", where)
    for step in range(3):
        trainer.train()
        if step == 1:
            workers[1].kill()
            workers[1].wait()
        # On a chip, a call to a dead rank stops the caller's device. So look before each call.
        if dead := [i for i, worker in enumerate(workers) if worker.poll() is not None]:
            for index in dead:
                workers[index] = start_worker(index + 1)
                print(f"replaced rank {index + 1}")
            on_all("connect", where)
        own = on_all("sync")
        equal = sum(worker.stdout.readline().strip() == own for worker in workers)
        print(f"step {step}: {equal} workers have the trainer's weights, on {trainer.device}")
    for worker in workers:
        worker.communicate()


if __name__ == "__main__":
    work(int(sys.argv[1])) if sys.argv[1:] else main()
