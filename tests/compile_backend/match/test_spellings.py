"""Ways to write the built-in ops, which must fuse, and lookalikes, which must not."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from tests.helpers import ALWAYS, fused

LINEAR = [(2, 19, 40), (24, 40), (24,), (2, 19, 24)]
QKV = [(2, 4, 19, 16)] * 3
NORM = [(2, 5, 33), (33,), (33,)]
EINSUM = [(2, 19, 4, 16)] * 3


def gelu_new(h):
    return 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))


def gelu_fast(h):
    return h * 0.5 * (1.0 + torch.tanh(0.79788456 * h * (1 + 0.044715 * h * h)))


def causal(scores, fill=-math.inf):
    return scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), fill)


def alibi_attention(q, k, v, slopes, mask):
    scores = slopes.baddbmm(q.flatten(0, 1), k.flatten(0, 1).mT, beta=0.5, alpha=0.25)
    weights = (scores.view(*q.shape[:-1], -1) + mask).softmax(-1)
    return weights.flatten(0, 1).bmm(v.flatten(0, 1))


def repeated(x):
    return x[:, :2].repeat_interleave(2, 1)


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def unit(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)


def packed_attention(x):
    q, k, v = x.unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def bmm_attention(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(torch.bmm(q * 0.25, k.transpose(1, 2)).softmax(2), v)


# name: (op, function, shapes). The op must take all the arithmetic that is there.
WHOLE = {
    "module form": ("linear", lambda x, w, b, r: r + F.gelu(F.linear(x, w, b)), LINEAR),
    "operators": ("linear", lambda x, w, b, r: (b + x @ w.T).clamp(min=0) + r, LINEAR),
    "bias last": ("linear", lambda x, w, b, r: r + x @ w.T + b, LINEAR),
    "einsum": ("linear", lambda x, w, b, r: torch.einsum("bik,nk->bin", x, w) + b, LINEAR),
    "by input": ("linear", lambda x, w: F.silu(x @ w), [(19, 40), (40, 24)]),
    "vector": ("linear", lambda x, w, b, r: F.linear(x[0, 0], w, b).relu(), LINEAR),
    "strided": ("linear", lambda x, w, b, r: F.linear(x.transpose(0, 1), w, b), LINEAR),
    "tanh gelu": ("linear", lambda x, w, b, r: F.gelu(F.linear(x, w), approximate="tanh"), LINEAR),
    "gelu_new": ("linear", lambda x, w, b, r: gelu_new(F.linear(x, w, b)), LINEAR),
    "gelu_fast": ("linear", lambda x, w, b, r: gelu_fast(F.linear(x, w, b)), LINEAR),
    "erf gelu": (
        "linear",
        lambda x, w, b, r: (h := x @ w.T) * (torch.erf(h / 2**0.5) + 1) / 2,
        LINEAR,
    ),
    "swish": ("linear", lambda x, w, b, r: torch.sigmoid(h := x @ w.T) * h, LINEAR),
    "swiglu": (
        "gated_linear",
        lambda x, g, u: (x @ u.T) * F.silu(x @ g.T),
        [LINEAR[0], (24, 40), (24, 40)],
    ),
    "geglu": (
        "gated_linear",
        lambda x, g, u, b, c: gelu_new(F.linear(x, g, b)) * F.linear(x, u, c),
        [LINEAR[0], (24, 40), (24, 40), (24,), (24,)],
    ),
    "qkv": (
        "qkv_linear",
        lambda x, q, k, v, b: (F.linear(x, q, b), F.linear(x, k), F.linear(x, v)),
        [LINEAR[0], (24, 40), (8, 40), (8, 40), (24,)],
    ),
    "sdpa": (
        "attention",
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        QKV,
    ),
    "sdpa bias": (
        "attention",
        lambda *qkvb: F.scaled_dot_product_attention(*qkvb),
        [*QKV, (19, 19)],
    ),
    "sdpa packed": ("attention", packed_attention, [(2, 19, 192)]),
    "sdpa gqa": (
        "attention",
        lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True),
        QKV,
    ),
    "repeated heads": (
        "attention",
        lambda q, k, v: (q @ repeated(k).mT).softmax(-1) @ repeated(v),
        QKV,
    ),
    "scaled queries": (
        "attention",
        lambda q, k, v: causal(q / 4 @ k.mT, -1e4).softmax(-1) @ v,
        QKV,
    ),
    "dynamic scale": (
        "attention",
        lambda q, k, v: (q @ k.mT / math.sqrt(q.size(-1))).softmax(3) @ v,
        QKV,
    ),
    "soft cap": (
        "attention",
        lambda q, k, v, b: ((q @ k.mT / 20).tanh() * 5 + b).softmax(-1) @ v,
        [*QKV, (4, 19, 19)],
    ),
    "upcast": ("attention", lambda q, k, v: wide(q @ k.mT * 0.2).softmax(-1).to(v.dtype) @ v, QKV),
    "two biases": (
        "attention",
        lambda q, k, v, b, m: (q @ k.mT / 4 + b + m).softmax(-1) @ v,
        [*QKV, (4, 19, 19), (2, 1, 1, 19)],
    ),
    "alibi": ("attention", alibi_attention, [*QKV, (8, 1, 19), (2, 1, 19, 19)]),
    "baddbmm that ignores its addend": (
        "attention",
        lambda q, k, v, b: (b / 0).baddbmm(q, k.mT, beta=0, alpha=0.25).softmax(-1) @ v,
        [*[(4, 19, 16)] * 3, (4, 19, 19)],
    ),
    "bmm": ("attention", bmm_attention, QKV),
    "one head": (
        "attention",
        lambda q, k, v: (q @ k.T).softmax(1) @ v,
        [(19, 16), (30, 16), (30, 8)],
    ),
    "one query": ("attention", lambda q, k, v: (q[:, :, :1] @ k.mT).softmax(-1) @ v, QKV),
    "einsum heads": (
        "attention",
        lambda q, k, v: torch.einsum(
            "bhij,bjhd->bihd", (torch.einsum("bihd,bjhd->bhij", q, k) / 4).softmax(-1), v
        ),
        EINSUM,
    ),
    "llama norm": ("rms_norm", lambda x, w, b: w * unit(wide(x)).to(x.dtype), NORM),
    "gemma norm": ("rms_norm", lambda x, w, b: (unit(wide(x)) * wide(w)).to(x.dtype), NORM),
    "F.rms_norm": ("rms_norm", lambda x, w, b: F.rms_norm(x, x.shape[-1:], w, 0.125), NORM),
    "residual norm": (
        "add_rms_norm",
        lambda x, r: (s := x + r, unit(wide(s)).to(x.dtype)),
        [NORM[0]] * 2,
    ),
    "F.layer_norm": ("layer_norm", lambda x, w, b: F.layer_norm(x, (33,), w, b, 1e-12), NORM),
    "layer norm by hand": ("layer_norm", lambda x, w, b: w * unit(centred(x), 1e-3) + b, NORM),
    "post norm": ("add_layer_norm", lambda x, r: F.layer_norm(x + r, (33,)), [NORM[0]] * 2),
    "glu": ("glu", lambda x: F.silu(x[..., :20]) * x[..., 20:], [(2, 19, 40)]),
    "rope": (
        "rope",
        lambda x, c, s: x * c + halves(x) * s,
        [QKV[0], (2, 1, 19, 16), (2, 1, 19, 16)],
    ),
    "rope interleaved": (
        "rope",
        lambda x, c, s: s * neighbours(x) + c * x,
        [QKV[0], (19, 16), (19, 16)],
    ),
    "scan": ("reverse_cumsum", lambda x: torch.cumsum(x.flip(-2), 1).flip([1]), [NORM[0]]),
    "scan transposed": ("reverse_cumsum", lambda x: x.T.flip(0).cumsum(0).flip(0), [(9, 9)]),
}
VIEWS = {
    "view",
    "reshape",
    "permute",
    "expand",
    "slice",
    "select",
    "squeeze",
    "unsqueeze",
    "clone",
    "alias",
}


BEFORE_THE_CALL = {"two biases": {"add"}, "alibi": {"add", "mul"}}


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.parametrize("variant", ["float32", "bfloat16", "dynamic"])
def test_spelling_fuses_whole(name, variant):
    op, function, shapes = WHOLE[name]
    dtype = torch.bfloat16 if variant == "bfloat16" else torch.float32
    left = []

    def floats_left(graph):
        for node in graph.nodes:
            value, target = node.meta.get("val"), str(node.target).split(".")
            if target[0] == "aten" and target[1] not in VIEWS and torch.is_tensor(value):
                left.extend([target[1]] * (value.is_floating_point() and value.ndim > 0))

    options = ALWAYS | {"joint_custom_post_pass": floats_left}
    args = [randn(shape).to(dtype) for shape in shapes]
    report = fused(function, *args, options=options, dynamic=variant == "dynamic")
    assert report.counts() == {f"mylib::{op}": 1}, report
    assert set(left) == BEFORE_THE_CALL.get(name, set())


def changed_midway(x, w, b):
    variance = x.pow(2).mean(-1, keepdim=True)
    x.view(-1).mul_(2)
    return x * torch.rsqrt(variance + 1e-6) * w


SQUARE = [(16, 16), (16,), (16,)]
NOTHING = "No registered op was found."
# name: (function, shapes, words in the report)
LOOKALIKES = {
    "alpha": (lambda x, w, b: torch.addmm(w, x, x, alpha=0.5), SQUARE, "no op has a pattern"),
    "scan of another axis": (
        lambda x, w, b: x.flip(0).cumsum(1).flip(0),
        SQUARE,
        "nearly matched: takes the cumsum over",
    ),
    "scan of two axes": (
        lambda x, w, b: x.flip(0, 1).cumsum(0).flip(0),
        SQUARE,
        "nearly matched: takes the flip over",
    ),
    "scan seen midway": (
        lambda x, w, b: ((s := x.flip(0).cumsum(0)).flip(0), s),
        SQUARE,
        "cumsum is also returned",
    ),
    "scan of integers": (lambda x, w, b: x.long().flip(0).cumsum(0).flip(0), SQUARE, "not int64"),
    "norm of axis 0": (
        lambda x, w, b: x * torch.rsqrt((x * x).mean(0, True) + 1e-6),
        SQUARE,
        "mean over axis 0",
    ),
    "norm without keepdim": (
        lambda x, w, b: x * torch.rsqrt((x * x).mean(-1) + 1e-6),
        SQUARE,
        NOTHING,
    ),
    "norm of a changed input": (changed_midway, SQUARE, NOTHING),
    "softmax over queries": (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, QKV, "not over the keys"),
    "weights returned": (
        lambda q, k, v: ((p := (q @ k.mT).softmax(-1)) @ v, p),
        QKV,
        "is also returned",
    ),
    "rope with a wrong sign": (lambda x, w, b: x * w - halves(x) * b, SQUARE, "multiplies by -1"),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalike_is_left_alone(name):
    function, shapes, words = LOOKALIKES[name]
    report = fused(function, *map(randn, shapes))
    assert not report.counts()
    assert words in str(report)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda h, r: torch.add(r, h, alpha=0.5),
        lambda h, r: r - h,
        lambda h, r: h + r[:, :1],
        lambda h, r: h + h,
        lambda h, r: (h.relu(), h),
        lambda h, r: h * torch.sigmoid(1.702 * h),
        lambda h, r: 0.5 * h * (1 + torch.erf(0.7 * h)),
        lambda h, r: (h + r).relu() + r[0, 0],
        lambda h, r: h.relu() + r[0, 0],
    ],
)
def test_linear_takes_only_its_own_epilogue(epilogue):
    report = fused(lambda x, w, b, r: epilogue(F.linear(x, w, b), r), *map(randn, LINEAR))
    assert report.counts() == {"mylib::linear": 1}


def test_a_deliberate_rounding_is_kept():
    def function(x, w):
        return (x @ w.T).bfloat16().to(x.dtype).relu()

    assert fused(function, *(randn(shape).round() * 9 for shape in LINEAR[:2])).counts()


def test_two_products_share_one_sum():
    report = fused(lambda x, y, w: x @ w.T + y @ w.T, randn(19, 40), randn(19, 40), randn(24, 40))
    assert report.counts() == {"mylib::linear": 2}


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_weights(rows, dtype):
    """The forms to which torchao's weight-only tensors unwrap."""

    def per_channel(x, q, scale, zero, b):
        out = x.view(-1, 64) @ q.t().to(x.dtype) * scale[:, 0].to(x.dtype)
        return F.gelu(out.view(1, -1, 24) + b)

    def per_group(x, q, scale, zero, b):
        decoded = (q.view(24, 2, 32).to(x.dtype) - zero.view(24, 2, 1).to(x.dtype)) * scale.view(
            24, 2, 1
        )
        return F.linear(x, decoded.view(24, 64).to(x.dtype), b)

    q, zero = (torch.randint(-60, 60, (24, n), dtype=torch.int8) for n in (64, 2))
    for function in (per_channel, per_group):
        report = fused(
            function, randn(1, rows, 64).to(dtype), q, randn(24, 2) / 99, zero, randn(24).to(dtype)
        )
        assert report.counts() == {"mylib::int8_linear": 1}


def test_int8_layers_that_share_an_input_get_no_float_copy():
    def layer(x, q, scale):
        return x @ q.t().to(x.dtype) * scale

    def decoded(x, q, scale):
        return F.linear(x, q.to(x.dtype) * scale[:, None])

    def block(linear, x, q, scale):
        a, b, c = (linear(x, q[i], scale[i]) for i in range(3))
        x = a * b * c
        return F.silu(linear(x, q[3], scale[3])) * linear(x, q[4], scale[4])

    q = torch.randint(-60, 60, (5, 64, 64), dtype=torch.int8)
    for linear in (layer, decoded):
        report = fused(partial(block, linear), randn(19, 64), q, randn(5, 64) / 99)
        assert report.counts() == {"mylib::qkv_linear": 1, "mylib::gated_linear": 1}


def test_a_residual_with_more_unit_axes_is_fused():
    def function(x, w, r):
        return F.linear(x, w).view(1, 1, 24) + r

    report = fused(function, randn(1, 40), randn(24, 40), randn(1, 1, 24))
    assert [d.nodes[-1] for d in report.decisions if d.status == "fused"] == ["add"]
