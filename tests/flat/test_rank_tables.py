"""Rank tables as people save them, and the verdict on those that are wrong."""

import json
import os
import re
import threading

import pytest

import hccl4py
import operator_suite as suite
import tables
from codes import INTERNAL, NOT_FOUND, NOT_SUPPORT, PARA, TIMEOUT
from harness import COMMAND, Child, assert_error, failure_of, in_threads, run
from hccl4py import acl
from hccl4py._cli.main import main

CLEAN = tables.version_1([1, 2])
TEXT = json.dumps(CLEAN, indent=2)


def join(path, rank, config=None):
    comm, stream = hccl4py.init_cluster_config(path, rank, config), acl.create_stream()
    suite.run(comm, stream, [suite.Case("all_gather", 3)])
    found = hccl4py.get_rank_id(comm), hccl4py.get_rank_size(comm), hccl4py.get_comm_name(comm)
    hccl4py.destroy_comm(comm)
    acl.destroy_stream(stream)
    return found


def edited(table, path, value=None):
    """Return a copy with one field changed, or with no value removed."""
    table = json.loads(json.dumps(table))
    *parents, last = [int(key) if key.isdigit() else key for key in path.split(".")]
    owner = table
    for key in parents:
        owner = owner[key]
    if value is None:
        del owner[last]
    else:
        owner[last] = value
    return table


@pytest.mark.parametrize(
    "table",
    [CLEAN, tables.version_1([2, 1], "1.2"), tables.version_2(3)],
    ids=["1.0", "1.2", "2.0"],
)
def test_processes_meet_from_the_table_alone(tmp_path, table):
    path = tables.save(tmp_path, table)
    with Child(join, path, 2) as third, Child(join, str(path), 0) as first:
        found = join(os.fsencode(path), 1)
        assert [first.result(), found, third.result()] == [
            (rank, 3, "hccl_world_group") for rank in range(3)
        ]


SAME_TABLE = {
    "byte-order mark": b"\xef\xbb\xbf" + TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n") + "\r\n",
    "comments": "// 集群\n"
    + TEXT.replace('"completed",', '"completed", // ready\n /* http://x */'),
    "numbers": re.sub(r'"(\d+|1\.0)"', r"\1", TEXT),
    "padded numbers": re.sub(r'"(\d+)"', r'" 0\1 "', TEXT),
    "extra keys": TEXT.replace(
        '"device_id"', '"_note": 1, "_note": [2], "owner": null, "device_id"'
    ),
    "no version or count": edited(edited(CLEAN, "version"), "server_count"),
    "another order": {**CLEAN, "server_list": CLEAN["server_list"][::-1], "status": "Completed"},
    "group wrapper": {
        "status": "completed",
        "version": "1.0",
        "server_group_list": [{"group_id": "0", "server_list": CLEAN["server_list"]}],
    },
}


@pytest.mark.parametrize("spelling", SAME_TABLE)
def test_another_spelling_meets_the_clean_table(tmp_path, spelling):
    paths = [
        tables.save(tmp_path, CLEAN),
        *[tables.save(tmp_path, SAME_TABLE[spelling], "排名 表.txt")] * 2,
    ]
    assert [found[:2] for found in in_threads(3, lambda rank: join(paths[rank], rank))] == [
        (0, 3),
        (1, 3),
        (2, 3),
    ]


def test_placeholder_addresses_do_not_matter_on_one_machine(tmp_path):
    text = re.sub(
        r"198\.51[.\d]*",
        "x.x.x.x",
        json.dumps(tables.version_1([1, 1], host_ips=["<HOST_A>", "<HOST_B>"])),
    )
    path = tables.save(tmp_path, text)
    assert in_threads(2, lambda rank: join(path, rank)[1]) == [2, 2]


DEVICE, V2 = "server_list.1.device.1", tables.version_2(2)
LEVEL = "rank_list.1.level_list.0"
ADDRESS, PODS = f"{LEVEL}.rank_addr_list.0", tables.version_1([1, 2], "1.2")
INTERLEAVED = TEXT.replace('"rank_id": "0"', "@").replace('"rank_id": "1"', '"rank_id": "0"')
INTERLEAVED = INTERLEAVED.replace("@", '"rank_id": "1"')
FAULTS = [
    ("", "", INTERNAL, "not valid JSON"),
    ("", TEXT[:-2] + ",}", INTERNAL, "line 31"),
    ("", TEXT.encode("utf-16"), INTERNAL, "save it as UTF-8"),
    ("", "[" * 100_000, INTERNAL, "nested more than 64"),
    (
        "",
        TEXT.replace('"rank_id": "0"', '"rank_id": "0", "rank_id": "1"'),
        INTERNAL,
        "appears twice",
    ),
    ("", "[]", PARA, "$ is a list"),
    ("", edited(CLEAN, "status"), INTERNAL, '"status": "completed"'),
    ("", edited(CLEAN, "status", "complete"), INTERNAL, "$.status"),
    ("", edited(CLEAN, "version", "1.1"), NOT_SUPPORT, "$.version"),
    ("", edited(CLEAN, "server_list"), NOT_FOUND, "$.server_list is missing"),
    ("", edited(CLEAN, "server_list", []), PARA, "$.server_list has 0"),
    ("", edited(CLEAN, "server_count", "3"), PARA, "$.server_count is 3, but 2"),
    (
        "",
        edited(CLEAN, "server_list.1.server_id", "server-0"),
        PARA,
        "$.server_list[1].server_id repeats",
    ),
    (
        "",
        edited(CLEAN, f"{DEVICE}.rank_id"),
        NOT_FOUND,
        "$.server_list[1].device[1].rank_id is missing",
    ),
    ("", edited(CLEAN, f"{DEVICE}.rank_id", "0"), PARA, "like $.server_list[0].device[0].rank_id"),
    ("", edited(CLEAN, f"{DEVICE}.rank_id", "3"), PARA, "from 0 to 2"),
    ("", edited(CLEAN, f"{DEVICE}.rank_id", 1.5), PARA, "whole number"),
    ("", edited(CLEAN, f"{DEVICE}.rank_id", -1), PARA, "whole number"),
    ("", edited(CLEAN, f"{DEVICE}.rank_id", "2\n\x1b[2J"), PARA, '"2??[2J"'),
    ("", edited(CLEAN, f"{DEVICE}.host_port", "70000"), PARA, "device[1].host_port"),
    (
        "",
        edited(tables.version_1([1], "1.2"), "super_pod_list.0.server_list.0.server_id", "x"),
        PARA,
        "$.super_pod_list[0]",
    ),
    ("", edited(V2, "rank_count", 3), PARA, "$.rank_count"),
    ("", edited(V2, "rank_list.1.rank_id"), PARA, "$.rank_list[1].rank_id is missing"),
    ("", {"status": "completed", "group_list": []}, NOT_SUPPORT, "ModelArts' older form"),
    ("a2", {"status": "completed", "group_list": []}, NOT_SUPPORT, "$.group_list marks"),
    ("a3", SAME_TABLE["group wrapper"], NOT_FOUND, "MindIE"),
    ("a2", edited(CLEAN, "server_list.0.host_ip", ""), PARA, 'host_ip is ""'),
    ("a3", edited(CLEAN, "server_list.0.host_ip", "node0"), PARA, 'host_ip is "node0"'),
    ("a2", edited(CLEAN, f"{DEVICE}.device_id", "99"), PARA, 'device_id is "99"'),
    ("a2", edited(CLEAN, f"{DEVICE}.device_ip", "2001:db8::1"), PARA, "mixes IPv4 and IPv6"),
    ("a2", edited(CLEAN, "status", "completed "), PARA, "$.status has a space"),
    ("a3", edited(CLEAN, "version", " 1.0"), PARA, "$.version has a space"),
    ("a2", edited(CLEAN, f"{DEVICE}.device_ip", "198.51.9.9 "), PARA, "device_ip has a space"),
    ("a2", INTERLEAVED, PARA, "consecutive"),
    ("a3", edited(PODS, f"{DEVICE}.super_device_id"), NOT_FOUND, "super_device_id is missing"),
    ("a3", edited(PODS, f"{DEVICE}.super_device_id", "0"), PARA, "repeats 0 in this pod"),
    ("a3", edited(PODS, f"{DEVICE}.super_device_id", "x"), PARA, 'super_device_id is "x"'),
    (
        "a3",
        edited(PODS, "super_pod_list.0.server_list", [{"server_id": "server-0"}]),
        PARA,
        "in no pod",
    ),
    ("a3", edited(PODS, "super_pod_list", PODS["super_pod_list"] * 2), PARA, "each pod once"),
    ("950", edited(V2, f"{ADDRESS}.addr", ""), PARA, 'addr is ""'),
    ("950", edited(V2, f"{ADDRESS}.addr", "x.x.x.x"), PARA, "an IPV4 address"),
    (
        "950",
        edited(V2, ADDRESS, {"addr_type": "EID", "addr": "00ff", "ports": ["0/0"]}),
        PARA,
        "32 hex",
    ),
    ("950", edited(V2, f"{ADDRESS}.ports", []), PARA, "ports has 0"),
    ("950", edited(V2, f"{LEVEL}.net_type", "clos"), PARA, 'net_type is "clos"'),
    ("950", edited(V2, f"{LEVEL}.net_instance_id", ""), PARA, "net_instance_id is empty"),
    ("950", edited(V2, f"{LEVEL}.rank_addr_list", []), PARA, "another rank of"),
    ("a3", V2, NOT_SUPPORT, "Atlas A3 takes 1.0 or 1.2"),
    ("950", CLEAN, PARA, "Ascend 950 takes 2.0"),
    ("a2", SAME_TABLE["comments"], INTERNAL, "no comments"),
    ("a2", edited(CLEAN, f"{DEVICE}.rank_id", 2), PARA, 'only as "2"'),
    ("a2", edited(CLEAN, "version"), NOT_SUPPORT, "version"),
    ("a2", SAME_TABLE["group wrapper"], NOT_FOUND, "$.server_list"),
    ("a2", edited(CLEAN, f"{DEVICE}.device_ip"), NOT_FOUND, "device_ip"),
    ("a3", edited(CLEAN, f"{DEVICE}.device_ip", "198.51.0.0"), PARA, "repeats"),
    ("a3", edited(CLEAN, f"{DEVICE}.device_id", "0"), PARA, "repeats"),
    ("950", edited(V2, "rank_list.1.rank_id", "1"), PARA, "without quotes"),
    (
        "950",
        edited(V2, "rank_list.0.level_list.0.rank_addr_list.0.addr_type", "ipv4"),
        PARA,
        "capitals",
    ),
]


@pytest.mark.parametrize(
    ("chip", "table", "result", "phrase"), FAULTS, ids=[f"{f[0]} {f[3]}" for f in FAULTS]
)
def test_a_fault_gets_the_file_the_field_and_one_verdict(
    tmp_path, capsys, chip, table, result, phrase
):
    path = tables.save(tmp_path, table)
    assert main(["check-table", str(path), *["--chip", chip] * bool(chip)]) == 1
    verdict = capsys.readouterr().err
    assert all(part in verdict for part in (f"HcclResult={result} ", str(path), phrase)), verdict
    if not chip:
        error = failure_of(hccl4py.init_cluster_config, path, 0)
        assert error.result == result
        assert error.explanation in verdict


@pytest.mark.parametrize(
    ("chip", "table"),
    [
        ("a2", edited(CLEAN, f"{DEVICE}.device_ip", "198.51.9.1,198.51.9.2")),
        ("a2", PODS),
        ("a3", re.sub(r'"device_ip": ".*",', "", TEXT)),
    ],
    ids=["a list of addresses", "version 1.2", "no addresses"],
)
def test_what_a_chip_takes_though_its_docs_do_not_say_so(tmp_path, capsys, chip, table):
    assert main(["check-table", str(tables.save(tmp_path, table)), "--chip", chip]) == 0
    assert "3 rank(s) on 2 server(s)" in capsys.readouterr().out


def test_paths_and_limits(tmp_path):
    os.mkfifo(tmp_path / "pipe.json")
    for path in ("", tmp_path / "absent.json", tmp_path, tmp_path / "pipe.json", TEXT, "x" * 5000):
        assert_error(failure_of(hccl4py.init_cluster_config, path, 0), INTERNAL, "cannot be read")
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(1 << 40)
    assert_error(
        failure_of(hccl4py.init_cluster_config, tmp_path / "huge.json", 0), PARA, "the limit is"
    )
    assert_error(
        failure_of(hccl4py.init_cluster_config, tables.save(tmp_path, CLEAN), 3), PARA, "rank is 3"
    )
    assert (
        ".json"
        in run(
            *COMMAND, "check-table", tables.save(tmp_path, CLEAN, "ranks.txt"), "--chip", "a2"
        ).stderr
    )
    largest = tables.save(tmp_path, json.dumps(tables.version_1([64] * 1024)))
    assert (
        run(*COMMAND, "check-table", largest, "--chip", "a3").stdout
        == "valid for chip a3: 65536 rank(s) on 1024 server(s)\n"
    )
    assert (
        "more than 65536"
        in run(
            *COMMAND,
            "check-table",
            tables.save(tmp_path, json.dumps(tables.version_1([256] * 257))),
        ).stderr
    )


@pytest.mark.parametrize(("limit_mib", "words"), [(150, "out of memory"), (700, "valid")])
def test_a_large_table_under_a_memory_limit_is_read_or_refused(tmp_path, limit_mib, words):
    path = tables.save(tmp_path, json.dumps(CLEAN)[:-1] + ', "x": [' + "{}," * (15 << 20) + "{}]}")
    done = run("prlimit", f"--as={limit_mib << 20}", *COMMAND, "check-table", path)
    assert done.returncode == (0 if words == "valid" else 1)
    assert words in done.stdout + done.stderr


def test_an_initialising_table_is_read_again_until_the_connect_timeout(tmp_path, monkeypatch):
    path = tables.save(tmp_path, {"status": "initializing"})
    monkeypatch.setenv("HCCL_CONNECT_TIMEOUT", "1")
    assert_error(failure_of(join, path, 0), TIMEOUT, "initialising", "HCCL_CONNECT_TIMEOUT=1")
    monkeypatch.setenv("HCCL_CONNECT_TIMEOUT", "60")
    writer = threading.Timer(0.3, tables.save, (tmp_path, tables.version_1([1])))
    writer.start()
    assert join(path, 0)[:2] == (0, 1)
    writer.join()


def test_two_jobs_from_one_table(tmp_path):
    path = tables.save(tmp_path, tables.version_1([2]))

    def member(index):
        comm = hccl4py.init_cluster_config(
            path, index % 2, hccl4py.config_init(hcclJobID=1 + index // 2)
        )
        stream = acl.create_stream()
        # The jobs make different calls, so a crossed pair would fail.
        suite.run(comm, stream, [suite.Case("all_reduce", 1 + index // 2)])
        acl.destroy_stream(stream)
        return hccl4py.destroy_comm(comm)

    assert in_threads(4, member) == [0] * 4
    for error in in_threads(2, lambda _: failure_of(join, path, 0)):
        assert_error(error, PARA, "two callers joined as rank 0", "HCCL4PY_JOB_ID")
    assert in_threads(2, lambda rank: join(path, rank)[0]) == [0, 1]
