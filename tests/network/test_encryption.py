"""What crosses the network can be neither read nor altered."""

import contextlib
import os
import select
import struct
import subprocess
import sys

import numpy as np
import pytest

import hccl4py
from codes import NETWORK, PARA, TIMEOUT
from harness import Child, assert_error, failure_of, listen, tell
from hccl4py import _core
from hosts import Hosts, ip, spread, spread_results
from slow_switch import HEADER_BYTES, open_port

TEXT = b"<the weights of the model>"


def capture():
    """Return all that passes host 0's port until the test speaks."""
    port = open_port("port0", with_outgoing=True)
    tell()
    listen()
    frames = []
    with contextlib.suppress(BlockingIOError):
        while True:
            frames.append(port.recv(1 << 17))
    return b"".join(frames)


def send_text_in_every_way():
    made, make = [], _core.get_root_info
    _core.get_root_info = lambda: made.append(make()) or made[0]
    with hccl4py.init() as comm:
        for copies in (1, 100, 20_000):
            x = np.frombuffer(bytearray(TEXT * copies), np.uint8)
            comm.broadcast(x)
            comm.all_reduce(x, op="max")
            comm.send(x, 1) if comm.rank == 0 else comm.recv(x, 0)
            assert x.tobytes() == TEXT * copies
        assert comm.all_gather_object(TEXT) == [TEXT] * 2
    return [bytes(root_info) for root_info in made]


@pytest.mark.parametrize("encrypts", ["", "0"])
def test_a_capture_shows_the_data_only_if_encryption_is_off(hosts, encrypts):
    with Child(capture, prefix=hosts.prefix(-1)) as sniffer:
        sniffer.hear()
        ranks = spread_results(hosts, (0, 1), send_text_in_every_way, HCCL4PY_ENCRYPT=encrypts)
        sniffer.say()
        seen = sniffer.result()
    assert len(seen) > 40_000 * len(TEXT)
    assert (TEXT in seen) == (encrypts == "0")
    token = ranks[0][0][24:40]
    assert token not in seen
    assert token.hex().encode() not in seen


def differ_in_encryption():
    os.environ["HCCL4PY_ENCRYPT"] = "0" if os.environ["RANK"] == "1" else "1"
    return failure_of(hccl4py.init)


def test_ranks_that_differ_in_encryption_are_told_so(hosts):
    for error in spread_results(hosts, (0, 1, 1), differ_in_encryption):
        assert_error(error, PARA, "HCCL4PY_ENCRYPT is 0 only on rank 1;")


def alter_one_byte(of_root_info):
    """As the switch, change the last byte of host 0's first large frame. No checksum is set yet."""
    ports = [open_port("port0"), open_port("port1")]
    least_bytes = 4000
    tell()
    while True:
        for port in select.select(ports, [], [])[0]:
            frame = bytearray(port.recv(1 << 17))
            (source,) = struct.unpack_from(">H", frame, HEADER_BYTES + 34)
            if port is ports[0] and len(frame) > least_bytes and (source == 29501) == of_root_info:
                frame[-1] ^= 1
                least_bytes = sys.maxsize
            ports[port is ports[0]].send(frame)


@contextlib.contextmanager
def altering_hosts(of_root_info):
    with Hosts(2) as hosts:
        ip("-n", hosts.names[-1], "link", "set", "bridge0", "down")
        with Child(alter_one_byte, of_root_info, prefix=hosts.prefix(-1)) as switch:
            switch.hear()
            yield hosts


def broadcast_twice():
    comm = hccl4py.init()
    x = np.full(20_000, comm.rank == 0, np.uint8)
    return failure_of(lambda: (comm.broadcast(x), comm.barrier())), set(x)


@pytest.mark.usefixtures("hosts")
def test_an_altered_message_is_an_error_and_never_a_result():
    with altering_hosts(of_root_info=False) as hosts:
        (_, _), (error, values) = spread_results(hosts, (0, 1), broadcast_twice)
    assert_error(error, NETWORK, "from rank 0 at 192.0.2.1 to rank 1 failed authentication")
    assert values == {0}


def try_to_init(**options):
    return failure_of(hccl4py.init, **options)


@pytest.mark.usefixtures("hosts")
def test_an_altered_root_info_is_refused():
    with altering_hosts(of_root_info=True) as hosts, spread(hosts, (0, 1), try_to_init) as ranks:
        assert_error(ranks[1].result(), NETWORK, "rendezvous failed authentication")


def init_with_own_secret():
    os.environ["HCCL4PY_SECRET"] = os.environ["RANK"]
    return try_to_init(timeout=3 + 60 * int(os.environ["RANK"]))


def test_both_ranks_say_that_their_secrets_differ(hosts):
    with spread(hosts, (0, 1), init_with_own_secret, stderr=subprocess.DEVNULL) as (first, second):
        assert_error(second.result(), PARA, "different secrets")
        assert_error(
            first.result(), TIMEOUT, "came as rank 1", "different secrets", "HCCL4PY_SECRET"
        )
