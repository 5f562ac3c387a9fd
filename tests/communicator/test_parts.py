"""split and subgroup on the host engine, which makes a part from its parent."""

import ctypes
import os
from pathlib import Path

import numpy as np

import hccl4py
from harness import eventually, resources, results


def shared_bytes():
    """Return what the kernel has committed to this process's segments."""
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        if link.exists() and "hccl4py-segment" in os.readlink(link):
            total += 512 * link.stat().st_blocks
    return total


def hold_many_parts():
    with hccl4py.init() as comm:
        comm.split(0).close()
        idle, before = resources(), shared_bytes()
        parts = [comm.split(0) if i % 2 else comm.subgroup([1, 0]) for i in range(300)]
        assert [part.all_reduce(np.ones(100))[0] for part in parts] == [2] * 300
        assert len({part.name for part in parts}) == 300
        each = (shared_bytes() - before) / 300
        assert (parts[7].all_reduce(np.ones(1 << 20)) == 2).all()
        for part in parts:
            part.close()
        eventually(lambda: resources() == idle)
        return each


def test_a_part_commits_only_the_memory_that_it_uses():
    pages = [each / os.sysconf("SC_PAGE_SIZE") for each in results(2, hold_many_parts)]
    assert 0 < min(pages) <= max(pages) < 16


def split_in_every_way(sealed):
    with hccl4py.init() as comm:
        comm.split(0).close()
        if comm.rank in sealed:
            ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE: peers cannot open its files.
            if os.geteuid() == 0:
                os.setuid(65534)
        parts = [comm.split(None if comm.rank == 3 else comm.rank % 2, -comm.rank)]
        parts += [comm.subgroup([3, 0, 1])] if comm.rank != 2 else []
    # A part outlives its parent, and can be split again.
    return [(part.ranks, part.split(0).all_gather(comm.rank)) for part in parts if part]


def test_parts_have_their_members_however_those_meet():
    even, odd, listed = ((2, 0), [2, 0]), ((1,), [1]), ((3, 0, 1), [3, 0, 1])
    for sealed in ((), range(4)):
        wanted = [[even, listed], [odd, listed], [even], [listed]]
        assert results(4, split_in_every_way, sealed) == wanted
