"""Every method of Communicator against the reference, on whatever ranks it is run."""

import itertools

import ml_dtypes
import numpy as np

import hccl4py
import reference
from harness import note_progress
from hccl4py import acl, types


def is_chip():
    return acl.soc_name() != "Hccl4pyHost"


class Exercise:
    """Each method, with host, strided or device arrays, blocking or not."""

    def __init__(self, comm, dtype, count, memory, mode):
        self.comm, self.dtype, self.count = comm, np.dtype(dtype), count
        self.memory, self.mode = memory, mode
        self.me, self.ranks, self.root = comm.rank, range(comm.size), comm.size - 1

    def data(self, rank, count=None, index=0):
        return reference.data(self.dtype, self.count if count is None else count, rank, index)

    def place(self, values):
        if self.memory == "host":
            return values.copy()
        if self.memory == "strided":  # Each rank's in its own way.
            placed = np.empty(3 * values.size, values.dtype)[:: (3, -3, 1)[self.me % 3]][
                : values.size
            ]
            placed[...] = values
            return placed
        placed = self.comm.empty(values.shape, values.dtype)
        placed.copy_from(values)
        return placed

    def blank(self, count):
        return self.place(np.zeros(count, self.dtype))

    def check(self, expected, method, *args, **kwargs):
        result = getattr(self.comm, method)(*args, **kwargs, **self.mode)
        if self.mode:
            assert isinstance(result, hccl4py.Work)
            work, result = result, result.wait()
            assert work.is_completed()
        if expected is None:
            assert result is None
            return None
        for found in result if isinstance(result, list) else [result]:
            assert self.bytes_of(found) == expected.tobytes(), method
        return result

    def bytes_of(self, array):
        return (array.to_numpy() if self.memory == "device" else array).tobytes()

    def reductions(self):
        me, size, count, is_root = self.me, self.comm.size, self.count, self.me == self.root
        mine = self.data(me)
        for op in ("sum", "max", types.HCCL_REDUCE_MIN):
            total = reference.reduce(
                op if isinstance(op, str) else "min", [self.data(rank) for rank in self.ranks]
            )
            x, out = self.place(mine), self.blank(count)
            assert self.check(total, "all_reduce", x, out, op=op) is out
            self.check(
                total if is_root else None, "reduce", x, self.blank(count), root=self.root, op=op
            )
            assert self.check(total, "all_reduce", x, op=op) is x
            self.check(
                total if is_root else None, "reduce", self.place(mine), root=self.root, op=op
            )
        wide = reference.reduce("sum", [self.data(rank, count * size) for rank in self.ranks])
        x = self.place(self.data(me, count * size))
        self.check(wide[me * count : (me + 1) * count], "reduce_scatter", x)
        counts = [0, *[count] * (size - 2), 2 * count] if size > 1 else [count]
        start = sum(counts[:me])
        self.check(
            wide[start : start + counts[me]], "reduce_scatter_v", x, self.blank(counts[me]), counts
        )
        displs = [count * (size - 1 - rank) for rank in self.ranks]
        self.check(
            wide[displs[me] :][: count // 2],
            "reduce_scatter_v",
            x,
            self.blank(count // 2),
            [count // 2] * size,
            displs=displs,
        )
        if reference.is_float(self.dtype) and not (is_chip() and "stream" in self.mode):
            mean = reference.reduce("avg", [self.data(rank, count * size) for rank in self.ranks])
            self.check(
                mean[start : start + counts[me]],
                "reduce_scatter_v",
                x,
                self.blank(counts[me]),
                counts,
                op="avg",
            )
            self.check(mean[me * count : (me + 1) * count], "reduce_scatter", x, op="avg")
            self.check(
                mean if is_root else None,
                "reduce",
                x,
                self.blank(count * size),
                root=self.root,
                op="avg",
            )
            self.check(mean, "all_reduce", x, op="avg")

    def movements(self):
        me, size, count, root, ranks = self.me, self.comm.size, self.count, self.root, self.ranks
        x, joined = self.place(self.data(me)), np.concatenate([self.data(rank) for rank in ranks])
        self.check(joined, "all_gather", x)
        self.check(joined if me == root else None, "gather", x, root=root)
        self.check(self.data(root), "broadcast", self.place(self.data(me)), root=root)
        self.check(
            self.data(me),
            "scatter",
            self.place(joined) if me == root else None,
            self.blank(count),
            root=root,
        )
        self.check(None, "barrier")

        def blocks(matrix):
            sent = np.concatenate([self.data(me, matrix[me][j], j) for j in ranks])
            return self.place(sent), np.concatenate(
                [self.data(i, matrix[i][me], me) for i in ranks]
            )

        sent, received = blocks([[count] * size] * size)
        self.check(received, "all_to_all", sent)
        matrix = [[count * ((i + 2 * j) % 3) for j in ranks] for i in ranks]
        sent, received = blocks(matrix)
        self.check(received, "all_to_all_vc", sent, self.blank(received.size), np.array(matrix))
        self.check(
            received,
            "all_to_all_v",
            sent,
            self.blank(received.size),
            matrix[me],
            [row[me] for row in matrix],
        )

        counts = [count * (rank % 2) for rank in ranks]
        gapped = self.data(99, (count + 1) * size)
        out = self.place(gapped)
        for rank in ranks:
            gapped[rank * (count + 1) :][: counts[rank]] = self.data(rank, counts[rank])
        self.check(
            gapped,
            "all_gather_v",
            self.place(self.data(me, counts[me])),
            out,
            counts,
            displs=[rank * (count + 1) for rank in ranks],
        )

        after, before = (me + 1) % size, (me - 1) % size
        self.check(
            self.data(before), "batch_send_recv", [(x, after)], [(self.blank(count), before)]
        )
        if size > 1 and me < 2:
            self.check(
                *((None, "send", x, 1) if me == 0 else (self.data(0), "recv", self.blank(count), 0))
            )

    def uneven_movements(self):
        me, root, is_root = self.me, self.root, self.me == self.root
        counts = [self.count * ((rank + 1) % 3) for rank in self.ranks]
        joined = np.concatenate([self.data(rank, counts[rank]) for rank in self.ranks])
        mine = self.data(me, counts[me])
        x = self.place(mine)
        self.check(joined, "all_gather_v", x, None, counts)
        if not self.mode:
            self.check(joined, "all_gather_v", x)
            self.check(joined, "all_gather_v", x, self.blank(joined.size))
        if self.memory != "device" and "stream" not in self.mode:
            out = self.blank(joined.size)
            own = out[sum(counts[:me]) :][: counts[me]]
            own[...] = mine
            self.check(joined, "all_gather_v", own, out, counts)
        for out in (self.blank(joined.size) if is_root else None, None):
            self.check(joined if is_root else None, "gather_v", x, out, counts, root=root)
        whole, counts = (self.place(joined), counts) if is_root else (None, None)
        self.check(mine, "scatter_v", whole, self.blank(mine.size), counts, root=root)

    def lists(self):
        lengths = (self.count, 3, 0, 2 * self.count, 700)

        def run(method, expected, **options):
            arrays = [self.place(self.data(self.me, n, index)) for index, n in enumerate(lengths)]
            result = getattr(self.comm, method)(arrays, **options, **self.mode)
            assert (result.wait() if self.mode else result) is arrays
            for index, n in enumerate(lengths):
                inputs = [self.data(rank, n, index) for rank in self.ranks]
                assert self.bytes_of(arrays[index]) == expected(inputs).tobytes(), (method, index)

        op = "avg" if reference.is_float(self.dtype) else "sum"
        run("all_reduce", lambda inputs: reference.reduce(op, inputs), op=op)
        run("broadcast", lambda inputs: inputs[self.root], root=self.root)


def every_method(counts=(0, 1, 50_001)):
    checked = set()
    with hccl4py.init() as comm:
        modes = [{}, {"async_op": True}, {"stream": acl.create_stream()}]
        for dtype, count, memory, mode in itertools.product(
            (np.float32, np.int32, ml_dtypes.bfloat16), counts, ("host", "strided", "device"), modes
        ):
            is_staged = memory == "strided" or (memory == "host" and is_chip())
            if is_staged and "stream" in mode:
                continue
            exercise = Exercise(comm, dtype, count, memory, mode)
            exercise.reductions()
            exercise.movements()
            exercise.uneven_movements()
            if "stream" not in mode:
                exercise.lists()
            checked |= {memory, *mode}
            note_progress()
    assert checked == {"host", "strided", "device", "async_op", "stream"}
