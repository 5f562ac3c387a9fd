"""broadcast_named."""

import functools
import gc
import io
import json
import random
import resource
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import hccl4py
from harness import comm_threads, on_both_engines, results
from hccl4py._named import description
from npu_jobs import rehearsing

TORCH_TYPES = torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64, torch.uint8
NUMPY_TYPES = np.float64, np.int16, np.bool_, ml_dtypes.bfloat16


def model(seed, device="cpu"):
    """With every kind, layout and size, and some ties."""
    choose, arrays = random.Random(seed), {}
    for index in range(40):
        shape = choose.choice([(), (0, 3), (1,), (7, 5), (3, 4, 5), (300, 20), (300, 250)])
        values = np.random.default_rng([seed, index]).integers(0, 100, shape)
        if arrays and choose.random() < 0.2:
            array = choose.choice([*arrays.values()])[...]
        elif choose.random() < 0.3:
            array = np.asarray(values).astype(choose.choice(NUMPY_TYPES))
        else:
            array = torch.tensor(values).to(choose.choice(TORCH_TYPES)).to(device)
        is_turned = len(array.shape) == 2 and choose.random() < 0.3
        arrays[f"层.{index}"] = array.T if is_turned else array
    return arrays


def facts(arrays):
    def digest(x):
        return (x.cpu().to(torch.complex64).numpy() if torch.is_tensor(x) else x).tobytes()

    return [(name, type(x), x.dtype, x.shape, digest(x)) for name, x in arrays.items()]


def ties(arrays):
    def place(x):
        return (x.data_ptr(), x.stride()) if torch.is_tensor(x) else (x.ctypes.data, x.strides)

    first = {}
    filled = {name: x for name, x in arrays.items() if 0 not in x.shape}
    return [first.setdefault((place(x), x.shape), name) for name, x in filled.items()]


def every_form(comm, device="cpu"):
    for seed, bucket_bytes in enumerate((1, 500, 1 << 20, 1 << 40)):
        arrays, root = model(seed, device), seed % comm.size
        for is_lazy in (False, True)[: 1 if bucket_bytes > 1 << 30 else 2]:
            for streamers in ((), (comm.size - 1,)):
                items = iter(arrays.items()) if is_lazy else arrays
                buckets = []
                found = comm.broadcast_named(
                    items if comm.rank == root else None,
                    root=root,
                    on_bucket=buckets.append if comm.rank in streamers else None,
                    bucket_bytes=bucket_bytes,
                )
                assert (found is None) == (comm.rank in (root, *streamers))
                if comm.rank == root:
                    continue
                found = found or dict(pair for bucket in buckets for pair in bucket)
                assert streamers or [*found] == [*arrays]
                found = {name: found[name] for name in arrays}
                assert facts(found) == facts(arrays)
                assert is_lazy or ties(found) == ties(arrays)
                assert {str(x.device) for x in found.values() if torch.is_tensor(x)} == {device}
                for bucket in buckets:
                    own = {id(x): x.nbytes for _, x in bucket if x.nbytes}
                    assert len(own) == 1 or sum(own.values()) <= bucket_bytes


@on_both_engines
def test_every_kind_layout_and_form():
    comm_threads(3, every_form)


def on_npus():
    with hccl4py.init() as comm:
        every_form(comm, f"npu:{comm.rank}")
        norm = comm.broadcast_named(
            None if comm.rank else torch.nn.BatchNorm1d(2).npu().state_dict()
        )
        torch.save(norm, io.BytesIO())
        both = {"a": torch.full((9,), comm.rank + 1.0).npu(), "b": torch.ones(1 << 15).npu()}
        comm.all_reduce(both)
        got = [torch.zeros_like(x) for x in both.values()]
        comm.recv(got, 0) if comm.rank else comm.send([*both.values()], 1)
        return [x.sum().item() for x in got]


@pytest.mark.parametrize("chip", ["a2", "950"])
def test_npu_tensors_arrive_on_the_receivers_npu_with_no_race(chip):
    assert results(2, on_npus, **rehearsing(chip)) == [[0, 0], [27, 1 << 16]]


@on_both_engines
def test_device_arrays_and_nothing_at_all():
    def body(comm):
        (x := comm.empty((2, 3), "int16")).copy_from(np.arange(6, dtype=np.int16))
        found = comm.broadcast_named(None if comm.rank else {"x": x, "y": np.ones(1), "z": x})
        assert comm.broadcast_named(None if comm.rank else {}) == ({} if comm.rank else None)
        return found and (
            found["x"].to_numpy().tolist(),
            found["x"] is found["z"],
            found["x"].device,
        )

    assert comm_threads(2, body) == [None, ([[0, 1, 2], [3, 4, 5]], True, 1)]


def test_a_generator_may_refill_one_buffer():
    def items(count):
        buffer = torch.nn.Parameter(torch.zeros(count))
        for index in range(9):
            buffer.data.fill_(index)  # As a collective does, it leaves the version alone.
            yield str(index), buffer

    def body(comm):
        for count, bucket_bytes in ((100, 400), (100, 1000), (1 << 17, 1), (100, 1 << 40)):
            own = None if comm.rank else items(count)
            if found := comm.broadcast_named(own, bucket_bytes=bucket_bytes):
                assert [x.unique().item() for x in found.values()] == [*range(9)]
                assert not found["0"].requires_grad

    comm_threads(2, body)


@pytest.mark.parametrize("count", [4, 1 << 17])
@pytest.mark.parametrize("is_batch", [False, True])
def test_it_sends_what_an_unfinished_receive_writes(count, is_batch):
    def body(comm):
        x = np.full(count, comm.rank, np.float32)
        if comm.rank == 0:
            comm.recv(x, 1, async_op=True) if not is_batch else comm.batch_send_recv(
                recvs=[(x, 1)], async_op=True
            )
            return comm.broadcast_named({"x": x})
        threading.Timer(0.2, comm.send, (x, 0)).start()
        return set(comm.broadcast_named(None)["x"])

    assert comm_threads(2, body) == [None, {1}]


def test_ctrl_c_in_on_bucket_aborts_and_a_failure_keeps_no_bucket():
    kept = []

    def fail(kind, pairs):
        kept.append(weakref.ref(pairs[0][1]))
        raise kind

    def body(comm):
        for kind in (KeyError, KeyboardInterrupt):
            try:
                on_bucket = functools.partial(fail, kind)
                comm.broadcast_named(None if comm.rank else GOOD, on_bucket=on_bucket)
            except BaseException as error:
                outcome = type(error)
            assert not comm.rank or kept[-1]() is None
        return outcome

    gc.disable()
    try:
        assert comm_threads(2, body) == [hccl4py.HcclError, KeyboardInterrupt]
    finally:
        gc.enable()


def test_a_bucket_is_handed_over_while_the_next_is_on_its_way():
    """The root makes item 3 only once it has begun to send item 1."""
    made, handed = [threading.Event() for _ in range(5)], []

    def items():
        for index, event in enumerate(made):
            event.set()
            yield str(index), np.ones(100)

    def note(pairs):
        handed.append(made[min(int(pairs[0][0]) + 3, 4)].wait(60))

    comm_threads(
        2,
        lambda comm: comm.broadcast_named(
            None if comm.rank else items(), on_bucket=note, bucket_bytes=1000
        ),
    )
    assert handed == [True] * 5


def growth_in_mib():
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

    with hccl4py.init() as comm:
        weight, total = torch.ones(1 << 19), []
        before = peak()
        comm.broadcast_named(
            None if comm.rank else ((str(index), weight) for index in range(160)),
            on_bucket=lambda pairs: total.extend(x[-1].item() for _, x in pairs),
            bucket_bytes=16 << 20,
        )
        return sum(total), peak() - before


def test_with_on_bucket_no_rank_keeps_more_than_two_buckets():
    (_, on_root), (total, on_other) = results(2, growth_in_mib)
    assert total == 160
    assert max(on_root, on_other) < 3 * 16


def failures(make_items, on_bucket=None, **options):
    """Return each rank's error. The communicator must still work afterwards."""

    def body(comm):
        items = None if comm.rank else make_items()
        own = on_bucket if comm.rank == 2 else None
        try:
            comm.broadcast_named(items, on_bucket=own, bucket_bytes=100, **options)
        except Exception as error:
            assert comm.all_reduce(1) == 3
            return type(error), str(error)

    return comm_threads(3, body)


GOOD = [(str(index), np.ones(10)) for index in range(4)]


def freed():
    (x := torch.ones(1 << 20)).untyped_storage().resize_(0)
    return x


def broken():
    yield from GOOD
    raise KeyError("a shard")


@pytest.mark.parametrize(
    ("make_items", "kind", "phrase"),
    [
        (lambda: None, TypeError, "items must be the named arrays on the root"),
        (lambda: [np.ones(3)], TypeError, "must be a pair of a str and an array"),
        (lambda: {1: np.ones(3)}, TypeError, "must be a pair of a str and an array"),
        (lambda: iter([*GOOD, ("x", 1.5)]), TypeError, "'x' is a float"),
        (lambda: {"x": np.array(["a"], object)}, TypeError, "'x' has the type object"),
        (lambda: {"x": np.ones(1, ">f4")}, TypeError, "'x' has the type >f4"),
        (lambda: {"x": torch.ones(2).to_sparse()}, TypeError, "'x' is a sparse"),
        (lambda: {"x": torch.ones(2, device="meta")}, ValueError, "'x' is on another device"),
        (lambda: {"x": freed()}, ValueError, "'x' has no memory"),
        (lambda: {"x": np.ma.ones(1)}, TypeError, "'x' is a masked array"),
        (torch.nn.ReLU, TypeError, "for a model, pass state_dict()"),
        (lambda: GOOD * 2, ValueError, "two items are named '0'"),
        (lambda: iter([("x", torch.ones(1).expand(1 << 50))]), MemoryError, "are available"),
    ],
)
def test_a_bad_item_is_an_error_on_every_rank(make_items, kind, phrase):
    found = failures(make_items)
    assert [(own, phrase in text) for own, text in found] == [(kind, True)] * 3, found
    assert found[1][1].startswith("broadcast_named failed on rank 0")


def test_an_on_bucket_that_would_never_run_is_refused():
    async def load(pairs):
        pass

    for function in (load, lambda pairs: (yield)):
        assert [kind for kind, _ in failures(lambda: GOOD, function)] == [TypeError] * 3


def test_a_model_that_a_receiver_cannot_hold_is_refused_before_any_of_it_is_sent():
    handed = []
    found = failures(lambda: [*GOOD, ("x", torch.ones(1).expand(1 << 50))], handed.append)
    assert found[0][1].startswith("broadcast_named failed on rank 1: MemoryError")
    assert ([kind for kind, _ in found], handed) == ([MemoryError] * 3, [])


def test_so_is_an_exception_of_the_generator_or_of_on_bucket():
    told = RuntimeError, "broadcast_named failed on rank 0: KeyError: 'a shard'"
    assert failures(broken) == [(KeyError, "'a shard'"), told, told]
    for name in ("0", "3"):
        told = RuntimeError, f"broadcast_named failed on rank 2: KeyError: '{name}'"
        found = failures(lambda: GOOD, lambda pairs, name=name: pairs[0][0] == name and {}[name])
        assert found == [told, told, (KeyError, f"'{name}'")]


@pytest.mark.parametrize(
    ("rows", "kind"),
    [
        ("{", ValueError),
        (7, ValueError),
        ([["x", "numpy", "O", [1], None]], ValueError),
        ([["x", "cuda", "float32", [1], None]], ValueError),
        ([["x", "cpu", "float32", [-1], None]], ValueError),
        ([["x", "cpu", "float32", [1.5], None]], ValueError),
        ([["x", "cpu", "float32", [1], "absent"]], ValueError),
        ([["x", "cpu", "float32", [1], None]] * 2, ValueError),
        ([["x", "cpu", "float32", [1 << 40, 1 << 40], None]], MemoryError),
    ],
)
def test_and_a_description_that_is_malformed_or_asks_for_too_much(rows, kind, monkeypatch):
    text = rows.encode() if isinstance(rows, str) else json.dumps([rows, 0]).encode()
    monkeypatch.setattr(description, "encode", lambda *_: text)
    phrase = "malformed" if kind is ValueError else "are available"
    assert [(own, phrase in words) for own, words in failures(lambda: GOOD)] == [(kind, True)] * 3


def test_the_root_keeps_none_of_its_items():
    def body(comm):
        x = torch.ones(1 << 20)
        comm.broadcast_named(None if comm.rank else {"x": x}, bucket_bytes=100)
        x.untyped_storage().resize_(0)
        return weakref.ref(x)

    assert [each() for each in comm_threads(2, body)] == [None, None]
