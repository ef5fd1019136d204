"""Rules of the normal form: spellings that they must reach, and near ones that they must not."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, randn

import mylib
from mylib.kernels.kit.formulas import wide
from tests.helpers import ALWAYS, fused, trained

sdpa = F.scaled_dot_product_attention
NORM = [(2, 5, 24), (24,), (24,)]
QKV = [(2, 4, 9, 16)] * 3
NARROW = [*QKV[:2], (2, 4, 9, 8)]
PAIRS = [(2, 4, 9, 16), (9, 8), (9, 8)]
KEEP = torch.arange(9) < torch.arange(9)[:, None]  # the first query sees nothing


def by_variance(x, w, b, dim=-1, correction=0, of=lambda x: x):
    variance = of(x).var(dim, keepdim=True, correction=correction)
    return (x - x.mean(-1, keepdim=True)) / (variance + 1e-5).sqrt() * w + b


def by_both_moments(x, w, b):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + 1e-5) * w + b


def by_einsum(q, k, v):
    weights = torch.einsum("bhid,bhjd->bhij", q / 4, k).softmax(-1)
    return torch.einsum("bhij,bhjd->bhid", weights, v)


def shifted(peak):
    return lambda q, k, v: ((s := q @ k.mT) - peak(s)).softmax(-1) @ v


def zeroed(rows):
    def attention(q, k, v):
        scores = (q @ k.mT).masked_fill(~KEEP, -math.inf)
        return torch.where(rows(scores), 0, scores.softmax(-1)) @ v

    return attention


def neighbours(x):
    return x.unflatten(-1, (-1, 2)).unbind(-1)


def stacked(*parts):
    return torch.stack(parts, -1).flatten(-2)


def on_pairs(combine, members=neighbours, join=stacked):
    return lambda x, c, s: join(*combine(*members(x), c, s))


def rotation(a, b, c, s):
    return a * c - b * s, a * s + b * c


def as_complex(prepare):
    def rope(x, c, s):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * prepare(torch.complex(c, s))).flatten(-2)

    return rope


# name: (op, function, shapes)
REACHED = {
    "var": ("layer_norm", by_variance, NORM),
    "var_mean": ("layer_norm", by_both_moments, NORM),
    "einsum at batch 1": ("attention", by_einsum, [(1, 5, 11, 16)] * 3),
    "einsum of one head": ("attention", by_einsum, [(1, 1, 11, 16)] * 3),
    "einsum of one query": ("attention", by_einsum, [(1, 5, 1, 16), *[(1, 5, 11, 16)] * 2]),
    "keys as values": (
        "attention",
        lambda q, k: (q @ k.mT).softmax(-1) @ k,
        [(1, 5, 11, 16)] * 2,
    ),
    "one tensor for all": ("attention", lambda x: (x @ x.mT / 4).softmax(-1) @ x, [(1, 5, 11, 16)]),
    "narrower values": ("attention", lambda *qkv: sdpa(*qkv, is_causal=True), NARROW),
    "narrower values, masked": ("attention", lambda *qkv: sdpa(*qkv, KEEP), NARROW),
    "narrower values, biased": ("attention", sdpa, [*NARROW, (9, 9)]),
    "SDPA of three axes": ("attention", sdpa, [(4, 9, 16)] * 3),
    "max subtracted": ("attention", shifted(lambda s: s.max(-1, keepdim=True).values), QKV),
    "the other way": (
        "rope",
        on_pairs(lambda a, b, c, s: (a * c + b * s, a * -s + b * c)),
        PAIRS,
    ),
}


@pytest.mark.parametrize("name", REACHED)
def test_a_rule_reaches(name):
    op, function, shapes = REACHED[name]
    assert fused(function, *(randn(s).bfloat16() for s in shapes)).counts() == {f"mylib::{op}": 1}
    report = trained(function, *map(randn, shapes), frozen=(1, 2) if op == "rope" else ())
    assert f"mylib::{op}_backward" in report.counts(), report


def halves(x):
    return x.chunk(2, -1)


# name: (the op that must not run, function, shapes)
NEAR = {
    "unbiased variance": ("layer_norm", lambda *a: by_variance(*a, correction=1), NORM),
    "variance of another axis": ("layer_norm", lambda *a: by_variance(*a, dim=1), NORM),
    "variance of another tensor": ("layer_norm", lambda *a: by_variance(*a, of=torch.abs), NORM),
    "a norm rounded midway": (
        "rms_norm",
        lambda x, w, b: x * torch.rsqrt((x * x).half().to(x.dtype).mean(-1, True) + 1e-6),
        NORM,
    ),
    "max over the queries": ("attention", shifted(lambda s: s.amax(-2, keepdim=True)), QKV),
    "max without its axis": ("attention", shifted(lambda s: s.max(-1).values), [(9, 16)] * 3),
    "zeros for any hidden key": (
        "attention",
        zeroed(lambda s: (s == -math.inf).any(-1, keepdim=True)),
        QKV,
    ),
    "zeros for hidden columns": (
        "attention",
        zeroed(lambda s: (s == -math.inf).all(-2, keepdim=True)),
        QKV,
    ),
    "no minus": ("rope", on_pairs(lambda a, b, c, s: (a * c + b * s, a * s + b * c)), PAIRS),
    "a reflection": ("rope", on_pairs(lambda a, b, c, s: (a * c + b * s, a * s - b * c)), PAIRS),
    "tables swapped": ("rope", on_pairs(lambda a, b, c, s: (a * c - b * s, a * c + b * s)), PAIRS),
    "members swapped": ("rope", on_pairs(rotation, lambda x: neighbours(x)[::-1]), PAIRS),
    "members of two tensors": (
        "rope",
        on_pairs(rotation, lambda x: (neighbours(x)[0], neighbours(x * 2)[1])),
        PAIRS,
    ),
    "neighbours to halves": ("rope", on_pairs(rotation, join=lambda *p: torch.cat(p, -1)), PAIRS),
    "halves to neighbours": ("rope", on_pairs(rotation, halves), PAIRS),
    "two of three": (
        "rope",
        on_pairs(rotation, lambda x: x.unflatten(-1, (-1, 3)).unbind(-1)[:2]),
        [(2, 4, 9, 24), *PAIRS[1:]],
    ),
    "a conjugate": ("rope", as_complex(torch.conj), PAIRS),
}


@pytest.mark.parametrize("name", NEAR)
def test_a_rule_stops(name):
    op, function, shapes = NEAR[name]
    args = [randn(shape).mul(4).round() / 4 for shape in shapes]  # exact in half precision
    assert f"mylib::{op}" not in fused(function, *args).counts()


def test_a_detached_member_keeps_a_rotation_apart():
    function = on_pairs(rotation, lambda x: (neighbours(x)[0], neighbours(x.detach())[1]))
    report = trained(function, *map(randn, PAIRS), frozen=(1, 2))
    assert "mylib::rope_backward" not in report.counts()


@pytest.mark.parametrize(
    "function",
    [
        on_pairs(rotation),
        on_pairs(rotation, halves, lambda *parts: torch.cat(parts, -1)),
        as_complex(lambda table: table),
    ],
    ids=["neighbours", "halves", "complex"],
)
def test_pairs_at_dynamic_and_at_large_sizes(function):
    assert fused(function, *map(randn, PAIRS), dynamic=True).counts() == {"mylib::rope": 1}
    large = randn(1, 16, 512, 128), randn(512, 64), randn(512, 64)
    assert fused(function, *large).counts() == {"mylib::rope": 1}


def test_a_reference_may_be_more_precise_than_the_graph_but_not_less():
    @mylib.fused_op("demo::in_float32")
    def in_float32(x: Tensor) -> Tensor:
        return wide(x).sin().exp().to(x.dtype)

    @mylib.fused_op("demo::as_given")
    def as_given(x: Tensor) -> Tensor:
        return x.cos().exp()

    for op in (in_float32, as_given):
        op.kernel("cpu", dtypes=[torch.bfloat16])(op.reference)

    def function(x):
        return x.sin().exp(), wide(x).cos().exp().to(x.dtype)

    assert fused(function, randn(4, 4).bfloat16()).counts() == {"demo::in_float32": 1}


def test_a_reference_that_picks_by_index_matches_on_a_split_axis():
    @mylib.fused_op("demo::area", examples=lambda: [(randn(3, 4, 2),)])
    def area(x: Tensor) -> Tensor:
        return x[..., 0] * x[..., 1]

    area.kernel("cpu")(area.reference)
    report = fused(lambda x: area.reference(x.view(3, 4, 2)), randn(3, 8))
    assert report.counts() == {"demo::area": 1}


@pytest.mark.parametrize(
    "reduce",
    [
        torch.sum,
        torch.mean,
        torch.amax,
        lambda x: x.sum(0),
        lambda x: x.sum(dtype=torch.float64),
        lambda x: x.amin(-1, keepdim=True),
        lambda x: x.var(correction=0),
    ],
)
def test_a_scalar_is_reduced_beside_a_site(reduce):
    def function(x, w, b, scalar):
        return by_variance(x, w, b), reduce(scalar) * 0.15

    report = trained(function, *map(randn, NORM), randn(()))
    assert "mylib::layer_norm_backward" in report.counts()


def test_the_smoothed_loss_of_one_sample_compiles():
    def loss(logits, label):
        return F.cross_entropy(logits, label, reduction="sum", label_smoothing=0.15)

    args = randn(3), torch.tensor(1)
    compiled = torch.compile(loss, backend="mylib", options=ALWAYS)
    torch.testing.assert_close(compiled(*args), loss(args[0].double(), args[1]).float())
