"""The CPU forms of torch_npu's own operators, against torch's operators and autograd in float64."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

from npu_jobs import on_npu

npu = torch.ops.npu


def check(on_chip, formula, *inputs, dtype=torch.float32):
    """Compare the results, and the gradients of the inputs that are floats."""

    def run(function, device, kind):
        own = [
            x.to(dtype).to(device, kind, copy=True).requires_grad_()
            if x.is_floating_point()
            else x.to(device)
            for x in inputs
        ]
        y = function(*own)
        assert y.dtype == kind
        weights = torch.linspace(-1, 2, y.numel()).view(y.shape).to(dtype).to(device, kind)
        gradients = torch.autograd.grad(y, [x for x in own if x.requires_grad], weights)
        return [each.detach().cpu().double() for each in (y, *gradients)]

    tolerance = 2e-5 if dtype == torch.float32 else 4e-2
    torch.testing.assert_close(
        run(on_chip, "npu", dtype),
        run(formula, "cpu", torch.float64),
        rtol=tolerance,
        atol=tolerance,
    )


def attention(query, key, value, visible=None, scale=0.3):
    return functional.scaled_dot_product_attention(
        query, key, value, visible, scale=scale, enable_gqa=True
    )


def heads(rows=5, columns=7, key_heads=2):
    return torch.randn(3, 4, rows, 8), *torch.randn(2, 3, key_heads, columns, 8)


def compressed_mask():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()


LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@on_npu
def test_attention_in_each_layout(layout):
    laid, hidden = LAYOUTS[layout], torch.rand(3, 1, 5, 7) < 0.3
    hidden[..., 0] = False
    for dtype, key_heads in itertools.product((torch.float32, torch.bfloat16), (4, 2, 1)):
        check(
            lambda *qkv: npu.npu_fusion_attention(
                *map(laid, qkv), 4, layout, atten_mask=hidden.npu(), scale=0.3
            )[0],
            lambda *qkv: laid(attention(*qkv, ~hidden)),
            *heads(key_heads=key_heads),
            dtype=dtype,
        )


@pytest.mark.parametrize(
    ("mode", "above", "below"),
    [(2, 0, -5), (3, 2, -5), (4, 3, 0)],
    ids=["causal from the top", "causal from the bottom", "band"],
)
@on_npu
def test_the_sparse_modes_of_attention(mode, above, below):
    visible = torch.ones(5, 7, dtype=torch.bool).tril(above).triu(below)
    options = {"sparse_mode": mode, "pre_tockens": 2, "next_tockens": 1, "scale": 0.3}
    check(
        lambda *qkv: npu.npu_fusion_attention(
            *qkv, 4, "BNSD", atten_mask=compressed_mask(), **options
        )[0],
        lambda *qkv: attention(*qkv, visible),
        *heads(),
    )


@on_npu
def test_attention_adds_its_bias_before_it_scales():
    bias = torch.randn(3, 4, 5, 7)
    check(
        lambda *qkv: npu.npu_fusion_attention(*qkv, 4, "BNSD", pse=bias.npu(), scale=0.3)[0],
        lambda *qkv: attention(*qkv, 0.3 * bias.double()),
        *heads(),
    )


@on_npu
def test_attention_over_packed_sequences():
    def each_alone(*qkv):
        parts = zip(*(x.transpose(0, 1).split([2, 0, 5, 3], 1) for x in qkv), strict=True)
        causal = [attention(*p, torch.ones(*[p[0].shape[1]] * 2).tril().bool()) for p in parts]
        return torch.cat(causal, 1).transpose(0, 1)

    ends = {"actual_seq_qlen": [2, 2, 7, 10], "actual_seq_kvlen": [2, 2, 7, 10]}
    check(
        lambda *qkv: npu.npu_fusion_attention(
            *qkv, 4, "TND", atten_mask=compressed_mask(), sparse_mode=3, scale=0.3, **ends
        )[0],
        each_alone,
        torch.randn(10, 4, 8),
        *torch.randn(2, 10, 2, 8),
    )


@on_npu
def test_the_statistics_of_attention_merge_as_ring_attention_needs():
    query, key, value = heads(columns=6, key_heads=4)
    outs, maxima, sums, *_ = zip(
        *(
            npu.npu_fusion_attention(query.npu(), k.npu(), v.npu(), 4, "BNSD", scale=0.3)
            for k, v in zip(key.chunk(2, 2), value.chunk(2, 2), strict=True)
        ),
        strict=True,
    )
    shares = (torch.stack(maxima) + torch.stack(sums).log()).softmax(0)
    assert shares.shape == (2, 3, 4, 5, 8)
    merged = (torch.stack(outs) * shares).sum(0)
    torch.testing.assert_close(merged.cpu(), attention(query, key, value))


@on_npu
def test_the_gradient_of_attention_drops_what_the_result_dropped():
    query, key, _ = (x.npu() for x in heads(rows=64, columns=8, key_heads=4))
    value = torch.eye(8).expand(3, 4, 8, 8).npu().requires_grad_()
    weights = npu.npu_fusion_attention(query, key, value, 4, "BNSD", keep_prob=0.75)[0]
    is_kept = weights != 0
    assert 0.72 < is_kept.float().mean() < 0.78
    torch.testing.assert_close(weights, (query @ key.mT).softmax(-1) * is_kept / 0.75)
    weights.backward(grad := torch.randn_like(weights))
    torch.testing.assert_close(value.grad, weights.detach().mT @ grad)


@on_npu
def test_torchs_attention_which_torch_npu_turns_into_its_own():
    visible = torch.ones(6, 6).tril(2).bool()
    for options in ({}, {"is_causal": True}, {"attn_mask": visible}):

        def attend(query, *others, options=options):
            moved = {k: v.to(query.device) if k == "attn_mask" else v for k, v in options.items()}
            return functional.scaled_dot_product_attention(query, *others, **moved)

        check(attend, attend, *heads(6, 6, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_npu
def test_the_fused_operators_of_a_language_model(dtype):
    x = torch.randn(2, 3, 4, 8)
    check(
        lambda x, gamma: npu.npu_rms_norm(x, gamma, 0.01)[0],
        lambda x, gamma: functional.rms_norm(x, gamma.shape, gamma, 0.01),
        *(x, torch.randn(8)),
        dtype=dtype,
    )
    check(
        lambda x: npu.npu_swiglu(x, 2),
        lambda x: functional.silu(x[:, :, :2]) * x[:, :, 2:],
        x,
        dtype=dtype,
    )
    check(lambda x: npu.npu_gelu(x), functional.gelu, x, dtype=dtype)
    order, signs = [4, 5, 6, 7, 0, 1, 2, 3], torch.tensor([-1] * 4 + [1] * 4)
    pairs, alternating = [1, 0, 3, 2, 5, 4, 7, 6], torch.tensor([-1, 1] * 4)
    for mode, places, sign in (("half", order, signs), ("interleave", pairs, alternating)):
        check(
            lambda x, cos, sin, mode=mode: npu.npu_rotary_mul(x, cos, sin, mode),
            lambda x, cos, sin, places=places, sign=sign: x * cos + x[..., places] * sign * sin,
            *(x, *torch.randn(2, 1, 3, 1, 8)),
            dtype=dtype,
        )


@on_npu
def test_rms_norm_of_a_sum():
    a, b, gamma = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)
    y, _, total = npu.npu_add_rms_norm(a.npu(), b.npu(), gamma.npu(), 0.01)
    expected = functional.rms_norm(a + b, (8,), gamma, 0.01), a + b
    torch.testing.assert_close((y.cpu(), total.cpu()), expected)


@on_npu
def test_cross_entropy():
    target, weight = torch.tensor([3, 0, -100, 4, 3]), torch.rand(6)
    for reduction in ("mean", "sum", "none"):
        options = {"reduction": reduction, "label_smoothing": 0.1}
        check(
            lambda x, t, o=options: npu.npu_cross_entropy_loss(x, t, weight.npu(), **o)[0],
            lambda x, t, o=options: functional.cross_entropy(x, t, weight.double(), **o).view(-1),
            *(torch.randn(5, 6), target),
        )


@on_npu
def test_a_mixture_of_experts():
    def routed(tokens, probs, choices):
        rows, places = npu.npu_moe_token_permute(tokens, choices.int())
        factors = choices.flatten().sort().values.view(-1, 1) + 1.0
        return npu.npu_moe_token_unpermute(rows * factors, places, probs)

    def one_by_one(tokens, probs, choices):
        return tokens * (probs * (choices + 1)).sum(1, keepdim=True)

    check(routed, one_by_one, torch.randn(9, 4), torch.rand(9, 2), torch.randint(3, (9, 2)))


@on_npu
def test_grouped_matmul():
    x, weight, other = torch.randn(6, 4), torch.randn(3, 4, 5), torch.randn(6, 5)
    expected = torch.cat([x[:2] @ weight[0], x[2:] @ weight[2]])
    for kind, numbers in enumerate(([2, 2, 6], [2, 0, 4])):
        options = {"group_list": torch.tensor(numbers).npu(), "group_list_type": kind}
        (y,) = npu.npu_grouped_matmul(
            [x.npu()], [weight.npu()], split_item=2, group_type=0, **options
        )
        torch.testing.assert_close(y.cpu(), expected)
        (y,) = npu.npu_grouped_matmul(
            [x.npu().T], [other.npu()], split_item=3, group_type=2, **options
        )
        products = x[:2].T @ other[:2], torch.zeros(4, 5), x[2:].T @ other[2:]
        torch.testing.assert_close(y.cpu(), torch.stack(products))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@on_npu
def test_recurrent_layers(kind):
    layer = getattr(nn, kind)(4, 6, num_layers=2)
    names = [name for name, _ in layer.named_parameters()]

    def run(x, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), x)[0]

    check(run, run, torch.randn(5, 3, 4), *(each.detach() for each in layer.parameters()))


@on_npu
def test_the_steps_of_sync_batch_norm_over_two_parts_of_a_batch():
    x, grad, norm = torch.randn(7, 3, 4).requires_grad_(), torch.randn(7, 3, 4), nn.BatchNorm1d(3)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    (y := norm(x)).backward(grad)

    parts, grads = (each.detach().npu().split([2, 5]) for each in (x, grad))
    weight, bias = norm.weight.detach().npu(), norm.bias.detach().npu()
    running, counts = (torch.zeros(3).npu(), torch.ones(3).npu()), torch.tensor([8, 20]).npu()
    own = map(torch.stack, zip(*(torch.batch_norm_stats(p, 1e-5) for p in parts), strict=True))
    whole = torch.batch_norm_gather_stats_with_counts(parts[0], *own, *running, 0.1, 1e-5, counts)
    found_y = torch.cat([torch.batch_norm_elemt(p, weight, bias, *whole, 1e-5) for p in parts])
    steps = [
        torch.batch_norm_backward_reduce(g, p, *whole, weight, True, True, True)
        for g, p in zip(grads, parts, strict=True)
    ]
    total, moment, d_weight, d_bias = map(sum, zip(*steps, strict=True))
    d_x = [
        torch.batch_norm_backward_elemt(g, p, *whole, weight, total, moment, counts)
        for g, p in zip(grads, parts, strict=True)
    ]
    torch.testing.assert_close(
        [each.cpu() for each in (found_y, torch.cat(d_x), d_weight, d_bias, *running)],
        [y, x.grad, norm.weight.grad, norm.bias.grad, norm.running_mean, norm.running_var],
    )


@on_npu
def test_an_argument_that_a_reference_does_not_cover_is_refused():
    query, key, value = (x.npu() for x in heads())
    with pytest.raises(NotImplementedError, match="does not cover this sink"):
        npu.npu_fusion_attention(query, key, value, 4, "BNSD", sink=torch.ones(4).npu())
    with pytest.raises(NotImplementedError, match="does not cover this sparse_mode"):
        npu.npu_fusion_attention(query, key, value, 4, "BNSD", sparse_mode=5)
    with pytest.raises(RuntimeError, match="ends past the last token"):
        npu.npu_fusion_attention(*[key[0]] * 3, 7, "TND", actual_seq_qlen=[9], actual_seq_kvlen=[2])
    with pytest.raises(NotImplementedError, match="does not cover this scale"):
        npu.npu_grouped_matmul([query[0, 0]], [key[0, 0].T], scale=[torch.ones(7).npu()])
