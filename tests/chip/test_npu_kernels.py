"""torch's operators on NPU tensors in rehearsal, and the races between them."""

import functools
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hccl4py
from npu_jobs import on_npu


@on_npu
def test_views_scalars_indices_and_outputs():
    def program(device):
        x = torch.arange(24.0).view(4, 6).to(device)
        x[1:, ::2].mul_(torch.tensor(3.0)).add_(x[0, :3])
        x.T[torch.tensor([0, 5])] = -1
        grown = torch.empty(0, device=device)
        torch.cat([x, x.T.reshape(4, 6)], out=grown)
        values, places = torch.empty(0, device=device), torch.empty(0, dtype=int, device=device)
        torch.max(x, 1, out=(values, places))
        torch._foreach_add_([x[0], x[1]], [x[2], x[3]], alpha=2)
        z = torch.complex(x, x + 1)
        found = x, grown, values, places, x[x > 30], x[:0] + 1, z.conj() * z, z.conj().imag + 1
        assert {each.device.type for each in found} == {device}
        return [each.cpu() for each in found]

    torch.testing.assert_close(program("npu"), program("cpu"), rtol=0, atol=0)


@on_npu
def test_an_operand_that_overlaps_the_result_is_read_first():
    def check(update):
        x, expected = torch.arange(16.0).view(4, 4).npu(), torch.arange(16.0).view(4, 4)
        update(x, x), update(expected, expected.clone())
        assert x.cpu().equal(expected)

    check(lambda x, same: x.add_(same.T))
    check(lambda x, same: x.sub_(same[1]))
    check(lambda x, same: x.mul_(same))
    check(lambda x, same: x[:, 1:].copy_(same[:, :-1]))
    check(lambda x, same: x.index_put_((torch.tensor([3, 0, 1, 2]),), same))
    x = torch.arange(4.0).npu()
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:] = x[:-1]


@on_npu
def test_the_devices_strides_and_types_of_results():
    x = torch.arange(6.0).view(2, 3)
    own = x.npu()
    assert own.T.clone().stride() == (1, 3)
    assert torch.ones_like(own, device="cpu").equal(torch.ones(2, 3))
    moved = own.T.to("npu:1", torch.float16) + torch.ones_like(own.T, device="npu:1")
    assert (moved.device.index, moved.tolist()) == (1, (x.T + 1).tolist())
    packed = nn.utils.rnn.pack_padded_sequence(own, [3, 1], batch_first=True)
    assert (packed.data.tolist(), packed.batch_sizes.is_cpu) == ([0, 3, 1, 2], True)
    assert torch.tensor([2**60 + 2, -7]).npu().div_(2).tolist() == [2**59 + 1, -3]
    pooled = nn.functional.avg_pool3d(own.half().view(1, 1, 2, 3), (1, 2, 3))
    assert (pooled.dtype, pooled.item()) == (torch.float16, 2.5)


@on_npu
def test_training_follows_the_cpu():
    def train(device):
        torch.manual_seed(1)
        layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(36, 3)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for x, y in zip(torch.randn(3, 5, 2, 8, 8), torch.randint(3, (3, 5)), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        return model.cpu().state_dict()

    torch.testing.assert_close(train("npu"), train("cpu"))


@on_npu
def test_only_the_npus_autocast_applies():
    x = torch.ones(2, 2, device="npu")
    with torch.autocast("cpu"):
        assert (x @ x).dtype == torch.float32
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16
    with torch.autocast("npu", torch.float16):
        assert (x @ x).dtype == torch.float16


@on_npu
def test_random_numbers_follow_the_npus_generator():
    host_state, state = torch.get_rng_state(), torch.npu.get_rng_state()
    first, second = torch.rand(99, device="npu"), torch.rand(99, device="npu")
    torch.npu.set_rng_state(state)
    assert torch.rand(99, device="npu").equal(first)
    assert not second.equal(first)
    x = torch.ones(999, device="npu", requires_grad=True)
    y = checkpoint(lambda x: nn.functional.dropout(x).square(), x, use_reentrant=False)
    y.sum().backward()
    assert 400 < y.count_nonzero() < 600
    assert x.grad.equal(2 * y)
    assert torch.randperm(9, device="npu").sort().values.tolist() == [*range(9)]
    assert torch.get_rng_state().equal(host_state)


@on_npu
def test_the_hosts_random_numbers_do_not_depend_on_another_threads_kernels():
    expected = [torch.rand(1) for _ in range(10000)]
    torch.manual_seed(0)
    thread = threading.Thread(target=lambda: [torch.randn(1 << 20, device="npu") for _ in range(9)])
    thread.start()
    found = [torch.rand(1) for _ in expected]
    thread.join()
    assert found == expected


@on_npu
def test_what_a_chip_refuses():
    x = torch.ones(2, 2, device="npu")
    with pytest.raises(RuntimeError, match=r"same device.*other of aten::add is on cpu"):
        x + torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2, device="npu:1")
    with pytest.raises(RuntimeError, match="indices of aten::embedding is on cpu"):
        nn.functional.embedding(torch.tensor([0]), x)
    wide = torch.ones(2, 2, dtype=torch.float64, device="npu")
    assert (wide + wide).exp().dtype == torch.float64
    with pytest.raises(RuntimeError, match="does not take float64"):
        wide @ wide


@on_npu
def test_a_tensor_whose_storage_was_freed_is_refused():
    x = torch.ones(1000, device="npu")
    for size in (512, 0):
        x.untyped_storage().resize_(size)
        with pytest.raises(RuntimeError, match=f"needs 4000 bytes, .* resized to {size}"):
            x + 1


@on_npu
def test_an_operator_with_no_cpu_form_raises_until_the_program_supplies_one():
    x = torch.tensor([-1.0, 2.0])
    with pytest.raises(NotImplementedError, match="npu::npu_fast_gelu has no CPU form"):
        torch.ops.npu.npu_fast_gelu(x.npu())

    @hccl4py.npu_kernel("npu::npu_fast_gelu")
    def fast_gelu(x):
        assert x.is_cpu
        return x * (1.702 * x).sigmoid()

    assert torch.ops.npu.npu_fast_gelu(x.npu()).cpu().equal(fast_gelu(x))
    with pytest.raises(ValueError, match="must be a name such as"):
        hccl4py.npu_kernel("npu_fast_gelu")


@on_npu
def test_results_are_freed_at_once_and_new_memory_holds_no_zeros():
    before = torch.npu.memory_allocated()
    x = torch.empty(1 << 24, device="npu")
    assert x.isnan().all()
    del x
    assert torch.npu.memory_allocated() == before


def on_side(function):
    with torch.npu.stream(side := torch.npu.Stream()):
        function()
    return side


def is_race(function):
    try:
        function()
    except RuntimeError as error:
        assert "race" in str(error), error  # noqa: PT017
        return True
    return False


@on_npu
def test_a_race_names_both_operations_and_the_second_is_not_made():
    x = torch.zeros(8, device="npu")
    torch.npu.synchronize()
    side = on_side(lambda: x.add_(1))
    time.sleep(0.1)
    pattern = r"race: aten::mul_ on stream \d+ writes self, .* aten::add_ on stream \d+ writes"
    with pytest.raises(RuntimeError, match=pattern):
        x.mul_(5)
    side.synchronize()
    assert x.tolist() == [1] * 8


@on_npu
def test_each_way_to_order_two_streams():
    main = torch.npu.current_stream()

    def through_a_third(side):
        (third := torch.npu.Stream()).wait_stream(side)
        main.wait_stream(third)

    def poll(side, event):
        event.record(side)
        while not event.query():
            torch.ones(1, device="npu")

    def need_a_shape(side):
        with torch.npu.stream(side):
            torch.ones(1, device="npu").nonzero()

    for order in (
        *(main.wait_stream, torch.npu.Stream.synchronize, through_a_third, need_a_shape),
        lambda side: poll(side, torch.npu.Event()),
        lambda side: poll(side, torch.Event("npu")),
        lambda side: main.wait_event(side.record_event()),
        lambda side: side.record_event().synchronize(),
        lambda side: torch.npu.synchronize(),
    ):
        x = torch.zeros(8, device="npu")
        torch.npu.synchronize()
        side = on_side(x.neg_)
        assert all(map(is_race, (x.sum, x.cpu, x[3].item)))
        order(side)
        assert not is_race(x.sum)


@on_npu
def test_an_event_covers_only_what_came_before_it():
    x, y = torch.zeros(2, 8, device="npu")
    torch.npu.synchronize()
    with torch.npu.stream(side := torch.npu.Stream()):
        x.neg_()
        event = side.record_event()
        y.neg_()
    event.wait()
    assert (is_race(x.sum), is_race(y.sum)) == (False, True)


@on_npu
def test_views_race_exactly_where_they_share_an_element():
    def random_view(x):
        for axis, (start, length, step) in enumerate(torch.randint(1, 5, (3, 3)).tolist()):
            x = x.movedim(axis, 0)[start - 1 : start + length : step].movedim(0, axis)
        return x.permute(torch.randperm(3).tolist())

    memory, counts = torch.zeros(5, 6, 7, device="npu"), [0, 0]
    for _ in range(300):
        first, second = (random_view(torch.arange(210).view(5, 6, 7)) for _ in range(2))
        a, b = (memory.as_strided(v.shape, v.stride(), v.storage_offset()) for v in (first, second))
        is_shared = bool(torch.isin(first.flatten(), second.flatten()).any())
        torch.npu.synchronize()
        on_side(a.sum)
        assert not is_race(b.sum)
        assert is_race(b.neg_) == is_shared
        counts[is_shared] += 1
    assert min(counts) > 30


@on_npu
def test_the_running_statistics_of_batch_norm_count_as_written():
    norm, x = nn.BatchNorm1d(3).npu(), torch.ones(4, 3, device="npu")
    torch.npu.synchronize()
    on_side(lambda: norm.eval()(x))
    assert not is_race(norm.running_mean.sum)
    torch.npu.synchronize()
    on_side(lambda: norm.train()(x))
    assert is_race(norm.running_mean.sum)


@on_npu
def test_freed_memory_needs_record_stream():
    def reuse(is_recorded):
        torch.npu.synchronize()
        torch.npu.empty_cache()
        x, y = torch.ones(999, device="npu"), torch.ones(999, device="npu")
        torch.npu.synchronize()
        side = on_side(functools.partial(torch.add, x, y))
        y.record_stream(side)
        if is_recorded:
            x.record_stream(side)
        del x, y
        return [torch.ones(999, device="npu") for _ in range(4)]

    assert not is_race(lambda: reuse(True))
    assert is_race(lambda: reuse(False))


@on_npu
def test_the_allocators_polls_let_it_reuse_memory_but_hide_no_read():
    side, addresses = torch.npu.Stream(), set()
    with torch.npu.stream(side):
        forgotten = torch.ones(9, device="npu")
    for _ in range(200):
        x = torch.empty(999, device="npu").fill_(1)
        x.sum()
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            x.neg_()
        x.record_stream(side)
        addresses.add(x.data_ptr())
    assert len(addresses) < 20
    assert is_race(forgotten.sum)
    assert is_race(forgotten.neg_)
    index, value = torch.tensor([0]).npu(), torch.ones(1, device="npu")
    assert is_race(lambda: forgotten.index_put_((index,), value, accumulate=True))
    assert is_race(lambda: forgotten.put_(index, value, accumulate=True))
    assert is_race(lambda: forgotten.scatter_(0, index, 1.0, reduce="add"))
    assert is_race(lambda: nn.functional.rrelu_(forgotten, training=True))
    assert not is_race(lambda: forgotten.index_put_((index,), value))
