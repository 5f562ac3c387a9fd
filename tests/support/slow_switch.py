"""A switch that delays frames and loses some, since many kernels are built without netem.

Usage: slow_switch.py DELAY_SECONDS LOSS PORT...   It runs until its input ends.
"""

import collections
import contextlib
import os
import random
import select
import socket
import sys
import time

ETH_P_ALL, SOL_PACKET, PACKET_VNET_HDR, PACKET_IGNORE_OUTGOING = 3, 263, 15, 23
SO_SNDBUFFORCE, SO_RCVBUFFORCE = 32, 33
# A frame comes after this header, which lets the kernel's large segments pass whole.
HEADER_BYTES = 10
LARGEST_FRAME_BYTES = 66_000


def open_port(name, with_outgoing=False):
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 0)
    port.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    port.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, not with_outgoing)
    port.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
    port.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, 64 << 20)
    port.bind((name, ETH_P_ALL))
    return port


def run(delay, loss, ports):
    chance, held, port_of = random.Random(0), collections.deque(), {}
    while True:
        pause = max(held[0][0] - time.monotonic(), 0) if held else None
        ready = select.select([sys.stdin, *ports], [], [], pause)[0]
        if sys.stdin in ready:
            return
        for port in ready:
            with contextlib.suppress(OSError):  # No frame is left.
                while frame := port.recv(LARGEST_FRAME_BYTES):
                    port_of[frame[HEADER_BYTES + 6 : HEADER_BYTES + 12]] = port
                    if chance.random() >= loss:
                        held.append((time.monotonic() + delay, port, frame))
        while held and held[0][0] <= time.monotonic():
            _, source, frame = held.popleft()
            known = port_of.get(frame[HEADER_BYTES : HEADER_BYTES + 6])
            for port in [known] if known else set(ports) - {source}:
                with contextlib.suppress(OSError):  # The port is down, or its queue is full.
                    port.send(frame)


if __name__ == "__main__":
    opened = [open_port(name) for name in sys.argv[3:]]
    os.nice(-20)  # A real switch does not compete with the ranks for a core.
    print(flush=True)
    run(float(sys.argv[1]), float(sys.argv[2]), opened)
