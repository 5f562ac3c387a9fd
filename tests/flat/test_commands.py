"""bench, selftest and info, alone and under a launcher."""

import json
import shlex
import sys

import pytest

import fake_cann
import hccl4py
import tables
from harness import COMMAND, in_threads, output_of, run
from hccl4py import acl
from hccl4py._cli import exercise, pairs, ranks, selftest
from hccl4py._cli.main import main
from hccl4py._cli.ranks import Machine
from hosts import Hosts, ip

MPIRUN = "mpirun.mpich", "-launcher", "fork", "-hosts", "127.0.0.1", "-n", 3


def on_hosts(hosts, count, *arguments, **variables):
    """Return what each rank printed, with a rank on each host."""
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": hosts.addresses[0], "MASTER_PORT": "29500"}

    def rank(index):
        command = *hosts.prefix(index), *COMMAND, *arguments
        return output_of(*command, RANK=str(index), **shared, **variables)

    return in_threads(count, rank)


def test_under_a_launcher_there_is_one_report_for_its_ranks():
    report = json.loads(output_of(*MPIRUN, *COMMAND, "bench", "-p", 8, "-e", 8, "--json"))
    assert (report["ranks"], len(report["results"])) == (3, 1)
    text = output_of(*MPIRUN, *COMMAND, "selftest")
    assert (text.count("ranks     3\n"), text.count("ok, "), text.count("PASSED\n")) == (1, 28, 1)


def test_selftest_sends_between_machines_and_says_what_it_left_out(hosts):
    before = hosts.bytes_sent(1)
    first, second = on_hosts(hosts, 2, "selftest", HCCL4PY_CHIP="950")
    assert hosts.bytes_sent(1) - before > 5_000_000
    assert "machines  2" in first
    assert first.endswith("PASSED, but no rank table was tried\n")
    assert second == ""


def test_selftest_tries_the_launchers_table(tmp_path):
    table = str(tables.save(tmp_path, json.dumps(tables.version_1([2]))))

    def rank(index):
        variables = {"RANK_ID": str(index), "RANK_TABLE_FILE": table, "HCCL4PY_CHIP": "a2"}
        return output_of(*COMMAND, "selftest", **variables)

    assert in_threads(2, rank)[0].count("ok, ") == 28


def test_selftest_refuses_a_table_of_another_size(tmp_path):
    table = tables.save(tmp_path, json.dumps(tables.version_1([3])))
    result = run(*COMMAND, "selftest", "-n", 2, "--rank-table", table)
    assert (result.returncode, result.stderr.count("has 3 ranks, but 2 were started")) == (2, 1)


def test_bench_takes_hccl_tests_step_and_check():
    flags = "-b", 8, "-e", 24, "-i", 8, "-c", 0, "--json"
    rows = json.loads(output_of(*COMMAND, "bench", *flags))["results"]
    assert [(row["bytes"], row["correct"]) for row in rows] == [(8, None), (16, None), (24, None)]


def test_selftest_takes_every_npu():
    text = output_of(*COMMAND, "selftest", HCCL4PY_CHIP="a2", HCCL4PY_HOST_DEVICES="3")
    assert "ranks     3\n" in text


def test_selftest_makes_a_table_from_the_npus_of_an_ascend_950(tmp_path, monkeypatch):
    listed = tables.version_2(4)
    for npu in listed["rank_list"]:
        del npu["rank_id"]
    monkeypatch.setattr(selftest._backend.load(), "is_engine", False)
    monkeypatch.setattr(selftest, "_NPU_LIST", tmp_path / "npus.json")
    assert selftest._make_table([2, 3], "950") is None
    selftest._NPU_LIST.write_text(json.dumps(listed))
    path = tables.save(tmp_path, json.dumps(selftest._make_table([2, 3], "950")))
    assert hccl4py._core.read_rank_table(path, "950", 1)[::2] == (2, 3)


def test_pairs_names_a_throttled_host_among_three(hosts):
    with Hosts(3) as three:
        shape = shlex.split("root tbf rate 10000000bps burst 96kb latency 100ms")
        ip("netns", "exec", three.names[1], "tc", "qdisc", "add", "dev", "net0", *shape)
        text = on_hosts(three, 3, "bench", "--pairs", "-e", "1M")[0]
    slow = [line for line in text.splitlines() if line.startswith("Slow: ")]
    assert slow[0].startswith("Slow: machine 1 (")
    assert "with rank 1, sends at 0.0" in slow[0]


@pytest.mark.parametrize(
    ("is_slow", "expected"),
    [
        (lambda a, b: False, []),
        (lambda a, b: (a > 3) != (b > 3), [[4, 5]]),
        (lambda a, b: 3 in (a, b) and a // 2 != b // 2, [[3]]),
        (lambda a, b: (a, b) == (0, 5), [[0, 5]]),
    ],
    ids=["none", "a machine", "a rank", "a pair"],
)
def test_what_stands_out(is_slow, expected):
    """Links within a machine are far faster than those between machines, which is no fault."""
    rates = {
        (a, b): (200 if a // 2 == b // 2 else 20) * (0.3 if is_slow(a, b) else 1 - 0.02 * a)
        for a in range(6)
        for b in range(6)
        if a != b
    }
    machines = [Machine("host", [first, first + 1]) for first in (0, 2, 4)]
    assert [each["ranks"] for each in pairs.find_slow(rates, machines)] == expected


def test_call_cost_has_every_operator():
    rows = json.loads(output_of(*COMMAND, "bench", "--call-cost", "--json"))["results"]
    assert sorted(row["operator"] for row in rows) == hccl4py.ops.__all__
    assert all(row["from_c_us"] > 0 and row["added_us"] > 0 <= row["spread"] for row in rows)


def test_bench_refuses_what_does_not_suit_the_ranks_or_would_be_ignored():
    for flags, words in (
        ("-r 2", "there are 2 ranks"),
        ("--pairs -p 1", "at least 2 ranks"),
        ("broadcast --pairs", "take no operator"),
        ("all_reduce --call-cost", "take no operator"),
    ):
        done = run(*COMMAND, "bench", *flags.split())
        assert (done.returncode, done.stderr.count(words)) == (2, 1)


def test_info_gives_the_version_the_interface_and_the_ports(hosts, tmp_path):
    variables = fake_cann.build(tmp_path, fake_cann.LATEST)
    (tmp_path / "share/info/hccl").mkdir(parents=True)
    (tmp_path / "share/info/hccl/version.info").write_text("Version=9.1.0\nversion_dir=cann\n")

    def info(status=0, **more):
        done = run(*hosts.prefix(0), sys.executable, "-m", "hccl4py", "info", **variables | more)
        assert done.returncode == status
        return {line[:16].strip(): line[16:] for line in done.stdout.splitlines()}

    lines = info()
    assert lines["CANN"].startswith("9.1.0, ")
    assert lines["interface"].startswith("net0 (192.0.2.1), the first by name")
    assert (lines["host ports"], lines["NPU ports"]) == ("60000 to 60031", "16666")
    lines = info(HCCL_SOCKET_IFNAME="lo", HCCL_IF_BASE_PORT="5000", HCCL4PY_MONITOR="0")
    assert lines["interface"] == "lo (127.0.0.1), chosen by HCCL_SOCKET_IFNAME"
    assert lines["host ports"].startswith("5000 to 5031")
    assert lines["monitor"].startswith("off")
    assert "matches no interface" in info(1, HCCL_SOCKET_IFNAME="eth9")["interface"]


def test_check_table_says_which_chips_would_refuse(tmp_path):
    table = tables.version_1([1, 1])
    table["server_list"][1]["device"][0]["device_ip"] = ""
    command = *COMMAND, "check-table", tables.save(tmp_path, json.dumps(table))
    first, second, *_ = output_of(*command).splitlines()
    assert first == "valid for the host engine: 2 rank(s) on 2 server(s)"
    assert second.startswith("chip a2 would refuse it: ")
    on_a2 = run(*command, **fake_cann.build(tmp_path, fake_cann.LATEST))
    assert on_a2.returncode == 1
    assert "device_ip" in on_a2.stderr


def test_selftest_notices_a_wrong_result(monkeypatch, capsys):
    def in_this_process(function, _size, *arguments):
        with hccl4py.init() as comm:
            return [function(comm, *arguments)]

    monkeypatch.setattr(ranks, "spawn", in_this_process)
    monkeypatch.setattr(exercise._core, "all_gather", lambda *_: 0)
    acl.set_device(0)
    assert main(["selftest", "-n", "1"]) == 1
    assert "all_gather (root info), fp32 x 3: wrong result on rank 0" in capsys.readouterr().out


def test_bench():
    flags = shlex.split("-b 1K -e 64K -f 8 -n 3 -w 1 -d bfp16 -o max -r 2 -p 3")
    report = json.loads(output_of(*COMMAND, "bench", "all_reduce", *flags, "--json"))
    assert [(row["bytes"], row["correct"]) for row in report["results"]] == [
        (1024, True),
        (8192, True),
        (65536, True),
    ]
    for row in report["results"]:
        assert row["algorithm_gb_per_s"] == pytest.approx(row["bytes"] / row["time_us"] / 1e3)
        assert row["bus_gb_per_s"] == pytest.approx(row["algorithm_gb_per_s"] * 4 / 3)
    assert (
        output_of(*COMMAND, "bench", "all_to_all_v", *flags, HCCL4PY_CHIP="a2").count(" ok\n") == 3
    )
    assert "FP64" in run(*COMMAND, "bench", "-d", "fp64", "-e", "8", HCCL4PY_CHIP="a2").stderr


@pytest.mark.parametrize(
    "flags",
    [
        "bench -b 2M -e 1M",
        "bench -f 1",
        "bench -b 0",
        "bench gather",
        "run -n 0 x.py",
        "run -n 2",
        "run -n 2 absent.py",
    ],
)
def test_bad_flags(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(flags.split())
    assert "error: " in capsys.readouterr().err
