"""Real frameworks train on Gloo and then on hccl4py, and must reach the same weights.

Usage: frameworks.py (as-gloo | FOLDER_OF_TORCH_NPU) [NAME...], in a network namespace that has only
loopback. Each recipe is what a user of that framework writes, and names no back end but Gloo.
"""

import gc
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
}
ON_CPU = not hasattr(torch, "npu")


def recipe(launches_itself=False):
    return lambda function: RECIPES.setdefault(function.__name__, (function, launches_itself))[0]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))


def samples():
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(1))
    return TensorDataset(x, x.sin())


def has_gloo():
    return any("gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))


def report(parameters):
    """Save this rank's weights, and the libraries that its communicators come from."""
    outcome = {
        "weights": torch.cat([p.detach().flatten() for p in parameters]).tolist(),
        "backend": dist.get_backend(),
        "is_ours": "hccl4py-segment" in Path("/proc/self/maps").read_text(),
        "has_gloo": has_gloo(),
    }
    Path(os.environ["OUTCOMES"], f"{dist.get_rank()}.json").write_text(json.dumps(outcome))


def step(model, optimizer, batch, backward=torch.Tensor.backward):
    optimizer.zero_grad()
    backward(nn.functional.mse_loss(model(batch[0]), batch[1]))
    optimizer.step()


@recipe()
def trainer():
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes, **heads))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (32, 12))]
    on_cpu = {"use_cpu": True, "ddp_backend": "gloo"} if ON_CPU else {}
    arguments = TrainingArguments("out", per_device_train_batch_size=4, report_to=[], **on_cpu)
    training = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    training.train()
    training.evaluate()
    report(model.parameters())


@recipe()
def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=ON_CPU), network()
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

    weights = []
    for stage, overlaps in ((1, False), (2, False), (2, True), (3, False), (3, True)):
        model = network()
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "zero_optimization": {"stage": stage, "overlap_comm": overlaps},
            "zero_allow_untested_optimizer": True,
        }
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=torch.optim.Adam(model.parameters()), config=config
        )
        for x, y in DataLoader(samples(), 4, sampler=DistributedSampler(samples())):
            engine.backward(
                nn.functional.mse_loss(engine(x.to(engine.device)), y.to(engine.device))
            )
            engine.step()
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            weights += [each.detach().clone() for each in model.parameters()]
    report(weights)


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


def torchrun(*arguments):
    return (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        *arguments,
    )


def rehearse(*arguments):
    return "-m", "hccl4py", "rehearse", "--chip", "a2", sys.executable, *arguments


def run_in(folder, arguments, **variables):
    environment = {**os.environ, **QUIET, **variables, "OUTCOMES": folder}
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def outcomes_of(name, around=lambda *arguments: arguments, **variables):
    arguments = __file__, "--train", name
    with tempfile.TemporaryDirectory() as folder:
        run_in(
            folder, around(*(arguments if RECIPES[name][1] else torchrun(*arguments))), **variables
        )
        outcomes = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2)]
    assert outcomes[0]["weights"] == outcomes[1]["weights"], "the ranks were not synchronised"
    return outcomes


def compare_as_gloo(name):
    gloo, ours = (outcomes_of(name, HCCL4PY_AS_GLOO=on, DS_ACCELERATOR="cpu") for on in "01")
    for theirs, own in zip(gloo, ours, strict=True):
        assert (theirs["is_ours"], theirs["has_gloo"]) == (False, True)
        assert (own["is_ours"], own["has_gloo"]) == (True, False)
        assert (own["backend"], own["weights"]) == (theirs["backend"], theirs["weights"])
    print(f"{name}: the same {len(ours[0]['weights'])} weights as on Gloo", flush=True)


def compare_with_npu(name, with_torch_npu):
    cpu = outcomes_of(name, DS_ACCELERATOR="cpu")[0]
    npu = outcomes_of(name, rehearse, **with_torch_npu)[0]
    assert (cpu["backend"], npu["backend"], npu["is_ours"]) == ("gloo", "hccl", True)
    gap = (torch.tensor(cpu["weights"]) - torch.tensor(npu["weights"])).abs().max().item()
    assert gap < 1e-5, gap
    print(f"{name}: {len(npu['weights'])} weights within {gap:.1e} of the CPU's", flush=True)


def accelerates_own_tests(with_torch_npu):
    for name in ("test_script", "test_ops", "test_sync"):
        with tempfile.TemporaryDirectory() as folder:
            module = f"accelerate.test_utils.scripts.{name}"
            output = run_in(folder, rehearse(*torchrun("-m", module)), **with_torch_npu)
        assert name != "test_script" or "MULTI_NPU" in output, output
        print(f"{module} passes", flush=True)


def main(mode, *names):
    if mode == "--train":
        RECIPES[names[0]][0]()
        if dist.is_initialized() and has_gloo():
            # Gloo's threads can abort a process that exits while they run.
            gc.collect()
            dist.destroy_process_group()
    elif mode == "as-gloo":
        for name in names or RECIPES:
            compare_as_gloo(name)
    else:
        with_torch_npu = {"PYTHONPATH": os.path.abspath(mode)}
        for name in names or ("trainer", "accelerate", "deepspeed"):
            compare_with_npu(name, with_torch_npu)
        if not names:
            accelerates_own_tests(with_torch_npu)


if __name__ == "__main__":
    main(*sys.argv[1:])
