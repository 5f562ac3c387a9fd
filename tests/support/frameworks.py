"""Real frameworks train on Gloo and then under HCCL4PY_AS_GLOO, and must reach the same weights.

Usage: frameworks.py [NAME...], in a network namespace that has only loopback. Each recipe is what a
user of that framework writes for CPUs, and names no back end but Gloo.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RECIPES = {}
QUIET = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "DS_ACCELERATOR": "cpu",
}


def recipe(launches_itself=False):
    return lambda function: RECIPES.setdefault(function.__name__, (function, launches_itself))[0]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))


def samples():
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(1))
    return TensorDataset(x, x.sin())


def report(parameters):
    """Save this rank's weights, and the libraries that its communicators come from."""
    outcome = {
        "weights": torch.cat([p.detach().flatten() for p in parameters]).tolist(),
        "backend": dist.get_backend(),
        "is_ours": "hccl4py-segment" in Path("/proc/self/maps").read_text(),
        "has_gloo": any("gloo" in p.read_text() for p in Path("/proc/self/task").glob("*/comm")),
    }
    Path(os.environ["OUTCOMES"], f"{dist.get_rank()}.json").write_text(json.dumps(outcome))


def step(model, optimizer, batch, backward=torch.Tensor.backward):
    optimizer.zero_grad()
    backward(nn.functional.mse_loss(model(batch[0]), batch[1]))
    optimizer.step()


@recipe()
def trainer():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (32, 12))]
    arguments = TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=4, report_to=[]
    )
    training = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    training.train()
    training.evaluate()
    report(model.parameters())


@recipe()
def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), network()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.Adam(model.parameters()), DataLoader(samples(), 4)
    )
    for batch in loader:
        step(model, optimizer, batch, accelerator.backward)
        assert len(accelerator.gather_for_metrics(batch[0])) == 8
    report(model.parameters())


@recipe(launches_itself=True)
def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            loss = nn.functional.mse_loss(self.network(batch[0]), batch[1])
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module = Module()
    training = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2)
    training.fit(module, DataLoader(samples(), 4))
    report(module.parameters())


@recipe()
def ignite():
    import ignite.distributed as idist
    from ignite.engine import Engine

    def train(local_rank):
        model = idist.auto_model(network())
        optimizer = idist.auto_optim(torch.optim.Adam(model.parameters()))
        loader = idist.auto_dataloader(samples(), batch_size=8)
        Engine(lambda engine, batch: step(model, optimizer, batch)).run(loader, max_epochs=2)
        report(model.parameters())

    with idist.Parallel(backend="gloo") as parallel:
        parallel.run(train)


@recipe()
def deepspeed():
    import deepspeed

    model = network()
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": 2},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.Adam(model.parameters()), config=config
    )
    for x, y in DataLoader(samples(), 4, sampler=DistributedSampler(samples())):
        engine.backward(nn.functional.mse_loss(engine(x), y))
        engine.step()
    report(model.parameters())


@recipe(launches_itself=True)
def ray_train():
    import ray
    import ray.train.torch as train

    def work():
        model = train.prepare_model(network())
        optimizer = torch.optim.Adam(model.parameters())
        for batch in train.prepare_data_loader(DataLoader(samples(), 4)):
            step(model, optimizer, batch)
        report(model.parameters())

    ray.init(num_cpus=4, include_dashboard=False)
    train.TorchTrainer(
        work,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=os.getcwd()),
    ).fit()
    ray.shutdown()


def outcomes_of(name, as_gloo):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *([] if RECIPES[name][1] else torchrun), __file__, "--train", name]
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, **QUIET, "HCCL4PY_AS_GLOO": as_gloo, "OUTCOMES": folder}
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2)]


def compare(name):
    gloo, ours = outcomes_of(name, "0"), outcomes_of(name, "1")
    assert gloo[0]["weights"] == gloo[1]["weights"], "the ranks were not synchronised"
    for theirs, own in zip(gloo, ours, strict=True):
        assert (theirs["is_ours"], theirs["has_gloo"]) == (False, True)
        assert (own["is_ours"], own["has_gloo"]) == (True, False)
        assert (own["backend"], own["weights"]) == (theirs["backend"], theirs["weights"])
    print(f"{name}: the same {len(ours[0]['weights'])} weights as on Gloo", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        RECIPES[sys.argv[2]][0]()
    else:
        for each in sys.argv[1:] or RECIPES:
            compare(each)
