"""The torch back end's groups: meeting, cost, failure and leaving."""

import json
import os
import re
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError, ReduceOp

import harness
import hccl4py
import torch_jobs
from codes import PARA
from harness import COMMAND, in_threads, listen, output_of, tell
from hccl4py._bootstrap.deadline import Deadline
from hccl4py._bootstrap.rendezvous import Rendezvous, Secret
from hosts import spread_results


def total(rank, group=None):
    x = torch.tensor([rank + 1.0])
    dist.all_reduce(x, group=group)
    return x.item()


def only_members(rank, size):
    if rank in (1, 3):
        pair = dist.new_group([1, 3], use_local_synchronization=True)
        assert total(rank, pair) == 6
        dist.destroy_process_group(pair)


def shared_kib():
    """This process's share of the segments that it maps."""
    maps = Path("/proc/self/smaps").read_text()
    return sum(map(int, re.findall(r"hccl4py-segment.*?^Pss: +(\d+)", maps, re.M | re.S)))


def many_groups(rank, size):
    def threads():
        return len(os.listdir("/proc/self/task"))

    dist.barrier(async_op=True).wait()
    threads_before, kib_before, segments_before = threads(), shared_kib(), harness.resources()[2]
    groups = [dist.new_group() for _ in range(20)]
    for group in groups:
        dist.all_reduce(torch.ones(1 << 20), group=group, async_op=True).wait()
    harness.eventually(lambda: threads() <= threads_before)
    assert 0 < shared_kib() - kib_before < 48 << 10
    dist.barrier()  # A rank's share grows when its peers unmap theirs.
    for group in groups:
        dist.destroy_process_group(group)
    assert harness.resources()[2] == segments_before


def init_again(rank, size):
    """On the same store, where a rank that gave up has left its keys."""
    store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
    for attempt in range(4):
        dist.barrier()
        dist.destroy_process_group()
        if attempt == rank < 2:
            missing = "rank 0" if rank else "ranks 1, 2, 3"
            with pytest.raises(DistBackendError, match=f"init timed out.*missing: {missing}"):
                dist.init_process_group("hccl4py", None, timedelta(seconds=0.1), size, rank, store)
            dist.distributed_c10d._world.group_count = 0  # torch names groups by counting tries.
            store.set(f"given up {attempt}", "")
        elif attempt < 2:
            store.wait([f"given up {attempt}"])
        dist.init_process_group("hccl4py", store=store, rank=rank, world_size=size)
        assert total(rank) == 10


def test_groups_need_only_their_members_are_cheap_and_can_be_made_again():
    torch_jobs.run(4, many_groups, only_members, init_again)


def failure_of(call, *args, **kwargs):
    with pytest.raises(DistBackendError) as raised:
        call(*args, **kwargs)
    return str(raised.value)


def mismatches(rank, size):
    def in_pair(call):
        pair = dist.new_group([1, 2], group_desc="tensor")
        return failure_of(call, pair) if rank else ""

    def with_future(pair):
        work = dist.all_reduce(torch.ones(rank), group=pair, async_op=True)
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            work.get_future().wait()
        assert not work.is_success()
        work.wait()

    x, op = torch.ones(2, dtype=torch.int32), (ReduceOp.BOR, ReduceOp.BAND)[rank % 2]
    transfer = dist.send if rank == 1 else dist.recv
    texts = [
        in_pair(lambda pair: dist.all_reduce(torch.ones(rank), group=pair)),
        in_pair(with_future),
        in_pair(lambda pair: dist.all_reduce(x, op, pair)),
        in_pair(lambda pair: transfer(x.mul_(rank)[:rank], 3 - rank, pair, tag=7)),
    ]
    assert rank != 2 or x.tolist() == [2, 2]
    assert total(rank) == 6
    return texts


def sums_with_other_endings(rank, size):
    """On the wire, these reductions are plain sums."""
    halved = dist._make_nccl_premul_sum(0.5)
    for name, op, dtype in (
        ("AVG", ReduceOp.AVG, torch.int32),
        ("PREMUL_SUM", halved, torch.float32),
    ):
        x, mine = torch.ones(size, dtype=dtype), op if rank else ReduceOp.SUM
        for call, arguments in (
            (dist.all_reduce, [x]),
            (dist.reduce, [x, 0]),
            (dist.reduce_scatter, [x[:1].clone(), list(x.split(1))]),
        ):
            text = failure_of(call, *arguments, op=mine, group=dist.new_group())
            assert (text.count(f"op={name}"), text.count("op=SUM")) == (1, 1), text


def test_an_integer_average_or_a_premultiplied_sum_does_not_match_a_sum():
    torch_jobs.run(2, sums_with_other_endings)


def time_outs(rank, size):
    quick = dist.new_group([0, 2], timedelta(seconds=100))
    texts = []
    if rank == 0:
        work = dist.barrier(quick, async_op=True)
        texts.append(failure_of(work.wait, timedelta(seconds=0.05)))
        quick.set_timeout(timedelta(seconds=0.2))
        texts.append(failure_of(work.wait))
    other = dist.new_group([0, 2])
    if rank == 0:
        texts.append(failure_of(dist.barrier, other, timeout=timedelta(seconds=0.2)))
    dist.barrier()
    return texts


def aborts(rank, size):
    group = dist.new_group()
    if rank == 0:
        work = dist.irecv(torch.ones(1), 1, group)
        dist.distributed_c10d._abort_process_group(group)
        assert "aborted" in failure_of(work.wait)
    else:
        assert "rank 0" in failure_of(dist.barrier, group)
    assert total(rank) == 6


def test_failures_are_torchs_errors_with_our_explanation():
    outcomes = torch_jobs.run(3, mismatches, time_outs, aborts)
    for (sizes, later, ops, sent), *_ in outcomes[1:]:
        assert "all_reduce failed in process group '1' (tensor), of the job's ranks 1, 2:" in sizes
        assert "rank 2 called all_reduce" in sizes
        assert all(f"count={count}" in text for count in (1, 2) for text in (sizes, later, sent))
        assert all(f"op={name}" in ops for name in ("BOR", "BAND"))
        assert sent.count("tag=7") == 2
    still_queued, *expired = outcomes[0][1]
    assert "timed out after 0.05 s" in still_queued
    for text in expired:
        assert "timeout=0.2 s" in text
        assert "Missing: rank 2" in text


def train_until_failure(rank, size, hook):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
    if hook:
        model.register_comm_hook(None, fp16_compress_hook)
    for _ in range(2):
        model(torch.ones(1, 64)).sum().backward()
    loss = model(torch.ones(1, 64)).sum()
    tell()
    if rank == 1:
        listen()
    return failure_of(loss.backward)


@pytest.mark.parametrize("hook", [False, True])
def test_a_rank_that_dies_during_ddps_backward_pass_is_named(hook):
    with torch_jobs.job(2, train_until_failure, args=(hook,)) as (survivor, victim):
        survivor.hear(), victim.hear()
        victim.signal(signal.SIGKILL)
        (text,) = survivor.result()
    assert re.search(r"all_reduce failed in process group '0'.*REMOTE.*rank 1", text)


LATE_CALLBACK = """
import time, torch, torch.distributed as dist, hccl4py.torch
dist.init_process_group("hccl4py")
def work(_, rank=dist.get_rank()):
    end = time.monotonic() + 2.5 * (rank == 0)
    while time.monotonic() < end:
        torch.ones(100, 100).sin()
    print("over")
time.sleep(0.2 * dist.get_rank())
dist.barrier(async_op=True).get_future().then(work)
"""


def test_a_callback_that_outlasts_the_program_is_waited_for(tmp_path):
    (tmp_path / "job.py").write_text(LATE_CALLBACK)
    assert output_of(*COMMAND, "run", "-n", 2, tmp_path / "job.py").split() == ["over"] * 2


def destroy_beside_a_slow_callback(rank, size):
    x = torch.ones(1)
    time.sleep(0.2 * (rank == 0))
    dist.barrier(async_op=True).get_future().then(
        lambda _: (time.sleep(3 * (rank == 0)), dist.all_reduce(x))
    )
    dist.destroy_process_group()
    return x.item()


def test_destroying_a_group_finishes_a_callbacks_collective():
    assert torch_jobs.run(2, destroy_beside_a_slow_callback) == [[2], [2]]


JOB = """
import torch, torch.distributed as dist
if torch.__version__ < "2.14":
    import hccl4py.torch
dist.init_process_group("hccl4py")
rank, sums = dist.get_rank(), []
for group in (None, dist.new_group([1, 2]), dist.new_group([2, 3])):
    if group is None or group != dist.GroupMember.NON_GROUP_MEMBER:
        dist.all_reduce(x := torch.tensor([rank]), group=group)
        sums.append(x.item())
dist.barrier()
print(f"{rank} {sums}\\n", end="")
"""
SUMS = ["0 [6]", "1 [6, 3]", "2 [6, 3, 5]", "3 [6, 5]"]


def test_run_sets_what_init_process_group_needs(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    assert sorted(output_of(*COMMAND, "run", "-n", 4, tmp_path / "job.py").splitlines()) == SUMS


def test_two_machines_need_only_torchrun(hosts, tmp_path):
    (tmp_path / "job.py").write_text(JOB)

    def node(index):
        flags = f"--nnodes 2 --nproc-per-node 2 --node-rank {index} --master-port 29410".split()
        # A machine's own name often means loopback there.
        flags += ["--master-addr", hosts.addresses[0] if index else "127.0.0.1"]
        torchrun = [sys.executable, "-m", "torch.distributed.run"]
        return output_of(*hosts.prefix(index), *torchrun, *flags, tmp_path / "job.py")

    assert sorted("".join(in_threads(2, node)).splitlines()) == SUMS


def test_torch_is_imported_only_on_request_and_must_be_recent():
    program = "import sys, hccl4py; assert 'torch' not in sys.modules; import torch; "
    program += "torch.__version__ = '2.9.1+cpu'; import hccl4py.torch"
    error = harness.run(sys.executable, "-c", program).stderr
    assert "ImportError: hccl4py.torch needs torch 2.13 or later, but this is torch 2.9.1" in error


def beside_another_back_end(rank, size):
    from hccl4py.torch._torch_2_14 import Backend

    mixed = dist.new_group(backend="cpu:hccl4py,cuda:gloo")
    assert isinstance(mixed._get_backend(torch.device("cpu")), Backend)
    assert torch.device("cuda") in mixed._device_types
    out = torch.empty(1)
    batch = [dist.P2POp(dist.irecv, out, 1 - rank, mixed)]
    batch += [dist.P2POp(dist.isend, torch.tensor([1.0 * rank]), 1 - rank, mixed)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    dist.monitored_barrier(mixed)
    dist.monitored_barrier()
    return total(rank, mixed), out.item()


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch 2.13 has no Backend in Python")
def test_it_can_serve_the_cpu_of_a_group_with_other_devices():
    assert torch_jobs.run(2, beside_another_back_end, GLOO_SOCKET_IFNAME="lo") == [
        [(3, 1)],
        [(3, 0)],
    ]


def meet(store, rank, size=2, secret=b"ours", is_private=False):
    meeting = Rendezvous(
        store,
        "",
        rank,
        range(size),
        Deadline(None),
        "",
        is_private,
        secret=lambda: Secret(secret, "Advice"),
    )
    return (meeting.follow() if rank else meeting.lead()).invitation


def test_a_stranger_at_torchs_store_is_told_so_and_cannot_read_the_root_info(monkeypatch):
    monkeypatch.setenv("HCCL_IF_IP", "127.0.0.1")  # So that the root info has a port.
    store = dist.HashStore()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(meet, store, 0)
        error = harness.failure_of(meet, store, 1, secret=b"theirs")
        harness.assert_error(error, PARA, "different secrets. Advice")
        assert first.result()[:40].hex().encode() not in store.get("state")
        # One rank's distrust is enough, whichever it is.
        monkeypatch.delenv("HCCL4PY_SECRET")
        for is_private in (True, False):
            first = pool.submit(meet, store, 0, is_private=is_private)
            assert meet(store, 1, is_private=not is_private) == first.result()
            assert first.result()[:40].hex().encode() not in store.get("state")


def test_a_rank_refuses_a_root_info_from_afar_that_comes_without_proof(monkeypatch):
    monkeypatch.setenv("HCCL_IF_IP", "127.0.0.1")
    store, state = dist.HashStore(), {"round": "r", "size": 2, "machine": "", "is_wary": False}
    store.set("state", json.dumps(state))
    with ThreadPoolExecutor() as pool:
        follower = pool.submit(harness.failure_of, meet, store, 1)
        harness.eventually(lambda: store.check(["r/1"]))
        ending = {"root_info": bytes(hccl4py.get_root_info()).hex(), "peer": None}
        store.set("state", json.dumps(state | ending))
        harness.assert_error(follower.result(), PARA, "different secrets")


def test_a_rank_refuses_the_end_of_an_earlier_round(monkeypatch):
    monkeypatch.setenv("HCCL_IF_IP", "127.0.0.1")
    earlier, store = dist.HashStore(), dist.HashStore()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(meet, earlier, 0)
        assert meet(earlier, 1) == first.result()
        ended = json.loads(earlier.get("state"))
        store.set("state", json.dumps({k: v for k, v in ended.items() if k != "root_info"}))
        follower = pool.submit(harness.failure_of, meet, store, 1)
        harness.eventually(lambda: store.check([f"{ended['round']}/1"]))
        store.set("state", json.dumps(ended))
        harness.assert_error(follower.result(), PARA, "an earlier one")


def test_ranks_on_one_machine_need_no_secret():
    store = dist.HashStore()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(meet, store, 0)
        assert meet(store, 1, secret=b"theirs") == first.result()


@pytest.mark.parametrize("size", [3, 4])
def test_a_round_that_killed_ranks_left_in_the_store_does_no_harm(size):
    store = dist.HashStore()
    store.set("state", json.dumps({"round": "old", "size": size, "machine": "", "is_wary": True}))
    store.set("old/1", "an entry")
    with ThreadPoolExecutor() as pool:
        others = [pool.submit(meet, store, rank, 3) for rank in (1, 2)]
        harness.eventually(lambda: store.check(["old/objection"]))
        assert {meet(store, 0, 3)} == {each.result() for each in others}


def join_with_a_key_file(home):
    import hccl4py.torch  # noqa: F401

    os.environ["HOME"] = tempfile.mkdtemp(dir=home)
    return failure_of(dist.init_process_group, "hccl4py")


def test_without_torchrun_machines_need_the_same_key(hosts, tmp_path):
    for text in spread_results(hosts, (0, 1), join_with_a_key_file, tmp_path, HCCL4PY_SECRET=""):
        assert "rank 1 and rank 0 have different secrets. This rank's is the key file" in text


def join_a_side_group(master):
    """The first rank is under torchrun and calls the master by another name."""
    import hccl4py.torch

    rank = int(os.environ["RANK"])
    if rank == 0:
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", LOCAL_WORLD_SIZE="1", WORLD_SIZE="1")
    store = dist.TCPStore(master if rank else "localhost", 29420, 2, is_master=rank == 0)
    return total(rank, hccl4py.torch.process_group(store, rank, 2))


def test_ranks_that_were_launched_apart_agree_on_the_secret(hosts, tmp_path):
    variables = {"HCCL4PY_SECRET": "", "HOME": str(tmp_path)}
    outcomes = spread_results(hosts, (0, 1), join_a_side_group, hosts.addresses[0], **variables)
    assert outcomes == [3, 3]
