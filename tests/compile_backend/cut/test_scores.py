"""Steps on attention's scores: what is found, and which arguments the call gets."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.rewrite.rewriter import Rewriter
from mylib.kernels.attention.band import band_of
from tests.helpers import (
    ALWAYS,
    assert_accurate,
    fused,
    kernels_that_run,
    trained,
    widened,
    with_gradients,
)

FORWARD = {"mylib::attention": 1}
BOTH = FORWARD | {"mylib::attention_backward": 1}
LOWEST = torch.finfo(torch.float32).min


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of attention that replaces nodes."""
    found, replace = [], Rewriter._replace_outputs

    def recording(self, site, call_op):
        if not site.direct and "query" in site.recipes:
            found.append(site.recipes)
        replace(self, site, call_op)

    monkeypatch.setattr(Rewriter, "_replace_outputs", recording)
    return found


def inputs(queries=21, keys=21, dtype=torch.float32, key_heads=4):
    shapes = (2, 4, queries, 16), (2, key_heads, keys, 16), (2, key_heads, keys, 16)
    return *(randn(shape).to(dtype) for shape in shapes), torch.rand(8).to(dtype) / 4


def distance(q, k):
    return torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None]


def alibi(q, k, slopes):
    d = distance(q, k)
    return (slopes.view(2, 4, 1, 1) * d).masked_fill((d > 0) | (d < -7), -math.inf)


def windowed(q, k, v, slopes):
    d = distance(q, k)
    scores = q @ k.mT / 4 + slopes.view(2, 4, 1, 1) * d
    return scores.masked_fill((d > 0) | (d < -7), -math.inf).softmax(-1) @ v


def by_sdpa(q, k, v, slopes):
    return F.scaled_dot_product_attention(q, k, v, alibi(q, k, slopes))


def by_boolean_sdpa(q, k, v, slopes):
    d = distance(q, k)
    return F.scaled_dot_product_attention(q, k, v, (d <= 0) & (d >= -7))


def by_triangles(q, k, v, slopes):
    ones = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool)
    scores = (q @ k.mT).masked_fill(ones.triu(1), -1e4).masked_fill(ones.tril(-8), -1e4)
    return (scores / 4).float().softmax(-1).to(v.dtype) @ v


def by_bmm(q, k, v, slopes):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2])
    return (scores * 0.25 + alibi(q, k, slopes)).softmax(-1) @ v


def grouped(q, k, v, slopes):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    return windowed(q, k, v, slopes)


WINDOWS = [windowed, by_sdpa, by_boolean_sdpa, by_triangles, by_bmm]


def assert_window(call, numbers=0):
    assert call["bias"] is call["keep"] is None
    band = band_of(call["steps"])
    assert (band.first, 0 if call["causal"] else band.last) == (-7, 0)
    assert len(call["operands"]) <= 1 + numbers


@pytest.mark.parametrize("model", WINDOWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_window_needs_no_mask(model, dtype, calls):
    assert fused(model, *inputs(dtype=dtype)).counts() == FORWARD
    assert_window(*calls)


@pytest.mark.parametrize("model", WINDOWS)
def test_a_window_trains(model, calls):
    assert trained(model, *inputs(), frozen=[3]).counts() == BOTH
    assert_window(*calls)


@pytest.mark.parametrize("model", [windowed, by_sdpa])
def test_slopes_can_be_learned(model, calls):
    assert trained(model, *inputs()).counts() == BOTH
    assert_window(*calls)


def test_grouped_heads_are_not_repeated(calls):
    assert trained(grouped, *inputs(key_heads=2)).counts() == BOTH
    assert calls[0]["key"].meta["val"].shape[1] == 2


@pytest.mark.parametrize("run", [fused, trained])
@pytest.mark.parametrize("by_library", [False, True])
def test_layers_may_share_their_mask(run, by_library, calls):
    def model(q, k, v, slopes):
        mask = alibi(q, k, slopes)
        for _ in range(2):
            if by_library:
                q = F.scaled_dot_product_attention(q, k, v, mask)
            else:
                q = (q @ k.mT / 4 + mask).softmax(-1) @ v
        return q, mask[..., :1, :1]

    assert run(model, *inputs()).counts()["mylib::attention"] == len(calls) == 2
    for call in calls:
        assert_window(call)


def test_one_query_has_a_band_too(calls):
    def model(q, k, v, slopes):
        d = torch.arange(90) - torch.arange(89, 90)[:, None]
        scores = q @ k.mT + slopes.view(2, 4, 1, 1) * d
        return scores.masked_fill(d < -7, -math.inf).softmax(-1) @ v

    assert fused(model, *inputs(1, 90)).counts() == FORWARD
    assert band_of(calls[0]["steps"]).first == 82


def later(scores):
    return torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)


# Scores from the product, a mask and a bias, and the parameters that the call should use.
PEELED = {
    "fill then scale": (lambda s, m, b: s.masked_fill(m, -math.inf) / 4, "keep"),
    "causal": (lambda s, m, b: s.masked_fill(later(s), -math.inf) / 4, "causal"),
    "causal and all": (
        lambda s, m, b: (s / 4 + b).masked_fill(m, -1e4).masked_fill(later(s), -math.inf),
        "bias keep causal",
    ),
    "two fills": (
        lambda s, m, b: s.masked_fill(m, LOWEST).masked_fill(later(s), LOWEST),
        "keep steps",
    ),
    "unequal fills": (
        lambda s, m, b: s.masked_fill(m, -1e4).masked_fill(later(s), -1e5),
        "steps operands",
    ),
    "fill then bias": (lambda s, m, b: s.masked_fill(m, -1e4) + b, "bias steps operands"),
    "softsign and bias": (lambda s, m, b: s / (1 + s.abs()) + b, "bias steps"),
    "bias twice": (lambda s, m, b: (s * b).sigmoid() + b, "bias steps operands"),
    "a cap after a fill": (lambda s, m, b: s.masked_fill(m, -math.inf).tanh(), "steps operands"),
    "a fill that is negated": (lambda s, m, b: s.masked_fill(later(s), 1e4) * -1, "steps"),
    "a fill of zero": (lambda s, m, b: s.masked_fill(later(s), 0) / 2, "steps"),
}


@pytest.mark.parametrize("name", PEELED)
def test_what_has_a_parameter_goes_there(name, calls):
    scores, expected = PEELED[name]

    def model(q, k, v, mask, bias):
        return scores(q @ k.mT, mask, bias).softmax(-1) @ v

    q, k, v, _ = inputs()
    mask = (randn(2, 1, 21, 21) > 1) & (torch.arange(21) > 0)
    assert trained(model, q / 4, k, v, mask, randn(4, 21, 21)).counts() == BOTH
    used = {key for key in ("bias", "keep", "causal", "operands") if calls[0][key]}
    assert used | ({"steps"} if calls[0]["steps"] != "x" else set()) == set(expected.split())


def sinks(s):
    return (torch.arange(21) > 2) & (distance(s, s) < -7)


@pytest.mark.parametrize(
    "scores",
    [
        lambda s, m, b: (s / 4 + b * 2).masked_fill(~m, -math.inf),
        lambda s, m, b: (s / 30).tanh() * 30 + b,
        lambda s, m, b: s.masked_fill(sinks(s), -math.inf),
        lambda s, m, b: s + distance(s, s).abs().float().log1p().sin(),
    ],
)
def test_the_op_without_steps_keeps_what_it_does_as_well(scores, calls):
    def model(q, k, v, mask, bias):
        return scores(q @ k.mT, mask, bias).softmax(-1) @ v

    assert fused(model, *inputs()[:3], randn(21, 21) > -1, randn(21, 21)).counts() == FORWARD
    assert "steps" not in calls[0]


def test_padding_beside_a_window_is_a_keep(calls):
    def model(q, k, v, real):
        d = distance(q, k)
        return F.scaled_dot_product_attention(q, k, v, (d <= 0) & (d >= -7) & real)

    real = torch.arange(21) >= torch.tensor([0, 4]).view(2, 1, 1, 1)
    assert trained(model, *inputs()[:3], real).counts() == BOTH
    assert calls[0]["keep"].meta["val"].shape == real.shape
    assert band_of(calls[0]["steps"])[:2] == (-7, 0)


def odd(scores):
    return scores / (1 + scores.abs())


@pytest.mark.parametrize(
    "model",
    [
        lambda q, k, v: odd(q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: odd(q @ k.mT).mT.softmax(-1) @ v,
        lambda q, k, v: odd(q @ k.mT).cumsum(-1).softmax(-1) @ v,
        lambda q, k, v: odd(q @ k.mT).softmax(-1).square() @ v,
        lambda q, k, v: ((s := odd(q @ k.mT)).softmax(-1) @ v, s),
        lambda q, k, v: (odd(s := q @ k.mT) + s.detach()).softmax(-1) @ v,
        lambda q, k, v: (odd(s := q @ k.mT) * s.mean(-1, keepdim=True)).softmax(-1) @ v,
        lambda q, k, v: (odd(q[:1] @ k[:1].mT) + q[..., :1]).softmax(-1) @ v,
        lambda q, k, v: torch.special.ndtr(q @ k.mT).floor().softmax(-1) @ v,
    ],
)
def test_lookalikes(model):
    assert "mylib::attention" not in trained(model, *inputs()[:3]).counts()


def test_positions_of_other_axes_are_not_rows(calls):
    def model(q, k, v):
        scores = (q @ k.mT).flatten(1, 2)
        scores = scores.masked_fill(distance(scores, k) > 0, -1e4).unflatten(1, (4, 21))
        return odd(scores).softmax(-1) @ v

    fused(model, *inputs()[:3])
    assert not any("row" in call["steps"] for call in calls)


def test_a_fill_that_overflows_in_float16_stays_a_tensor():
    def model(q, k, v):
        mask = torch.where(distance(q, k) < 0, 0.0, -1e9).to(q.dtype)
        return (q @ k.mT + mask).softmax(-1) @ v

    args = inputs(dtype=torch.float16)[:3]
    got = torch.compile(model, backend=Recorder(), options=ALWAYS)(*args)
    assert torch.equal(got.isnan(), model(*args).isnan())


def with_temperature(q, k, v, slopes):
    scores = q @ k.mT * k.shape[-2] ** -0.5
    return (odd(scores) + alibi(q, k, slopes)).softmax(-1) @ v


@pytest.mark.parametrize("model", [windowed, by_sdpa, by_triangles, with_temperature])
@pytest.mark.parametrize("trains", [False, True])
def test_lengths_stay_dynamic(model, trains, calls):
    recorder = Recorder()
    compiled = torch.compile(model, backend=recorder, options=ALWAYS, dynamic=True)

    def run(function, args):
        return with_gradients(function, args, [3]) if trains else function(*args)

    for queries, keys in [(21, 23), (5, 6), (140, 210)]:
        args = inputs(queries, keys)
        with kernels_that_run() as ran:
            got = run(compiled, args)
        assert set(ran) == set(BOTH if trains else FORWARD)
        assert_accurate(got, run(model, args), run(model, widened(args)))
    assert len(recorder.journals) == 1
    assert_window(*calls, numbers=model is with_temperature)


@pytest.mark.core
def test_through_inductor():
    args = inputs()
    compiled = torch.compile(windowed, backend="mylib", options=ALWAYS)
    with kernels_that_run() as ran:
        got = with_gradients(compiled, args)
    assert set(ran) == set(BOTH)
    assert_accurate(got, with_gradients(windowed, args), with_gradients(windowed, widened(args)))
