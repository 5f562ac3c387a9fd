"""Arrays that are not C-contiguous travel in logical order."""

import contextlib
import random
import time

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import hccl4py
from harness import comm_threads, on_both_engines, two_ranks
from hccl4py import _core


@on_both_engines
def test_a_halo_exchange_of_columns():
    def body(comm):
        grid = np.arange(20.0).reshape(4, 5) + 100 * comm.rank
        right, left = (comm.rank + 1) % 3, (comm.rank - 1) % 3
        comm.batch_send_recv(
            [(grid[:, -2], right), (grid[:, 1], left)], [(grid[:, 0], left), (grid[:, -1], right)]
        )
        return grid

    for rank, grid in enumerate(comm_threads(3, body)):
        expected = np.arange(20.0).reshape(4, 5) + 100 * rank
        expected[:, 0] = np.arange(3, 20, 5) + 100 * ((rank - 1) % 3)
        expected[:, -1] = np.arange(1, 20, 5) + 100 * ((rank + 1) % 3)
        assert (grid == expected).all()


def test_columns_of_one_grid_do_not_wait_for_one_another():
    with two_ranks() as comms:
        grids = [np.arange(12.0).reshape(3, 4) + 100 * rank for rank in range(2)]
        works = []
        for comm, grid in zip(comms, grids, strict=True):
            works.append(comm.recv(grid[:, 0], 1 - comm.rank, async_op=True))
            works.append(comm.send(grid[:, 1], 1 - comm.rank, async_op=True))
        for work in works:
            work.wait()
        assert [grid[:, 0].tolist() for grid in grids] == [[101, 105, 109], [1, 5, 9]]


def test_a_queued_call_sees_what_an_earlier_one_wrote_through_another_view():
    with two_ranks() as (comm, peer):
        grid = np.zeros((2, 2))
        comm.recv(grid[:, 0], 1, async_op=True)
        comm.all_reduce(grid[0], async_op=True)
        last = comm.send(grid.T, 1, async_op=True)
        peer.send(np.array([1.0, 2.0]), 0)
        peer.all_reduce(np.array([10.0, 20.0]))
        assert peer.recv(np.empty(4), 0).tolist() == [11, 2, 20, 0]
        last.wait()


@on_both_engines
def test_each_rank_may_have_its_own_layout():
    values = np.arange(24, dtype=np.int32).reshape(2, 3, 4)

    def body(comm):
        x = (
            values.copy(),
            np.asfortranarray(values),
            values.transpose(1, 2, 0).copy().transpose(2, 0, 1),
            values[::-1].copy()[::-1],
        )[comm.rank]
        assert (comm.all_gather(x) == np.concatenate([values] * 4)).all()
        given = memoryview(x) if comm.rank % 2 else x
        assert comm.all_reduce(given) is given
        assert (x == 4 * values).all()
        repeated = np.broadcast_to(np.int32(comm.rank), (2, 2))
        assert comm.all_reduce(repeated, np.empty(4, np.int32)).tolist() == [6] * 4

    comm_threads(4, body)


def random_view(random, memory):
    shape = random.integers(1, 5, random.integers(1, 4))
    strides = random.integers(-9, 10, shape.size)
    return as_strided(memory[150 + random.integers(-8, 9) :], shape, strides * memory.itemsize)


def refused_if(condition):
    return pytest.raises(ValueError, match="overlap") if condition else contextlib.nullcontext()


def test_random_views_against_numpy():
    """A view's values are their own places, which shows what overlaps."""
    random, outcomes = np.random.default_rng(1), set()
    with hccl4py.init() as comm:
        for _ in range(3000):
            memory = np.arange(300, dtype=random.choice(["i2", "i4", "f8", "c16"]))
            x = random_view(random, memory)
            assert comm.all_gather(x).tolist() == x.tolist()
            strides = random.integers(-9, 10, x.ndim) * memory.itemsize
            out = as_strided(memory[150 + random.integers(-20, 21) :], x.shape, strides)
            sources, places = x.real.astype(int).ravel(), out.real.astype(int).ravel()
            has_repeats = [len(set(each)) < each.size for each in (sources, places)]
            shares = bool(set(places) & set(sources))
            if not any(has_repeats) and not np.array_equal(sources, places):
                with refused_if(shares):
                    comm.all_reduce([x, out])
            expected = memory.copy()
            with refused_if(
                has_repeats[1] or (shares and x.flags.c_contiguous and out.flags.c_contiguous)
            ):
                comm.all_to_all(x, out)
                expected[places] = sources
            assert (memory == expected).all()
            outcomes.add((has_repeats[1], shares))
    assert len(outcomes) == 4


def test_overlap_among_many_slices_is_found_exactly():
    """The reference is a count of how many of the slices take each element."""
    chance = random.Random(5)

    def any_slice(length):
        start = chance.randrange(length)
        return chance.choice(
            [
                start,
                slice(start, start + chance.randint(1, 3)),
                slice(start, None, chance.choice([2, 5, -3])),
            ]
        )

    with hccl4py.init() as comm:
        verdicts = []
        for _ in range(1500):
            grid = np.zeros([chance.randint(2, 24) for _ in range(chance.randint(2, 3))], np.int16)
            views = [grid[(*map(any_slice, grid.shape), ...)] for _ in range(chance.randint(2, 8))]
            for view in views:
                view += 1
            sends = [(np.zeros(view.size, np.int16), 0) for view in views]
            verdicts.append(grid.max() > 1)
            with (
                pytest.raises(ValueError, match="overlaps")
                if verdicts[-1]
                else contextlib.nullcontext()
            ):
                comm.batch_send_recv(sends, [(view, 0) for view in views])
    assert 300 < sum(verdicts) < 1200


def permuted(chance, dtype):
    """Return a new array in a random order of axes, some of them longer than a tile."""
    shape = chance.sample([1, 2, 3, 63, 64, 65, 131], chance.randint(2, 3))
    base = (np.arange(np.prod(shape)) % 97).astype(dtype).reshape(shape)
    view = base.transpose(chance.sample(range(len(shape)), len(shape)))
    return view[tuple(slice(None, None, chance.choice([1, 1, 1, -1, 2])) for _ in shape)]


def test_large_transposes_keep_their_logical_order():
    def body(comm):
        for seed in range(120):
            dtype = ("u1", "f2", "f4", "f8", "c16")[seed % 5]
            x, out = permuted(random.Random(seed), dtype), permuted(random.Random(seed), dtype)
            out[...] = 0
            assert (comm.all_gather(x) == x).all(), seed
            assert (comm.all_gather(x.copy(), out) == x).all(), seed

    comm_threads(1, body)


def test_ranks_may_differ_in_the_layout_of_a_large_sum_and_in_when_they_come():
    values = np.arange(30 * 40 * 50, dtype=np.int32).reshape(30, 40, 50)
    layouts = [
        np.copy,
        np.asfortranarray,
        lambda x: x.transpose(1, 0, 2).copy().transpose(1, 0, 2),
        lambda x: x[::-1].copy()[::-1],
    ]

    def body(comm):
        for seed in range(200):
            chance = random.Random(seed)
            shared = chance.choice(layouts)
            own = [chance.choice([shared] * 6 + layouts) for _ in range(3)][comm.rank]
            x = own(values * (comm.rank + 1))
            if seed % 40 == comm.rank:
                time.sleep(0.15)  # Longer than the others wait to hear of its layout.
            if chance.randrange(12) == comm.rank:
                comm.all_reduce(x, async_op=True).wait()
            else:
                comm.all_reduce(x)
            assert (x == values * 6).all(), seed

    comm_threads(3, body)


@on_both_engines
def test_blocks_by_rank_may_lie_anywhere_and_overlap():
    def body(comm):
        for seed in range(60):
            chance = random.Random(seed)
            length = chance.choice([1, 7, 40_000])
            memory = np.arange(9 * length) + 10**6 * comm.rank
            places = chance.sample(range(9), 3)
            outs = [memory[at * length :][:length] for at in places]
            # An input may be any output, or lie across two.
            starts = [chance.randrange(16) * length // 2 for _ in range(3)]
            ins = [memory[start:][:length] for start in starts]
            sent = [[np.arange(length) + s + 10**6 * rank for s in starts] for rank in range(3)]
            if seed % 3 == 0:
                comm.all_to_all_v(
                    _core._Joined(ins, True), _core._Joined(outs, True), *[[length] * 3] * 2
                )
                np.testing.assert_equal(outs, [each[comm.rank] for each in sent])
            elif seed % 3 == 1:
                comm.all_gather(ins[0], _core._Joined(outs, True), async_op=True).wait()
                np.testing.assert_equal(outs, [each[0] for each in sent])
            else:
                comm.reduce_scatter(_core._Joined(ins, True), outs[0], op="max")
                np.testing.assert_equal(outs[0], sent[2][comm.rank])

    comm_threads(3, body)
