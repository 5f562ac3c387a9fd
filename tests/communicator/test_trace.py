"""Trace files, and the timelines made of them."""

import json
import struct
from collections import defaultdict

import fake_cann
import hccl4py
from harness import COMMAND, assert_error, failure_of, fresh, output_of, results, run
from hccl4py import HcclResult, acl, types

NAME = 'a "name"\\ </script>\n\x1b[2J\u00e9'


def slices_of(path):
    """Return each rank's slices, having checked that those of a track nest."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    ranks, open_ends = defaultdict(list), defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        begin = round(event["ts"] * 1000)
        end, ends = begin + round(event["dur"] * 1000), open_ends[event["tid"]]
        ends[:] = [each for each in ends if each > begin]
        assert all(end <= each for each in ends)
        ends.append(end)
        ranks[names[event["pid"]]].append(event)
    return ranks


def test_run_writes_a_timeline_though_a_rank_crashes(script, tmp_path):
    program = script(f"""
        import os, time, numpy as np, hccl4py
        comm = hccl4py.init(config=hccl4py.config_init(hcclCommName={NAME!r}))
        if comm.rank == 0:
            received = comm.recv(np.zeros(3), 1, async_op=True)
            comm.barrier()
            received.wait()
        else:
            comm.barrier()
            comm.send(np.zeros(3), 0)
            time.sleep(0.5)
        comm.all_reduce(np.ones(1000, np.float32))
        if comm.rank == 1:
            os.kill(os.getpid(), 9)
        comm.barrier()
    """)
    done = run(*COMMAND, "run", "-n", 2, "--trace", tmp_path / "t.json", program)
    assert done.returncode == 137
    summary = done.stderr.partition("hccl4py: wrote ")[2]
    assert "Straggler: rank 1" in summary
    assert "\x1b" not in done.stderr
    ranks = slices_of(tmp_path / "t.json")
    calls = {
        rank: [(s["name"], s["args"]["bytes"], s["args"]["outcome"]) for s in each if "args" in s]
        for rank, each in ranks.items()
    }
    common = [("barrier", 0, "done"), ("all_reduce", 4000, "done")]
    assert calls == {
        "rank 0:": [("recv", 24, "done"), *common, ("barrier", 0, "failed")],
        "rank 1:": [common[0], ("send", 24, "done"), common[1]],
    }
    at = [each["name"] for each in ranks["rank 0:"]].index("all_reduce")
    call, waiting, moving = ranks["rank 0:"][at : at + 3]
    assert (waiting["name"], moving["name"]) == ("waiting for peers", "moving data")
    assert waiting["dur"] > moving["dur"] > 0
    assert call["args"]["communicator"] == NAME


def barriers(count):
    with hccl4py.init() as comm:
        for _ in range(count):
            comm.barrier()


def test_a_long_job_keeps_its_last_calls_and_a_folder_its_last_job(tmp_path):
    results(2, barriers, 3, HCCL4PY_TRACE=str(tmp_path))
    fresh(barriers, 40_000, HCCL4PY_TRACE=f" {tmp_path}\r")  # As from a file with CRLF.
    assert len({path.stat().st_size for path in tmp_path.iterdir()}) == 1
    summary = output_of(*COMMAND, "trace", tmp_path, "-o", tmp_path / "out.json")
    assert "the last 32,768 of 40,000 calls" in summary
    assert "left out 2 file(s) of other jobs" in summary
    numbers = [
        s["args"]["number"] for s in slices_of(tmp_path / "out.json")["rank 0:"] if "args" in s
    ]
    assert numbers == list(range(40_000 - 32_767, 40_001))


def test_version_1_as_the_manual_has_it(tmp_path):
    text = (bytes(4) + b"world\0id\0" + b"0 1 \0" + b"all_gather\0").ljust(64, b"\0")
    for rank, begin in enumerate((1000, 9000)):
        header = struct.pack("<16sIIIIQi20x", b"hccl4py-trace", 1, 64, 64, 1, 1, 70 + rank)
        record = struct.pack("<QQQQIIIIii", begin, 10_000, 1000, 2048, 4, 18, 1, rank, -1, -1)
        (tmp_path / f"{rank}.hccl4py-trace").write_bytes(
            header + text + record + b"\1\1" + bytes(6)
        )
    (tmp_path / "cut.hccl4py-trace").write_bytes(header + text)
    (tmp_path / "newer.hccl4py-trace").write_bytes(header[:16] + b"\2" + header[17:])
    (tmp_path / "link.hccl4py-trace").symlink_to("gone")
    summary = output_of(*COMMAND, "trace", tmp_path)
    assert "link.hccl4py-trace" in summary
    assert "Straggler: rank 1 kept the others waiting for 8.0 us" in summary
    assert '10.0 us      80%       2      2 KiB  all_gather on "world" (ranks 0, 1)' in summary
    assert "'cut.hccl4py-trace': it is damaged" in summary
    assert "its version is 2" in summary
    assert [
        (s["name"], s["ts"], s["dur"]) for s in slices_of(tmp_path / "trace.json")["rank 0:"]
    ] == [("all_gather", 0, 9), ("waiting for peers", 0, 8), ("moving data", 8, 1)]


def fail_to_init():
    return failure_of(hccl4py.init)


def test_bad_places_are_refused_before_the_job_runs(script, tmp_path):
    program = script("print('ran')")
    error = fresh(fail_to_init, HCCL4PY_TRACE=f"{program}/below")
    assert_error(error, HcclResult.HCCL_E_OPEN_FILE_FAILURE, "HCCL4PY_TRACE", "Not a directory")
    for output in (tmp_path / "absent" / "t.json", program):
        done = run(*COMMAND, "run", "-n", 1, "--trace", output, program)
        assert (bool(done.returncode), done.stdout, str(output) in done.stderr) == (True, "", True)
    assert "no trace files" in run(*COMMAND, "trace", tmp_path).stderr


def reduce_on_cann():
    acl.set_device(0)
    comm, stream = hccl4py.init_rank(1, hccl4py.get_root_info(), 0), acl.create_stream()
    hccl4py.all_reduce(comm, 8, 8, 5, types.HCCL_DATA_TYPE_FP16, types.HCCL_REDUCE_SUM, stream)
    acl.synchronize_stream(stream)


def test_on_cann_the_binding_records_launches_and_waits(tmp_path):
    cann = fake_cann.build(tmp_path / "cann", fake_cann.LATEST)
    fresh(reduce_on_cann, HCCL4PY_TRACE=str(tmp_path), RANK="5", **cann)
    output_of(*COMMAND, "trace", tmp_path)
    assert [
        (s["name"], s["args"]["bytes"]) for s in slices_of(tmp_path / "trace.json")["rank 5:"]
    ] == [("HcclAllReduce", 10), ("waiting for HcclAllReduce", 10)]


def test_the_torch_back_end_is_traced(script, tmp_path):
    program = script("""
        import torch, torch.distributed as dist, hccl4py.torch
        dist.init_process_group("hccl4py")
        dist.all_reduce(torch.ones(6))
        dist.destroy_process_group()
    """)
    output_of(*COMMAND, "run", "-n", 1, "--trace", tmp_path / "t.json", program)
    call = slices_of(tmp_path / "t.json")["rank 0:"][0]
    assert (call["name"], call["args"]["bytes"]) == ("all_reduce", 24)
    assert call["args"]["communicator"] == "process group 0"
