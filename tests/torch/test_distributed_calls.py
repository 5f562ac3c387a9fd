"""Every call of torch.distributed, against what one process computes from all the ranks' inputs."""

import functools
import itertools
import time
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistBackendError, P2POp, ReduceOp
from torch.testing import assert_close

import torch_jobs

same = functools.partial(assert_close, rtol=0, atol=0)
COMBINERS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
BITWISE = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)


def given(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that every reduction is exact."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-3, 4, shape, generator=generator).to(dtype)


def both_ways(check):
    """check(rank, size, do) runs with blocking calls, and again with asynchronous ones."""

    def blocking(call, *args, **kwargs):
        assert call(*args, **kwargs) is None

    def waited(call, *args, **kwargs):
        work = call(*args, async_op=True, **kwargs)
        work.wait()
        assert work.is_completed() if isinstance(work, dist.Work) else work.done()

    @functools.wraps(check)
    def run(rank, size):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # Deprecated forms are served too.
            for do in (blocking, waited):
                check(rank, size, do)

    return run


def check_reduction(rank, size, do, op, dtype, combine, scatters=True):
    inputs = [given(each, size * 2, 3, dtype=dtype) for each in range(size)]
    expected = combine(inputs)
    x = inputs[rank].clone()
    do(dist.all_reduce, x, op)
    same(x, expected)
    x = inputs[rank].clone()
    do(dist.reduce, x, size - 1, op)
    same(x, expected if rank == size - 1 else inputs[rank])
    several = list(inputs[rank].clone().split([1, size * 2 - 1]))
    do(dist.all_reduce_coalesced, several, op)
    same(torch.cat(several), expected)
    if not scatters:
        return
    x, out = inputs[rank].clone(), torch.empty(2, 3, dtype=dtype)
    do(dist.reduce_scatter_tensor, out, x, op)
    same(out, expected.chunk(size)[rank])
    for rows in ([2] * size, [size + 1] + [1] * (size - 1)):
        out = torch.empty(rows[rank], 3, dtype=dtype)
        do(dist.reduce_scatter, out, list(x.split(rows)), op)
        same(out, expected.split(rows)[rank])
    same(x, inputs[rank])


@both_ways
def reductions(rank, size, do):
    check = functools.partial(check_reduction, rank, size, do)
    types = (torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool)
    for (op, combiner), dtype in itertools.product(COMBINERS.items(), types):
        if not (dtype.is_floating_point and op in BITWISE):
            check(op, dtype, functools.partial(functools.reduce, combiner))
    check(ReduceOp.AVG, torch.float16, lambda xs: (sum(x.float() for x in xs) / size).half())
    for dtype in (torch.int64, torch.uint8):
        check(ReduceOp.AVG, dtype, lambda xs: (sum(x.double() for x in xs) / size).to(xs[0].dtype))
    for factor in (0.5, torch.tensor([0.5])):
        check(dist._make_nccl_premul_sum(factor), torch.float32, lambda xs: sum(xs) / 2)
    x = given(rank, 3) * (1 + 2j)
    do(dist.all_reduce, x)
    same(x, sum(given(each, 3) for each in range(size)) * (1 + 2j))


@both_ways
def moves(rank, size, do):
    root = size - 1
    for dtype, shape in itertools.product((torch.bfloat16, torch.bool), ((2, 3), (), (0, 2))):
        blocks = [given(each, *shape, dtype=dtype) for each in range(size)]
        x = blocks[rank].clone()
        do(dist.broadcast, x, root)
        same(x, blocks[root])
        outs = [torch.empty_like(x) for _ in blocks]
        do(dist.all_gather, outs, blocks[rank])
        same(outs, blocks)
        out = torch.empty(size, *shape, dtype=dtype)
        do(dist.all_gather_into_tensor, out, blocks[rank])
        same(out, torch.stack(blocks))
        outs = [torch.empty_like(x) for _ in blocks] if rank == root else None
        do(dist.gather, blocks[rank], outs, root)
        same(outs, blocks if rank == root else None)
        do(dist.scatter, x, blocks if rank == root else None, root)
        same(x, blocks[rank])
        if hasattr(dist, "gather_single"):
            do(dist.gather_single, blocks[rank], out.zero_(), root)
            same(out, torch.stack(blocks) if rank == root else torch.zeros_like(out))

    ragged = [given(each, each, 2) for each in range(size)]
    outs = [torch.empty_like(each) for each in ragged]
    do(dist.all_gather, outs, ragged[rank])
    same(outs, ragged)
    pairs = [[given(each, 2), given(each + 9, 1, 3)] for each in range(size)]
    outs = [[torch.empty_like(x) for x in pair] for pair in pairs]
    do(dist.all_gather_coalesced, outs, pairs[rank])
    same(outs, pairs)
    do(dist.barrier)


@both_ways
def exchanges(rank, size, do):
    def block(sender, receiver):
        return given(sender * size + receiver, sender + 2 * receiver, 2)

    sent = [block(rank, peer) for peer in range(size)]
    expected = [block(peer, rank) for peer in range(size)]
    outs = [torch.empty_like(each) for each in expected]
    do(dist.all_to_all, outs, sent)
    same(outs, expected)
    out = torch.empty_like(torch.cat(expected))
    do(dist.all_to_all_single, out, torch.cat(sent), [*map(len, expected)], [*map(len, sent)])
    same(out, torch.cat(expected))
    x = given(rank, size, 2)
    do(dist.all_to_all_single, x, x, [1] * size if rank else None, None)
    same(x, torch.stack([given(peer, size, 2)[rank] for peer in range(size)]))


def transfers(rank, size):
    right, left = (rank + 1) % size, (rank - 1) % size
    x, out, own = given(rank, 4, 2), torch.empty(2, 4).T, torch.empty(4, 2)
    batch = [P2POp(dist.irecv, out, left), P2POp(dist.isend, x, right)]
    batch += [P2POp(dist.isend, x, rank), P2POp(dist.irecv, own, rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same((out, own), (given(left, 4, 2), x))
    if rank == 0:
        dist.send(x, 1, tag=7)
        dist.send_object_list([{"a": 1}], 1)
    elif rank == 1:
        assert dist.recv(out.zero_(), 0, tag=7) == 0
        same(out, given(0, 4, 2))
        dist.recv_object_list(objects := [None], 0)
        assert objects == [{"a": 1}]
    dist.all_gather_object(objects := [None] * size, "x" * rank)
    assert objects == ["x" * each for each in range(size)]


def coalesced(rank, size):
    total = sum(given(each, size, 2) for each in range(size))
    for device in (None, torch.device("cpu")):
        manager = functools.partial(dist._coalescing_manager, device=device, async_ops=True)
        xs = [given(rank, size, 2) for _ in range(2)]
        gathered, scattered = torch.empty(2, size * size, 2), torch.empty(2, 1, 2)
        for call, outs in (
            (dist.all_gather_single, gathered),
            (dist.reduce_scatter_single, scattered),
            (lambda _, x: dist.all_reduce(x), xs),
        ):
            with manager() as works:
                for out, x in zip(outs, xs, strict=True):
                    call(out, x)
            works.wait()
        same(list(gathered), [torch.cat([given(each, size, 2) for each in range(size)])] * 2)
        same(list(scattered), [total[rank : rank + 1]] * 2)
        same(xs, [total] * 2)


def habits(rank, size):
    """Parameters in grad mode, saved tensors, short forms, and results that nobody waits for."""
    weight = torch.nn.Parameter(torch.full((2, 2), float(rank)))
    loss = (weight * weight).sum()
    dist.broadcast(weight, 1)
    dist.all_reduce(weight[:, 0])
    loss.backward()
    same(weight.data, torch.tensor([[size, 1.0]] * 2))

    group, x = dist.group.WORLD, torch.tensor([rank])
    group.allreduce(x, ReduceOp.MAX).wait()
    same(group.allreduce([x]).get_future().wait(), [torch.tensor([size * (size - 1)])])
    same(group.broadcast(torch.tensor(rank), root=1).get_future().wait(), [torch.tensor(1)])
    group.barrier().wait()

    with torch.inference_mode():
        outs = [torch.empty(()) for _ in range(size)]
        dist.all_gather(outs, torch.tensor(1.0 * rank), async_op=True)
    dist.barrier()
    assert [each.item() for each in outs] == list(range(size))
    work = dist.all_gather(outs := list(torch.empty(size)), torch.tensor(2.0), async_op=True)
    while not work.is_completed():
        pass
    assert [each.item() for each in outs] == [2] * size

    with torch.profiler.profile() as profile:
        dist.all_reduce(x)
        dist.all_gather(outs, torch.tensor(2.0), async_op=True).wait()
    assert {"hccl4py:all_reduce", "hccl4py:all_gather"} <= {e.name for e in profile.events()}


def overlap(rank, size):
    """Neither an asynchronous call nor its future waits for the other ranks."""
    x, token = torch.ones(2, dtype=torch.int32), torch.zeros(1)
    if rank != 0:
        dist.recv(token, 0)
    future = dist.all_reduce(x, ReduceOp.AVG, async_op=True).get_future()
    doubled = future.then(lambda done: done.value()[0] * 2)
    for peer in range(1, size) if rank == 0 else ():
        dist.send(token, peer)
    assert doubled.wait().tolist() == [2, 2]


def order(rank, size):
    """A call sees the results of earlier ones that nobody has waited for."""
    x, out = torch.tensor([size * rank]), torch.zeros(1, dtype=torch.int64)
    time.sleep(0.1 * (rank == 1))  # So that the other ranks run ahead.
    works = [dist.all_reduce(x, op, async_op=True) for op in (ReduceOp.AVG, ReduceOp.SUM)]
    works.append(dist.reduce_scatter(out, [x] * size, async_op=True))
    works[-1].wait()
    assert out.item() == sum(range(size)) * size * size


def aliases(rank, size):
    for start in (0, rank):
        x = given(rank, size)
        dist.reduce_scatter_single(x[start : start + 1], x)
        same(x[start], sum(given(each, size) for each in range(size))[rank])
        dist.all_gather_single(x.fill_(rank), x[start : start + 1])
        assert x.tolist() == list(range(size))


def futures_of_two_groups(rank, size):
    groups = [dist.new_group(), dist.new_group()]
    futures = [
        dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
        for group in groups[:: -1 if rank else 1]
    ]
    same(torch.futures.wait_all(futures), [[torch.tensor([1.0 * size])]] * 2)

    time.sleep(0.1 * rank)
    y, z = torch.full((4,), 100.0), torch.ones(4)
    first = dist.barrier(groups[0], True).get_future()
    racing = first.then(lambda _: dist.all_reduce(y, group=groups[1]))
    dist.all_reduce(z, group=groups[1])
    racing.wait()
    assert (y[0], z[0]) == (100 * size, size)


def collectives_in_callbacks(rank, size):
    """The last rank finds each future complete, and so runs its callbacks in its own thread."""

    def of_a_collective():
        return dist.barrier(async_op=True).get_future()

    def of_a_receive():
        batch = [P2POp(dist.irecv, torch.zeros(1), (rank - 1) % size)]
        batch.append(P2POp(dist.isend, torch.ones(1), (rank + 1) % size))
        return dist.batch_isend_irecv(batch)[0].get_future()

    def relayed():
        own = torch.futures.Future()
        chained = own.then(lambda _: None)
        of_a_collective().then(lambda _: own.set_result(None))
        return chained

    for make in (
        of_a_collective,
        relayed,
        of_a_receive,
        lambda: of_a_collective().then(lambda _: None),
        lambda: torch.futures.collect_all([of_a_collective(), of_a_collective()]),
    ):
        y, z = torch.full((4,), 100.0), torch.ones(4)
        time.sleep(0.1 * (rank == size - 1))
        future = make()
        if rank == size - 1:
            future.wait()
        chained = future.then(lambda _, y=y: dist.all_reduce(y))
        dist.all_reduce(z)
        chained.wait()
        assert (y[0], z[0]) == (100 * size, size)


def later_calls_follow_earlier_readers(rank, size):
    """Rank 1 receives only once rank 0 has queued them all, so none of them may block."""
    x, token = torch.full((1 << 16,), 6, dtype=torch.int16), torch.zeros(1)
    go = dist.new_group([0, 1])
    works = [dist.isend(x, 1)] if rank == 0 else []
    if rank == 1:
        dist.recv(token, 0, go)
        dist.recv(got := torch.zeros_like(x), 0)
        assert got.unique().tolist() == [6]
    blocks = [torch.ones_like(x) for _ in range(size)]
    works.append(dist.all_reduce(x, ReduceOp.BXOR, async_op=True))
    works[-1].get_future().then(lambda _: None)
    works.append(dist.all_reduce(x, ReduceOp.AVG, async_op=True))
    works.append(dist.all_gather(blocks, x, async_op=True))
    if rank == 0:
        dist.send(token, 1, go)
    for work in works:
        work.wait()
    assert torch.cat(blocks).unique().tolist() == [6 * (size % 2)]


def late_refusals(rank, size):
    """They reach whoever waits, and later calls still work."""
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match=r"(?i)sparse"):
        dist.batch_isend_irecv([P2POp(dist.isend, x.to_sparse(), (rank + 1) % size)])

    def exchange_with_itself():
        return dist.batch_isend_irecv(
            [P2POp(dist.isend, x[:1], rank), P2POp(dist.irecv, x + 1, rank)]
        )

    for index in range(2):
        with pytest.raises(DistBackendError, match="batch_isend_irecv failed"):
            exchange_with_itself()[-index].wait()
    dist.all_reduce(x)
    assert x.tolist() == [size] * 2


def refusals(rank, size):
    x = torch.ones(size)
    for kind, phrase, call in [
        (RuntimeError, "(?i)sparse", lambda: dist.broadcast(x.to_sparse(), 0)),
        (ValueError, "not a list of 2", lambda: dist.group.WORLD.allreduce([x, x])),
        (ValueError, "tag is -1", lambda: dist.send(x, (rank + 1) % size, tag=-1)),
        (DistBackendError, "BOR takes integers", lambda: dist.all_reduce(x, ReduceOp.BOR)),
        (ValueError, "has 1 tensors", lambda: dist.all_gather([x], x)),
        (ValueError, "this rank's entry", lambda: dist.all_gather([x[:1]] * size, x)),
        (
            ValueError,
            "overlap",
            lambda: dist.all_gather([x[:1].expand(size)] * size, x, None, True),
        ),
        (ValueError, "times the output", lambda: dist.reduce_scatter_single(x, x)),
        (ValueError, "do not divide", lambda: dist.all_to_all_single(x[1:], x)),
        (ValueError, "split sizes", lambda: dist.all_to_all_single(x, x, [2] * size)),
    ]:
        with pytest.raises(kind, match=phrase):
            call()
    dist.all_reduce(x)
    assert x.tolist() == [size] * size


def callbacks_that_wait(rank, size):
    def summed(x):
        return dist.all_reduce(x, async_op=True).get_future()

    nested = summed(torch.ones(1)).then(
        lambda f: summed(f.value()[0]).then(lambda g: g.value()[0] + 1).wait()
    )
    assert nested.wait().item() == size * size + 1

    def again(_, left=1500):
        if left == 0:
            return over.set_result("over")
        return summed(torch.ones(1)).then(functools.partial(again, left=left - 1))

    over = torch.futures.Future()
    again(None)
    assert over.wait() == "over"

    own = torch.futures.Future()
    both = torch.futures.collect_all([nested, own]).then(lambda _: 7)
    own.set_result(None)
    assert both.wait() == 7

    tensors = []
    for _ in range(10):
        tensors.append(weakref.ref(x := torch.ones(2)))
        both = torch.futures.collect_all([both, summed(x)]).then(lambda _: None)
        both.wait()
    assert tensors[0]() is None

    if rank == 0:
        received = dist.irecv(torch.zeros(1), 1).get_future().then(lambda _: 8)
        dist.isend(torch.ones(1), 1).wait()
        assert received.wait() == 8
    elif rank == 1:
        time.sleep(0.2)
        dist.send(torch.ones(1), 0)
        dist.recv(torch.zeros(1), 0)


EVERYWHERE = (
    moves,
    exchanges,
    transfers,
    coalesced,
    habits,
    aliases,
    collectives_in_callbacks,
    callbacks_that_wait,
)


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_every_call(size):
    torch_jobs.run(
        size,
        reductions,
        *EVERYWHERE,
        overlap,
        order,
        futures_of_two_groups,
        later_calls_follow_earlier_readers,
        late_refusals,
        refusals,
    )


@both_ways
def chip_reductions(rank, size, do):
    check = functools.partial(check_reduction, rank, size, do)
    check(ReduceOp.SUM, torch.float32, sum)
    check(ReduceOp.AVG, torch.float16, lambda xs: sum(xs) / size)
    check(dist._make_nccl_premul_sum(2.0), torch.float32, lambda xs: sum(xs) * 2)
    for dtype, op in itertools.product((torch.bool, torch.uint8), (ReduceOp.SUM, ReduceOp.MAX)):
        check(op, dtype, functools.partial(functools.reduce, COMBINERS[op]), scatters=False)


def chip_refusals(rank, size):
    """Return what the chip refuses of what some chip does."""
    whole = functools.partial(torch.ones, size, dtype=torch.int32)
    refused = []
    for name, call in {
        "float64": lambda: dist.all_reduce(whole().double()),
        "integer AVG": lambda: dist.all_reduce(whole(), ReduceOp.AVG),
        "any source": lambda: dist.recv(whole()),
        "sparse": lambda: dist.all_reduce(whole().to_sparse()),
        "BAND": lambda: dist.all_reduce(whole(), ReduceOp.BAND),
        "bool scatter": lambda: dist.reduce_scatter_single(whole().bool()[:1], whole().bool()),
        "uint8 scatter": lambda: dist.reduce_scatter_single(whole().byte()[:1], whole().byte()),
    }.items():
        try:
            call()
        except DistBackendError:
            refused.append(name)
    with pytest.raises(DistBackendError, match=r"disagree.*tag=1"):
        (dist.recv if rank else dist.send)(whole(), 1 - rank, dist.new_group(), tag=rank)
    return refused


@pytest.mark.parametrize(("chip", "more"), [("a2", ["float64", "integer AVG"]), ("950", [])])
def test_a_rehearsed_chip_takes_what_torch_npu_does(chip, more):
    outcomes = torch_jobs.run(2, *EVERYWHERE, chip_reductions, chip_refusals, HCCL4PY_CHIP=chip)
    always = ["any source", "sparse", "BAND", "bool scatter", "uint8 scatter"]
    assert [each[-1] for each in outcomes] == [more + always] * 2
