"""Awkward networks: who is let in, which address is used, and packets that are lost."""

import contextlib
import os
import re
import socket
import stat
import subprocess
import time

import numpy as np
import pytest

import hccl4py
import tables
from codes import NETWORK, PARA, TIMEOUT, UNAVAIL
from harness import (
    COMMAND,
    Child,
    assert_error,
    eventually,
    failure_of,
    fresh,
    in_threads,
    listen,
    output_of,
    tell,
)
from hccl4py import HcclResult, _core
from hosts import ip, spread, spread_results


def sum_ranks():
    with hccl4py.init() as comm:
        return comm.all_reduce(np.full(100_000, comm.rank))[-1]


def refusal():
    return failure_of(hccl4py.init)


@pytest.fixture(params=["root info", "rank table"])
def way(request, hosts, tmp_path):
    """A function that gives a Child's options for a rank of a job on two hosts."""
    table = tables.save(tmp_path, tables.version_1([1, 1], host_ips=hosts.addresses))

    def options(rank, **variables):
        if request.param == "root info":
            place = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": hosts.addresses[0]}
            place["HCCL4PY_PORT"] = "60000"
        else:
            place = {"RANK_ID": str(rank), "RANK_TABLE_FILE": str(table)}
            place["HCCL_SOCKET_IFNAME"] = "net"
        return {"prefix": hosts.prefix(rank), **place, **variables}

    return options


def listeners(hosts):
    return output_of(*hosts.prefix(0), "ss", "-tlnH").split()[3::5]


def pester(address):
    """Keeps more idle and babbling connections open than the server has room for."""
    with contextlib.ExitStack() as strays:
        for junk in [b"", b"", b"GET / HTTP/1.0\r\n\r\n", os.urandom(5000)] * 70:
            with contextlib.suppress(ConnectionError):
                strays.enter_context(socket.create_connection((address, 60000))).sendall(junk)
        tell()
        listen()


def test_a_process_without_the_secret_is_told_so_and_disturbs_nobody(hosts, way, tmp_path):
    ours, theirs = ({"HCCL4PY_SECRET": "", "HOME": str(tmp_path / name)} for name in "ab")
    for name in "ab":
        (tmp_path / name).mkdir()
    with Child(sum_ranks, **way(0, **ours)) as first:
        eventually(lambda: listeners(hosts))
        assert listeners(hosts) == [f"{hosts.addresses[0]}:60000"]
        error = fresh(refusal, **way(1, **theirs))
        assert_error(error, PARA, "different secrets", "b/.hccl4py/key", "copy that file")
        error = fresh(refusal, **way(1, HCCL4PY_SECRET="a guess"))
        assert_error(error, PARA, "different secrets", "This rank's is HCCL4PY_SECRET")
        with Child(pester, hosts.addresses[0], prefix=hosts.prefix(2)) as stray:
            stray.hear()
            secret = (tmp_path / "a/.hccl4py/key").read_text()
            assert fresh(sum_ranks, **way(1, HCCL4PY_SECRET=secret)) == first.result() == 1


def pose_as_rank_0(opening):
    """Opens as a real rank 0 once did, claims to accept the rank, and returns what that said."""
    with socket.create_server(("", 60000)) as server:
        tell()
        with server.accept()[0] as rank:
            rank.sendall(opening)
            hello = rank.recv(1000)
            engines_welcome = np.array([1, 0, 32], np.uint32).tobytes() + bytes(32)
            rank.sendall(engines_welcome)
            return hello


def converse(address, hello):
    """Returns rank 0's opening, and whether it hangs up on this answer."""
    with socket.create_connection((address, 60000), 100) as link:
        opening = link.recv(1000)
        link.sendall(hello)
        return opening, hello and link.recv(1000) and not link.recv(1000)


def test_a_false_rank_0_is_not_believed_and_cannot_reuse_what_it_heard(hosts, way):
    def beside_rank_0(hello):
        with Child(sum_ranks, **way(0)) as first:
            eventually(lambda: listeners(hosts))
            heard = fresh(converse, hosts.addresses[0], hello, prefix=hosts.prefix(2))
            assert fresh(sum_ranks, **way(1)) == first.result() == 1
            return heard

    opening, _ = beside_rank_0(b"")
    with Child(pose_as_rank_0, opening, prefix=hosts.prefix(0)) as impostor:
        impostor.hear()
        assert_error(fresh(refusal, **way(1)), PARA, "different secrets")
        hello = impostor.result()
    assert os.environ["HCCL4PY_SECRET"].encode() not in hello
    assert beside_rank_0(hello)[1] is True


def serve_another_protocol():
    with socket.create_server(("", 60000)) as server:
        tell()
        with server.accept()[0] as link:
            link.sendall(b"SSH-2.0-something\r\n")
            listen()


def test_a_taken_port_is_named_at_once_on_every_rank(hosts, way):
    with Child(serve_another_protocol, prefix=hosts.prefix(0)) as squatter:
        squatter.hear()
        for rank, phrase in enumerate(("taken", "another program listens")):
            error = fresh(refusal, **way(rank))
            assert error.result in (PARA, UNAVAIL)
            assert_error(error, error.result, "port 60000", phrase)


def test_an_address_with_no_route_is_named_at_once(hosts):
    place = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "203.0.113.1", "MASTER_PORT": "1234"}
    error = fresh(refusal, prefix=hosts.prefix(1), **place)
    assert_error(error, HcclResult.HCCL_E_TCP_CONNECT, "no route", "203.0.113.1")


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("HCCL4PY_SECRET")
    return tmp_path / ".hccl4py/key"


def secret():
    return _core.secret()[0]


def test_the_key_file_is_made_once_and_for_its_user_alone(key_file):
    (made,) = set(in_threads(6, lambda _: fresh(secret)))
    assert made + b"\n" == key_file.read_bytes()
    assert re.fullmatch(b"hccl4py-key-1:[0-9a-f]{64}", made)
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    assert os.listdir(key_file.parent) == ["key"]
    key_file.chmod(0o644)
    assert_error(failure_of(secret), PARA, str(key_file), "chmod 600")


def test_a_key_file_as_people_save_it(key_file):
    key = b"hccl4py-key-1:" + b"0123456789abcdef" * 4
    key_file.parent.mkdir()
    key_file.touch(0o600)
    for saved in (key + b"\n", key, b"\xef\xbb\xbf " + key + b"\r\n\r\n"):
        key_file.write_bytes(saved)
        assert secret() == key
        assert fresh(secret, HCCL4PY_SECRET=saved.decode(), HOME=os.devnull) == key
    for saved in (b"\n", key.decode().encode("utf-16"), key * 100):
        key_file.write_bytes(saved)
        assert_error(failure_of(secret), PARA, str(key_file), "UTF-8 text")
        assert key_file.read_bytes() == saved


def test_a_home_that_cannot_hold_a_key_names_the_other_way(key_file, monkeypatch):
    monkeypatch.setenv("HOME", str(key_file.parent / "absent"))
    assert_error(failure_of(secret), HcclResult.HCCL_E_OPEN_FILE_FAILURE, "HCCL4PY_SECRET")


def test_an_interfaces_second_address(own_hosts):
    for host, name in enumerate(own_hosts.names[:2]):
        ip("-n", name, "address", "flush", "dev", "net0")
        for address in (f"10.{host}.0.1", own_hosts.addresses[host]):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "net0")
    assert spread_results(own_hosts, (0, 1), sum_ranks) == [1, 1]


def test_ipv6_in_brackets_and_the_last_port(own_hosts):
    for host, name in enumerate(own_hosts.names[:2]):
        ip("-n", name, "address", "add", f"2001:db8::{host + 1}/64", "dev", "net0", "nodad")
    place = {"MASTER_ADDR": " [2001:DB8::1]", "MASTER_PORT": "65535"}
    assert spread_results(own_hosts, (0, 1), sum_ranks, **place) == [1, 1]


def test_a_users_own_ucx_settings_do_no_harm(hosts):
    settings = {"UCX_TCP_RX_SEG_SIZE": "16k", "UCX_TCP_AF_PRIO": "inet6"}
    with spread(hosts, (0, 1), sum_ranks, stderr=subprocess.PIPE, **settings) as ranks:
        assert [rank.result() for rank in ranks] == [1, 1]
        for rank in ranks:
            with rank.process.stderr as errors:
                assert errors.read() == b""


def show_status():
    with hccl4py.init() as comm:
        comm.barrier()
        tell()
        listen()


def test_the_users_ucx_devices_are_obeyed_and_status_shows_them(own_hosts):
    first, second = own_hosts.names[:2]
    ip("-n", first, "link", "add", "fast0", "type", "veth", "peer", "fast0", "netns", second)
    for host, name in enumerate((first, second)):
        ip("-n", name, "address", "add", f"198.51.100.{host + 1}/24", "dev", "fast0")
        ip("-n", name, "link", "set", "fast0", "up")
    eventually(
        lambda: all("state UP" in ip("-n", n, "link", "show", "fast0") for n in (first, second))
    )
    with spread(own_hosts, (0, 1), show_status, UCX_NET_DEVICES="fast0") as ranks:
        [rank.hear() for rank in ranks]
        status = output_of(*COMMAND, "status", ranks[0].process.pid)
        assert "Between machines: tcp on fast0, encrypted." in status
        sockets = output_of(*own_hosts.prefix(0), "ss", "--tcp", "--numeric")
        assert "198.51.100.2" in sockets
    for error in spread_results(
        own_hosts, (0, 1), failure_of, hccl4py.init, UCX_NET_DEVICES="eth9"
    ):
        assert_error(error, NETWORK, "UCX_NET_DEVICES=eth9")


def wait_in_vain():
    return failure_of(hccl4py.init, timeout=0.5)


def test_a_rank_that_connects_to_itself_goes_on_waiting(own_hosts, tmp_path):
    output_of(
        *own_hosts.prefix(0), "tee", "/proc/sys/net/ipv4/ip_local_port_range", stdin="60000 60001"
    )
    table = tables.save(tmp_path, tables.version_1([1, 1], host_ips=own_hosts.addresses))
    for place in (
        {
            "RANK": "1",
            "WORLD_SIZE": "2",
            "MASTER_ADDR": own_hosts.addresses[0],
            "HCCL4PY_PORT": "60000",
        },
        {"RANK_ID": "1", "RANK_TABLE_FILE": str(table), "HCCL_SOCKET_IFNAME": "net"},
    ):
        error = fresh(wait_in_vain, prefix=own_hosts.prefix(0), **place)
        assert_error(error, TIMEOUT, "port 60000")
        assert "listens" not in str(error)


def last_call():
    with hccl4py.init() as comm:
        comm.barrier()
        x = np.ones(1)
        tell()
        listen()
        comm.all_reduce(x)
        tell()
    return x[0]


def test_a_rank_that_closes_does_not_take_its_last_message_along(hosts):
    with spread(hosts, (0, 1), last_call) as (first, second):
        first.hear(), second.hear()
        with hosts.dropping(1):
            second.say()
            first.say()
            first.hear()
            time.sleep(0.5)
        second.hear()
        assert first.result() == second.result() == 2


def close_after_failure():
    with hccl4py.init() as world:
        comm = hccl4py.init(timeout=50)
        comm._set_timeout(0.2)
        world.barrier()
        tell()
        listen()
        if comm.rank == 0:
            assert_error(failure_of(comm.barrier), TIMEOUT)
            comm.close()
        tell()
        listen()


def test_closing_a_failed_communicator_waits_for_no_packet(hosts):
    with spread(hosts, (0, 1), close_after_failure, stderr=subprocess.PIPE) as ranks:
        [rank.hear() for rank in ranks]
        with hosts.dropping(1):
            [rank.say() for rank in ranks]
            [rank.hear() for rank in ranks]
        [rank.say() for rank in ranks]
        for rank in ranks:
            rank.result()
            with rank.process.stderr as errors:
                assert b"had not reached" not in errors.read()
