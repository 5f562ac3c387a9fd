"""Files that a release wrote, kept in stored/ under its version, still open.

The trace is of two ranks that make three all-reduces and a transfer, and timeline.json is what that
release made of it. The key has never protected anything.
"""

import json
import lzma
import os
from pathlib import Path

import pytest

import hccl4py
from harness import COMMAND, floats, output_of
from hosts import spread

RELEASES = sorted(Path(__file__).with_name("stored").iterdir())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@each_release
def test_a_trace_gives_the_same_timeline(release, tmp_path):
    for packed in release.glob("*.xz"):
        (tmp_path / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
    assert "Straggler: rank 1 " in output_of(*COMMAND, "trace", tmp_path)
    timeline = json.loads((tmp_path / "trace.json").read_text())
    assert timeline == json.loads((release / "timeline.json").read_text())


def sum_with_the_key(key):
    if os.environ["RANK"] == "1":
        os.environ.update(HCCL4PY_SECRET=key, HOME=os.devnull)
    with hccl4py.init(timeout=20) as comm:
        return comm.all_reduce(floats(1))[0]


@each_release
def test_a_key_file_admits_a_rank_that_has_its_text(release, tmp_path, hosts):
    key = (release / "key").read_text()
    file = tmp_path / ".hccl4py/key"
    file.parent.mkdir(0o700)
    file.touch(0o600)
    file.write_text(key)
    variables = {"HOME": str(tmp_path), "HCCL4PY_SECRET": ""}
    with spread(hosts, (0, 1), sum_with_the_key, key, **variables) as ranks:
        assert [rank.result() for rank in ranks] == [2, 2]
    assert file.read_text() == key
