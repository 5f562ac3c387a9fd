"""Tags that select, receives from any source, and sparse sums: what Gloo has and HCCL lacks."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError, P2POp, ReduceOp

import harness
import hccl4py.torch  # noqa: F401
import torch_jobs
from hosts import spread_results

LARGE = 1 << 20


def tags_select(rank, size):
    """Large messages with different tags are under way at once, and equal tags keep their order."""
    messages = [(tag, count) for tag in (5, 0, 2**31 - 1, 5) for count in (0, 1, 100, LARGE)]
    if rank == 0:
        works = [
            dist.isend(torch.full((count,), float(index)), 1, tag=tag)
            for index, (tag, count) in enumerate(messages)
        ]
    elif rank == 1:
        by_tag = sorted(enumerate(messages), key=lambda each: -each[1][0])
        outs = {index: torch.empty(count) for index, (_, count) in by_tag}
        works = [dist.irecv(outs[index], 0, tag=tag) for index, (tag, _) in by_tag]
    for work in works if rank < 2 else ():
        work.wait()
    assert rank != 1 or all(out.eq(index).all() for index, out in outs.items())


def a_new_tag_for_each_message(rank, size):
    """More stand at once than a link has room for, and the last is taken first."""
    xs = torch.arange(600.0) * (rank == 0)
    if rank == 0:
        for work in [dist.isend(xs[tag], 1, tag=tag) for tag in range(len(xs))]:
            work.wait()
    elif rank == 1:
        for tag in reversed(range(len(xs))):
            dist.recv(xs[tag], 0, tag=tag)
        assert xs.tolist() == list(range(len(xs)))


def threads_with_a_tag_each(rank, size):
    def channel(tag):
        for step in range(30):
            x = torch.full((1 + 9000 * (step % 2),), -1.0 if rank else 1.0 * tag + step)
            (dist.recv if rank else dist.send)(x, 1 - rank, tag=tag)
            assert x.eq(tag + step).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(channel, range(0, 400, 100) if rank < 2 else ()))


def a_batch_has_a_work_for_each_transfer(rank, size):
    outs = torch.zeros(2)
    if rank < 2:
        batch = [P2POp(dist.irecv, outs[side], 1 - rank, tag=side) for side in (0, 1)]
        batch += [
            P2POp(dist.isend, torch.tensor(side + 1.0), 1 - rank, tag=side) for side in (1, 0)
        ]
        works = dist.batch_isend_irecv(batch)
        assert [work.wait() for work in works] == [True] * 4
        assert outs.tolist() == [1, 2]


def any_source(rank, size):
    """The group numbers its ranks 0 and 1, but recv returns the job's."""
    group, x = dist.new_group([1, 2]), torch.full((LARGE,), float(rank))
    if rank == 1:
        assert (dist.recv(x, group=group), x[-1]) == (2, 2)
    elif rank == 2:
        dist.send(x, 1, group)

    if rank != 0:
        for step in range(20):
            dist.send(torch.tensor([rank, step]), 0, tag=9)
        return
    time.sleep(0.1)
    got, out = [], torch.zeros(2, dtype=torch.int64)
    for _ in range(20 * (size - 1)):
        assert dist.recv(out, tag=9) == out[0]
        got.append(out.tolist())
    for sender in range(1, size):
        assert [step for source, step in got if source == sender] == list(range(20))


def any_source_leaves_what_is_claimed(rank, size):
    if rank == 0:
        outs = torch.zeros(3)
        works = [dist.irecv(out, source) for out, source in zip(outs, (1, 1, None), strict=True)]
        dist.barrier()
        assert [(work.wait(), work._source_rank())[1] for work in works] == [1, 1, 2]
        assert outs.tolist() == [10, 11, 20]
        return
    dist.barrier()
    time.sleep(0.2 * (rank == 2))
    for step in range(3 - rank):
        dist.send(torch.tensor(10.0 * rank + step), 0)


def sparse_gradients(rank, size):
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.EmbeddingBag(5, 1, mode="sum", sparse=True)
    )
    for _ in range(2):
        model.zero_grad()
        model(torch.tensor([[rank, 3]])).sum().backward()
        gradient = model.module.weight.grad
        assert gradient.is_sparse
        assert gradient.to_dense().flatten().tolist() == pytest.approx([1 / 3] * 3 + [1, 0])


def a_sparse_sum_does_not_block(rank, size):
    x, y = torch.eye(size)[rank].to_sparse(), torch.ones(1)
    if rank != 0:
        dist.recv(torch.zeros(1), 0)
    works = [dist.all_reduce(each, async_op=True) for each in (x, y)]
    for peer in range(1, size) if rank == 0 else ():
        dist.send(torch.zeros(1), peer)
    for work in works[:: -1 if rank else 1]:
        work.wait()
    assert (x.to_dense().tolist(), y.item()) == ([1] * size, size)


CHECKS = (
    tags_select,
    a_new_tag_for_each_message,
    threads_with_a_tag_each,
    a_batch_has_a_work_for_each_transfer,
    any_source,
    any_source_leaves_what_is_claimed,
    sparse_gradients,
    a_sparse_sum_does_not_block,
)


def tags_leave_no_threads_or_streams(rank, size):
    def resident_kib():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * 4

    def exchange(tags):
        for tag in tags if rank < 2 else ():
            (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank, tag=tag)
        return resident_kib()

    before = exchange(range(1000))
    assert exchange(range(1000, 16_000)) - before < 4096


def failures(rank, size):
    with pytest.raises(DistBackendError, match=r"sparse tensor is .* but that of rank"):
        dist.all_reduce(torch.ones(2 + rank).to_sparse())
    with pytest.raises(DistBackendError, match="only SUM"):
        dist.all_reduce(torch.ones(2).to_sparse(), ReduceOp.MAX)

    groups = [dist.new_group() for _ in range(3)]
    if rank == 0:
        for group, source, words in (
            (groups[0], None, r"recv\(.*peer=any, tag=4\)\. No rank has sent"),
            (groups[1], 1, r"recv\(.*peer=1, tag=4\)\. Missing: rank 1.*send\(.*tag=3"),
        ):
            dist.recv(torch.ones(1), 1)
            group.set_timeout(timedelta(seconds=0.3))
            with pytest.raises(DistBackendError, match=f"timed out.*{words}"):
                dist.recv(torch.ones(1), source, group, tag=4)
    elif rank == 1:
        for group in groups[:2]:
            work = dist.isend(torch.ones(1), 0, group, tag=3)
            dist.send(torch.ones(1), 0)
            with pytest.raises(DistBackendError, match="rank 0 timed out"):
                work.wait()

    # A server outlasts its clients one by one, but not the last.
    if rank == 0:
        assert [dist.recv(torch.ones(1), group=groups[2]) for _ in range(2)] == [1, 2]
        with pytest.raises(DistBackendError, match="destroyed its communicator"):
            dist.recv(torch.ones(1), group=groups[2])
    else:
        if rank == 2:
            dist.recv(torch.ones(1), 1)
            time.sleep(0.3)
        dist.send(torch.ones(1), 0, groups[2])
        dist.destroy_process_group(groups[2])
        if rank == 1:
            dist.send(torch.ones(1), 2)
    dist.barrier()


def test_matching_on_one_machine(tmp_path):
    checks = *CHECKS, tags_leave_no_threads_or_streams, failures
    torch_jobs.run(3, *checks, HCCL4PY_TRACE=str(tmp_path))
    assert "recv" in harness.output_of(*harness.COMMAND, "trace", tmp_path)


def check_all():
    dist.init_process_group("hccl4py")
    for check in CHECKS:
        check(dist.get_rank(), dist.get_world_size())
    dist.barrier()
    dist.destroy_process_group()


def test_matching_across_machines(hosts):
    spread_results(hosts, (0, 1, 0), check_all)
