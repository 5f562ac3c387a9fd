"""Whole Ascend programs in rehearsal, started as a user starts them."""

import os
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import frameworks
import harness
from harness import COMMAND, ROOT, fresh, output_of, run
from npu_jobs import rehearsing, with_torch_npu

EXAMPLE = ROOT / "examples/ascend_race.py"


def join(store):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.npu.set_device(rank)
    patience = timedelta(seconds=harness.PATIENCE)
    dist.init_process_group("hccl", f"file://{store}", patience, size, rank)
    return rank


def trained(wrap, device, rows):
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    model = wrap(nn.Sequential(nn.Linear(4, 16), block, nn.Linear(16, 1)).to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for x in torch.randn(3, 4, 5, 4):
        optimizer.zero_grad()
        model(x[rows].to(device)).square().mean().backward()
        optimizer.step()
    return [(p.full_tensor() if hasattr(p, "full_tensor") else p).cpu() for p in model.parameters()]


def data_parallel(store):
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        fully_shard(model[1])
        return fully_shard(model)

    rank = join(store)
    expected = trained(lambda model: model, "cpu", slice(None))
    for wrap in (nn.parallel.DistributedDataParallel, sharded):
        torch.testing.assert_close(trained(wrap, "npu", slice(rank, None, 2)), expected)

    sent, received = (torch.arange(2.0) + 10 * rank).npu(), torch.zeros(2, device="npu")
    kinds = (dist.irecv, received), (dist.isend, sent)
    batch = [dist.P2POp(kind, x[peer : peer + 1], peer) for kind, x in kinds for peer in range(2)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert received.tolist() == [rank, 10 + rank]

    x = torch.ones(8, device="npu")
    work = dist.all_reduce(x, async_op=True)
    # torch_npu's watchdog sees the end of the call meanwhile, but the program does not.
    for _ in range(15):
        # It also frees the tensors of these, whose memory is then used again.
        dist.all_reduce(torch.ones(999, device="npu"), async_op=True)
        time.sleep(0.15)
    with pytest.raises(RuntimeError, match=r"race: aten::add .* a queued all_reduce"):
        x + 1
    work.wait()
    assert (x + 1).tolist() == [3] * 8
    dist.destroy_process_group()


@pytest.mark.parametrize("chip", ["a3", pytest.param("950", marks=pytest.mark.slow)])
def test_ddp_and_fsdp_follow_one_cpu_with_no_false_alarm(chip, tmp_path):
    harness.results(2, data_parallel, tmp_path / "store", **rehearsing(chip))


def test_accelerate_chooses_the_npu_and_follows_the_cpu():
    frameworks.compare_with_npu("accelerate", with_torch_npu())


@pytest.mark.parametrize(("mode", "warnings"), [("warn", 2), ("off", 0)])
def test_a_race_need_not_be_an_error(mode, warnings):
    done = run(
        *COMMAND, "run", "-n", 2, "--chip", "a2", "--races", mode, EXAMPLE, **with_torch_npu()
    )
    assert (done.returncode, done.stderr.count("race: ")) == (0, warnings), done.stderr


def kernel_before_a_barrier(store):
    rank, x = join(store), torch.ones(1)
    x, on_host = x.npu(), dist.new_group(backend="gloo")
    dist.all_reduce(x)
    if rank == 0:
        dist.all_reduce(x)
        harness.tell()
        x + 1
    dist.barrier(on_host)


def test_a_deadlock_that_only_rehearsal_has_is_reported_as_its_own(tmp_path):
    variables = {**rehearsing(), "GLOO_SOCKET_IFNAME": "lo", "HCCL4PY_STALL_WARNING": "1"}
    with (
        open(log := tmp_path / "log", "w") as file,
        harness.job(
            2, kernel_before_a_barrier, tmp_path / "store", stderr=file, **variables
        ) as job,
    ):
        job[0].hear()
        harness.eventually(lambda: "deadlock is rehearsal's" in log.read_text())
    assert "the kernel aten::add has waited" in log.read_text()


def the_whole_device():
    properties = torch.npu.get_device_properties(0)
    before = resident_bytes()
    large = torch.empty(40 << 30, dtype=torch.uint8, device="npu")
    large[-(1 << 20) :] = 1
    assert large[-(1 << 20) :].sum() == 1 << 20
    assert resident_bytes() - before < 1 << 30
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(40 << 30, dtype=torch.uint8, device="npu")
    assert torch.npu.utils.get_cann_version() == torch.version.cann
    return properties.name, properties.total_memory, properties.cube_core_num, torch.version.cann


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")


def test_a_device_has_the_chips_memory_and_commits_only_what_is_used():
    assert fresh(the_whole_device, **rehearsing()) == ("Ascend910B3", 64 << 30, 20, "9.1.0")


def test_rehearse_reaches_spawned_processes_and_hides_no_sitecustomize(script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.OWN = 'own'")
    path = script("""
        import multiprocessing

        def fill():
            import torch_npu, torch, hccl4py  # In the less usual order.
            held = []
            try:
                while True:
                    held.append(torch.ones(30 << 20, dtype=torch.uint8, device="npu"))
            except torch.OutOfMemoryError:
                count = len(held)
            held.clear()
            print(OWN, count, hccl4py.backend(), torch.ones(9, device="npu").sum().item())

        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=fill).start()
    """)
    command = *COMMAND, "rehearse", "--chip", "a3", "--memory", "100M", sys.executable, path
    folders = f"{tmp_path}:{with_torch_npu()['PYTHONPATH']}"
    assert output_of(*command, PYTHONPATH=folders) == "own 3 host 9.0\n"


def test_a_torch_that_does_not_suit_gets_one_message_that_says_what_to_install(tmp_path):
    for name, text in (
        ("torch_npu/__init__.py", "raise ImportError('it must not be loaded')"),
        ("torch_npu-2.99.0.dist-info/METADATA", "Name: torch_npu\nVersion: 2.99.0\n"),
    ):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    program = sys.executable, "-c", "import torch_npu"
    done = run(*COMMAND, "rehearse", "--chip", "a2", *program, PYTHONPATH=str(tmp_path))
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 3), done.stderr
    assert f"has torch-npu 2.99.0 and torch {torch.__version__}" in done.stderr
    assert "pip install torch==2.99.0" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["rehearse", "--chip", "a2"], "give a command"),
        (["rehearse", "--chip", "a2", "train.py"], "try: python train.py"),
        (["rehearse", "--chip", "a2", "--memory", "much", "true"], "not a size"),
        (["run", "-n", 1, "--races", "warn", EXAMPLE], "need --chip"),
    ],
)
def test_bad_commands(arguments, phrase):
    done = run(*COMMAND, *arguments)
    assert (done.returncode, phrase in done.stderr) == (2, True), done.stderr
