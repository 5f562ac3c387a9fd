"""Seeded random programs run on Gloo and on our back end, and must not be able to tell them apart.

Every rank draws the same program. It has no races: each call has tensors of its own, though they
may be views of one buffer, and none is read before its call has been waited for.
"""

import contextlib
import gc
import math
import random
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed import P2POp, ReduceOp
from torch.multiprocessing.reductions import StorageWeakRef

import harness
import torch_jobs

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
SHAPES = ((), (1,), (1,), (7,), (2, 3), (3, 1, 4), (0, 2), (40, 33), (150, 300))
MODES = (contextlib.nullcontext, contextlib.nullcontext, torch.no_grad, torch.inference_mode)
CALLS = []


def drawn(function):
    CALLS.append(function)
    return function


class Step:
    """One call's group, type and tensors. All ranks make the same choices, members or not."""

    def __init__(self, program, seed, members, group):
        self.program, self.members, self.group = program, members, group
        self.choose = random.Random(seed)
        self.rank, self.size = members.index(dist.get_rank()), len(members)
        self.values = torch.Generator().manual_seed(seed * 8 + self.rank)
        self.dtype = self.choose.choice(FLOATS + INTEGERS)
        self.shape = self.choose.choice(SHAPES)
        self.root = self.choose.randrange(self.size)
        self.is_root = self.root == self.rank
        self.layout = self.choose.choice(("own", "view", "transposed", "gaps"))

    def tensor(self, shape=None, layouts=("view",), is_observed=True):
        """Small whole numbers, so that every reduction is exact."""
        shape = self.shape if shape is None else shape
        layout = self.layout if self.layout in layouts else "own"
        if layout == "view":
            x = self.program.part_of_buffer(self.dtype, math.prod(shape)).view(shape)
        elif layout == "transposed" and len(shape) > 1:
            x = torch.empty(shape[::-1], dtype=self.dtype).permute(*range(len(shape))[::-1])
        elif layout == "gaps":
            x = torch.empty(*shape, 2, dtype=self.dtype)[..., 0]
        else:
            x = torch.empty(shape, dtype=self.dtype)
        x.copy_(torch.randint(0, 4, shape, generator=self.values))
        self.program.tensors.append((x, is_observed))
        return x

    def dense(self, **options):
        """In place, Gloo is right only for tensors without gaps."""
        return self.tensor(layouts=("view", "transposed"), **options)

    def each(self, **options):
        return [self.tensor(**options) for _ in self.members]

    def rows(self, count):
        return self.tensor((count, *self.shape))

    def op(self):
        names = ["SUM", "SUM", "PRODUCT", "MIN", "MAX"]
        names += [] if self.dtype.is_floating_point else ["BAND", "BOR", "BXOR"]
        return getattr(ReduceOp, self.choose.choice(names))

    def run(self, call, *arguments, shows_future=True, **options):
        way = self.choose.choice(("block", "wait", "poll", "future", "then"))
        work = call(*arguments, group=self.group, async_op=way != "block", **options)
        if way == "block":
            return
        if way in ("future", "then") and shows_future:
            future = work.get_future()
            self.program.later((future.then(torch.Future.value) if way == "then" else future).wait)
        elif way == "poll" and shows_future:
            self.program.later(lambda: (poll(work), work.wait())[1])
        else:
            self.program.later(lambda: (work.wait(), None)[1])


def poll(work):
    while not work.is_completed():
        time.sleep(0)


@drawn
def all_reduce(step):
    step.run(dist.all_reduce, step.dense(), step.op())


@drawn
def all_reduce_of_other_types(step):
    step.dtype = step.choose.choice((torch.bool, torch.complex64))
    step.run(dist.all_reduce, step.tensor(), shows_future=False)


@drawn
def all_reduce_of_a_parameter(step):
    step.dtype = torch.float32
    step.run(dist.all_reduce, torch.nn.Parameter(step.tensor()))


@drawn
def average(step):
    step.dtype = torch.float64
    step.run(dist.all_reduce, step.dense().mul_(step.size), ReduceOp.AVG)


@drawn
def all_reduce_coalesced(step):
    tensors = [step.tensor(step.choose.choice(SHAPES)) for _ in range(3)]
    step.run(dist.all_reduce_coalesced, tensors, step.op(), shows_future=False)


@drawn
def sparse_all_reduce(step):
    count, width = (step.rank + step.root) % 3 * 4, step.choose.choice(((), (3,)))
    indices = torch.randint(0, 6, (2, count), generator=step.values)
    x = torch.sparse_coo_tensor(
        indices, torch.randn(count, *width, generator=step.values), (6, 6, *width)
    )
    step.program.tensors.append((x, True))
    step.run(dist.all_reduce, x)


@drawn
def reduce(step):
    x = step.dense(is_observed=step.is_root)  # Gloo leaves partial sums on the other ranks.
    step.run(dist.reduce, x, op=step.op(), group_dst=step.root, shows_future=step.is_root)


@drawn
def broadcast(step):
    step.run(dist.broadcast, step.dense(), group_src=step.root)


@drawn
def all_gather(step):
    step.run(dist.all_gather, step.each(layouts=("view", "transposed", "gaps")), step.tensor())


@drawn
def all_gather_single(step):
    step.run(dist.all_gather_single, step.rows(2 * step.size), step.rows(2))


@drawn
def all_gather_coalesced(step):
    outputs = [[step.rows(1), step.rows(3)] for _ in step.members]
    step.run(dist.all_gather_coalesced, outputs, [step.rows(1), step.rows(3)], shows_future=False)


@drawn
def gather(step):
    step.run(dist.gather, step.tensor(), step.each() if step.is_root else None, group_dst=step.root)


@drawn
def scatter(step):
    step.run(
        dist.scatter, step.tensor(), step.each() if step.is_root else None, group_src=step.root
    )


@drawn
def reduce_scatter(step):
    step.run(dist.reduce_scatter, step.tensor(), step.each(), step.op(), shows_future=False)


@drawn
def reduce_scatter_single(step):
    out, x = step.rows(2), step.rows(2 * step.size)
    step.run(dist.reduce_scatter_single, out, x, step.op(), shows_future=False)


@drawn
def all_to_all(step):
    step.run(dist.all_to_all, step.each(), step.each())


@drawn
def all_to_all_single(step):
    matrix = [[step.choose.randrange(3) for _ in step.members] for _ in step.members]
    sent, received = matrix[step.rank], [row[step.rank] for row in matrix]
    step.run(dist.all_to_all_single, step.rows(sum(received)), step.rows(sum(sent)), received, sent)


@drawn
def barrier(step):
    step.run(dist.barrier)


@drawn
def objects(step):
    dist.all_gather_object(found := [None] * step.size, "x" * step.rank**9, step.group)
    step.program.seen.append(found)


@drawn
def functional(step):
    from torch.distributed import _functional_collectives as collectives

    result = collectives.all_reduce(step.rows(2), "max", step.group)
    step.program.later(lambda: result + 0)


@drawn
def hook(step):
    """A callback makes a second collective. On Gloo, nothing else may use the group meanwhile."""
    x, y = step.tensor(), step.tensor()
    first = dist.all_reduce(x, group=step.group, async_op=True).get_future()

    def second(done):
        with torch.inference_mode():
            y.add_(done.value()[0])
        return dist.all_reduce(y, ReduceOp.MAX, step.group, True).get_future().wait()

    step.program.seen.append(plain(first.then(second).wait()))


def transfers_of(step):
    """Between any pairs, with some tags repeated. Each rank makes them in an order of its own."""
    tags = [step.choose.choice((0, 1, 2, 2**31 - 1)) for _ in range(6)]
    drawn = [(tag, *step.choose.sample(range(step.size), 2)) for tag in tags]
    own = [(dist.isend, peer, tag) for tag, rank, peer in drawn if rank == step.rank]
    own += [(dist.irecv, peer, tag) for tag, peer, rank in drawn if rank == step.rank]
    random.Random(step.rank).shuffle(own)
    return own


@drawn
def tagged_transfers(step):
    for call, peer, tag in transfers_of(step):
        work = call(step.tensor(), step.members[peer], step.group, tag)
        step.program.later(work.wait)


@drawn
def batch(step):
    batch = [
        P2POp(call, step.tensor(), step.members[peer], step.group, tag)
        for call, peer, tag in transfers_of(step)
    ]
    for work in dist.batch_isend_irecv(batch) if batch else ():
        step.program.later(work.wait)


@drawn
def any_source(step):
    tag = 3 + step.choose.randrange(1 << 30)
    step.shape = [max(length, 1) for length in step.shape]  # Gloo refuses an empty tensor here.
    if not step.is_root:
        work = dist.isend(step.tensor(), group=step.group, tag=tag, group_dst=step.root)
        return step.program.later(work.wait)
    outs = [step.tensor(is_observed=False) for _ in step.members[1:]]
    works = [dist.irecv(out, group=step.group, tag=tag) for out in outs]

    def by_source():
        sources = [(work.wait(), work._source_rank())[1] for work in works]
        return [outs[sources.index(source)] for source in sorted(sources)], sorted(sources)

    return step.program.later(by_source)


def plain(value):
    """A copy that == can compare."""
    if isinstance(value, torch.Tensor) and value.is_sparse:
        return value.is_coalesced(), plain(value._indices()), plain(value._values())
    if isinstance(value, torch.Tensor):
        copy = value.detach().clone(memory_format=torch.contiguous_format).reshape(-1)
        return value.dtype, value.shape, hash(copy.view(torch.uint8).numpy().tobytes())
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


class Program:
    def __init__(self, seed, groups):
        self.choose, self.groups = random.Random(seed), groups
        self.own = random.Random(seed * 8 + dist.get_rank())
        self.buffers, self.tensors, self.pending, self.seen = {}, [], [], []

    def part_of_buffer(self, dtype, count):
        buffer, used = self.buffers.get(dtype, (None, math.inf))
        if used + count > 1 << 16:
            with torch.inference_mode(False):
                buffer, used = torch.empty(max(count, 1 << 16), dtype=dtype), 0
        self.buffers[dtype] = buffer, used + count
        return buffer[used : used + count]

    def later(self, wait):
        self.pending.append(wait)

    def wait_for_all(self):
        self.own.shuffle(self.pending)
        while self.pending:
            self.seen.append(plain(self.pending.pop()()))

    def run(self):
        for _ in range(self.choose.randrange(1, 12)):
            call, mode = self.choose.choice(CALLS), self.choose.choice(MODES)
            autocast = self.choose.choice((None, torch.bfloat16, torch.float16))
            members, group = self.choose.choice(self.groups)
            seed, waits = self.choose.randrange(1 << 30), self.choose.random() < 0.15
            time.sleep(self.own.choice((0, 0, 0, 0, 0.001, 0.004)))
            self.seen.append(call.__name__)
            if dist.get_rank() in members:
                # Some of Gloo's calls fail under autocast, which must make no difference to ours.
                is_cast = autocast is not None and dist.get_backend(group) != "gloo"
                with mode(), torch.autocast("cpu", autocast, is_cast):
                    call(Step(self, seed, members, group))
                    if waits or torch.is_inference_mode_enabled():
                        self.wait_for_all()
            elif waits:
                self.wait_for_all()
        self.wait_for_all()
        self.seen += [plain(x) for x, is_observed in self.tensors if is_observed]
        storages = [x.untyped_storage() for x, _ in self.tensors if not x.is_sparse]
        self.seen.append([storage.resizable() for storage in storages])
        return self.seen, [StorageWeakRef(storage) for storage in storages]


def are_freed(storages):
    """A callback's thread lets go of its future a moment after the program has the result."""
    deadline = time.monotonic() + 10
    while not all(each.expired() for each in storages) and time.monotonic() < deadline:
        time.sleep(0.001)
    return all(each.expired() for each in storages)


def compare(rank, size, first_seed, count):
    warnings.simplefilter("ignore")
    everyone = list(range(size))
    groups = {
        name: [
            (members, dist.new_group(members, backend=name))
            for members in (everyone, everyone, everyone[:2], everyone[-2:])
        ]
        for name in ("gloo", "hccl4py")
    }
    gc.disable()  # Nothing may be left to the collector.
    for seed in range(first_seed, first_seed + count):
        seen = {}
        for name in groups:
            seen[name], storages = Program(seed, groups[name]).run()
        calls = [each for each in seen["gloo"] if isinstance(each, str)]
        differences = [pair for pair in zip(*seen.values(), strict=True) if pair[0] != pair[1]]
        assert not differences, f"seed {seed}, {calls}: {differences[0]}"
        # Gloo's threads keep a few tensors until their next call, but ours must keep none.
        assert are_freed(storages), f"seed {seed}, {calls}: a tensor is still alive"
        harness.note_progress()
    dist.barrier()


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_random_programs_agree_with_gloo(size):
    torch_jobs.run(size, compare, args=(1000 * size, 100), GLOO_SOCKET_IFNAME="lo")


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3, 4])
def test_thousands_of_random_programs_agree_with_gloo(size):
    torch_jobs.run(size, compare, args=(10_000 * size, 1000), GLOO_SOCKET_IFNAME="lo")
