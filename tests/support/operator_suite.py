"""One check of one flat operator against the reference, on whatever communicator it is given."""

import contextlib
import itertools
from typing import NamedTuple

import numpy as np

import hccl4py
import reference
from harness import note_progress
from hccl4py import HcclSendRecvItem, acl, types

REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_v")
MOVEMENTS = (
    "broadcast",
    "scatter",
    "all_gather",
    "all_gather_v",
    "all_to_all",
    "all_to_all_v",
    "all_to_all_vc",
    "send_recv",
    "batch_send_recv",
)
OPERATORS = REDUCTIONS + MOVEMENTS
IN_PLACE = ("all_reduce", "reduce", "reduce_scatter", "scatter", "all_gather")
INT16, INT32 = types.HCCL_DATA_TYPE_INT16, types.HCCL_DATA_TYPE_INT32
FP16, BFP16, FP32 = types.HCCL_DATA_TYPE_FP16, types.HCCL_DATA_TYPE_BFP16, types.HCCL_DATA_TYPE_FP32
SUM, PROD, MAX, MIN = types.HcclReduceOp
GUARD = 64
FILLER = 0xA5


class Case(NamedTuple):
    operator: str
    count: int
    type: int = FP32
    op: int = SUM
    in_place: bool = False
    device: bool = False
    seed: int = 0


class Memory:
    """An image of one buffer between guards, and what that image should become."""

    def __init__(self, owner, dtype, count, device):
        self.itemsize = dtype.itemsize
        self.image = np.full(2 * GUARD + count * dtype.itemsize, FILLER, np.uint8)
        self.expected = self.image.copy()
        self.base = acl.malloc(self.image.size) if device else self.image.ctypes.data
        self.device = device
        if device:
            owner.callback(acl.free, self.base)

    def at(self, index=0):
        return self.base + GUARD + index * self.itemsize

    def _write(self, image, index, values):
        start = GUARD + index * self.itemsize
        image[start : start + values.nbytes] = values.view(np.uint8)

    def put(self, index, values):
        self._write(self.image, index, values)
        self.expect(index, values)

    def expect(self, index, values):
        self._write(self.expected, index, values)

    def upload(self):
        if self.device:
            acl.copy_to_device(self.base, self.image)

    def wrong_bytes(self):
        if self.device:
            acl.copy_to_host(self.image, self.base)
        return np.flatnonzero(self.image != self.expected) - GUARD


def scattered(counts, random):
    """Return displacements in a shuffled order, with gaps, and their extent."""
    displs, end = [0] * len(counts), 0
    for index in random.permutation(len(counts)):
        displs[index] = end + int(random.integers(0, 4))
        end = displs[index] + counts[index]
    return displs, end


def packed(counts):
    return [0, *itertools.accumulate(counts)][:-1], sum(counts)


class Check(contextlib.ExitStack):
    """Making one queues the operator. `verify` follows a synchronise."""

    def __init__(self, comm, stream, case):
        super().__init__()
        self.case, self.comm, self.stream = case, comm, stream
        self.me, self.size = hccl4py.get_rank_id(comm), hccl4py.get_rank_size(comm)
        self.ranks = range(self.size)
        self.dtype = reference.DTYPES[case.type]
        self.random = np.random.default_rng([case.seed, case.count])  # The same on every rank.
        self.root = int(self.random.integers(self.size))
        self.buffers = []
        getattr(self, case.operator)(case.count, case.type)

    def verify(self):
        for name, memory in zip(("first", "second"), self.buffers, strict=False):
            wrong = memory.wrong_bytes()
            assert wrong.size == 0, (
                f"{self.case}: rank {self.me}'s {name} buffer is wrong at bytes {wrong[:8]}"
            )

    def memory(self, count):
        self.buffers.append(Memory(self, self.dtype, count, self.case.device))
        return self.buffers[-1]

    def block(self, rank, index, count):
        return reference.data(self.dtype, count, self.case.seed, rank, index)

    def reduced(self, index, count):
        return reference.reduce(
            reference.OPS[self.case.op], [self.block(rank, index, count) for rank in self.ranks]
        )

    def uneven(self, *shape):
        """Return counts up to the case's, a third of them zero."""
        counts = self.random.integers(self.case.count // 2, self.case.count + 1, shape)
        return (counts * (self.random.integers(3, size=shape) != 0)).tolist()

    def call(self, operator, *arguments):
        for memory in self.buffers:
            memory.upload()
        assert getattr(hccl4py, operator)(self.comm, *arguments, self.stream) == 0

    def whole_and_part(self, count):
        """Return a buffer of a block per rank, one of a single block, and where that block is."""
        whole = self.memory(count * self.size)
        return (
            (whole, whole, self.me * count)
            if self.case.in_place
            else (whole, self.memory(count), 0)
        )

    def all_reduce(self, count, kind, root=()):
        send = self.memory(count)
        recv = send if self.case.in_place else self.memory(count)
        send.put(0, self.block(self.me, 0, count))
        if root in ((), (self.me,)):
            recv.expect(0, self.reduced(0, count))
        self.call(self.case.operator, send.at(), recv.at(), count, kind, self.case.op, *root)

    def reduce(self, count, kind):
        self.all_reduce(count, kind, (self.root,))

    def reduce_scatter(self, count, kind):
        send, recv, at = self.whole_and_part(count)
        for index in self.ranks:
            send.put(index * count, self.block(self.me, index, count))
        recv.expect(at, self.reduced(self.me, count))
        self.call("reduce_scatter", send.at(), recv.at(at), count, kind, self.case.op)

    def reduce_scatter_v(self, _count, kind):
        counts = self.uneven(self.size)
        displs, extent = scattered(counts, self.random)
        send, recv = self.memory(extent), self.memory(counts[self.me])
        for index in self.ranks:
            send.put(displs[index], self.block(self.me, index, counts[index]))
        recv.expect(0, self.reduced(self.me, counts[self.me]))
        self.call(
            "reduce_scatter_v",
            send.at(),
            counts,
            displs,
            recv.at(),
            counts[self.me],
            kind,
            self.case.op,
        )

    def broadcast(self, count, kind):
        buffer = self.memory(count)
        buffer.put(0, self.block(self.me, 0, count))
        buffer.expect(0, self.block(self.root, 0, count))
        self.call("broadcast", buffer.at(), count, kind, self.root)

    def scatter(self, count, kind):
        send, recv, at = self.whole_and_part(count)
        for index in self.ranks:
            send.put(index * count, self.block(self.me, index, count))
        recv.expect(at, self.block(self.root, self.me, count))
        needs_input = self.me == self.root or "950" in acl.soc_name()
        self.call(
            "scatter", send.at() if needs_input else None, recv.at(at), count, kind, self.root
        )

    def all_gather(self, count, kind):
        recv, send, at = self.whole_and_part(count)
        send.put(at, self.block(self.me, 0, count))
        for rank in self.ranks:
            recv.expect(rank * count, self.block(rank, 0, count))
        self.call("all_gather", send.at(at), recv.at(), count, kind)

    def all_gather_v(self, _count, kind):
        counts = self.uneven(self.size)
        displs, extent = scattered(counts, self.random)
        send, recv = self.memory(counts[self.me]), self.memory(extent)
        send.put(0, self.block(self.me, 0, counts[self.me]))
        for rank in self.ranks:
            recv.expect(displs[rank], self.block(rank, 0, counts[rank]))
        self.call("all_gather_v", send.at(), counts[self.me], recv.at(), counts, displs, kind)

    def exchange(self, matrix, place):
        sent, received = matrix[self.me], [row[self.me] for row in matrix]
        (sent_at, send_extent), (received_at, recv_extent) = place(sent), place(received)
        send, recv = self.memory(send_extent), self.memory(recv_extent)
        for rank in self.ranks:
            send.put(sent_at[rank], self.block(self.me, rank, sent[rank]))
            recv.expect(received_at[rank], self.block(rank, self.me, received[rank]))
        return (send.at(), sent, sent_at), (recv.at(), received, received_at)

    def all_to_all(self, count, kind):
        send, recv = self.exchange([[count] * self.size] * self.size, packed)
        self.call("all_to_all", send[0], count, kind, recv[0], count, kind)

    def all_to_all_v(self, _count, kind):
        send, recv = self.exchange(
            self.uneven(self.size, self.size), lambda counts: scattered(counts, self.random)
        )
        self.call("all_to_all_v", *send, kind, *recv, kind)

    def all_to_all_vc(self, _count, kind):
        matrix = self.uneven(self.size, self.size)
        send, recv = self.exchange(matrix, packed)
        self.call("all_to_all_vc", send[0], matrix, kind, recv[0], kind)

    def batch_send_recv(self, _count, kind):
        sides = self.exchange(self.uneven(self.size, self.size), packed)
        items = [
            HcclSendRecvItem(
                direction, address + displs[rank] * self.dtype.itemsize, counts[rank], kind, rank
            )
            for direction, (address, counts, displs) in zip(
                (types.HCCL_SEND, types.HCCL_RECV), sides, strict=True
            )
            for rank in self.ranks
        ]
        self.call("batch_send_recv", items)

    def send_recv(self, count, kind):
        """A ring, which the root starts."""
        if self.size == 1:
            return
        after, before = (self.me + 1) % self.size, (self.me - 1) % self.size
        send, recv = self.memory(count), self.memory(count)
        send.put(0, self.block(self.me, 0, count))
        recv.expect(0, self.block(before, 0, count))
        steps = [("send", send.at(), count, kind, after), ("recv", recv.at(), count, kind, before)]
        first, (second, *arguments) = steps if self.me == self.root else steps[::-1]
        self.call(*first)
        getattr(hccl4py, second)(self.comm, *arguments, self.stream)


def run(comm, stream, cases, together=False):
    """Check the cases one by one, or queue them all before one synchronise."""
    cases = list(cases)
    assert cases
    for batch in [cases] if together else ([case] for case in cases):
        with contextlib.ExitStack() as stack:
            checks = [stack.enter_context(Check(comm, stream, case)) for case in batch]
            acl.synchronize_stream(stream, comm)
            for check in checks:
                check.verify()
        note_progress()


def every_type(size, counts=None):
    """Every operator, type and operation, at the smallest counts and a vector's worth."""
    for count in counts or sorted({0, 1, size - 1, 83}):
        for operator, kind, op in itertools.product(REDUCTIONS, reference.NUMBERS, range(4)):
            yield Case(operator, count, kind, op, seed=kind + op)
        for operator, kind in itertools.product(MOVEMENTS, reference.DTYPES):
            yield Case(operator, count, kind, seed=kind)


def around_thresholds(size, powers):
    """Every threshold is a power of two in bytes, or one divided among the ranks or buffers."""
    for power, divisor in itertools.product(powers, sorted({1, size, size * (size + 1)})):
        for step, operator in itertools.product((-1, 0, 1), OPERATORS):
            count = max((1 << power) // divisor // 2 + step, 0)
            # FP16 has thresholds of its own, and INT16 those of every other type.
            for kind in (FP16, INT16) if operator in ("all_reduce", "reduce") else (FP16,):
                variant = power + step + kind
                yield Case(
                    operator,
                    count,
                    kind,
                    SUM,
                    operator in IN_PLACE and variant % 3 == 0,
                    variant % 2 == 0,
                    power,
                )
