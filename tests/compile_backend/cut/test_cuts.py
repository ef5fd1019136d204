"""Which steps are cut out of a graph after a product, and where they end."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, randn

import mylib
from mylib.compile_backend.recorder import Recorder
from mylib.compile_backend.rewrite.rewriter import Rewriter
from tests.helpers import ALWAYS, assert_accurate, fused, kernels_that_run, trained, widened


@pytest.fixture
def calls(monkeypatch):
    """For each call that is inserted: its op, or its steps if it has any."""
    seen, replace = [], Rewriter.replace

    def record(self, site, choice):
        steps = [text for name, text in site.recipes.items() if name.endswith("steps")]
        seen.append(" | ".join(steps) or site.op.spec.short_name)
        replace(self, site, choice)

    monkeypatch.setattr(Rewriter, "replace", record)
    return seen


def after(function, *shapes, dtype=torch.float32, **how):
    args = [randn(2, 9, 16), randn(24, 16) / 4, *map(randn, shapes)]
    return fused(
        lambda x, w, *rest: function(F.linear(x, w), *rest), *(x.to(dtype) for x in args), **how
    )


def is_written_midway(h, r):
    scaled = h * r
    r.add_(1)
    return scaled.tanh() + r


ROW, FULL = (24,), (2, 9, 24)
CASES = {
    "t0 = relu(x); t0 * t0 * a0": (lambda h, g: h.relu().square() * g, ROW),
    "x * sigmoid(x * 1.702)": (lambda h: h * torch.sigmoid(1.702 * h),),
    "relu(x * 0.5 + a0)": (lambda h, r: (h * 0.5 + r).relu(), FULL),
    "gelu(x) * a0 + a1": (lambda h, g, r: F.gelu(h) * g + r, (2, 1, 24), FULL),
    "gelu_tanh(x * 2.0)": (lambda h: F.gelu(2 * h, approximate="tanh"),),
    "where(x > 0.0, x, x * 0.1)": (lambda h: F.leaky_relu(h, 0.1),),
    "a0 - x / (abs(x) + 1.0)": (lambda h, b: b - h / (1 + h.abs()), ()),
    "bfloat16(minimum(x, 3.0) * a0)": (lambda h, g: (h.clamp(max=3) * g).bfloat16(), (9, 1)),
    "(x - a0) / sqrt(a1 * a1 + 0.5)": (lambda h, m, s: (h - m) / (s * s + 0.5).sqrt(), ROW, ROW),
    "where(a0 > 0.0, -inf, x)": (lambda h, m: h.masked_fill(m > 0, -math.inf), FULL),
    "x * (col * 2.0 + 3.0 - row)": (
        lambda h: h * (torch.arange(3, 51, 2) - torch.arange(9)[:, None]),
    ),
    "where(col - row <= 0.0, x, 0.0)": (torch.tril,),
    # The operands follow a change of shape.
    "tanh(x * a0 + a1)": (lambda h, g, r: (h * g + r).flatten(0, 1).tanh(), ROW, FULL),
    # These end early: at what no primitive computes, or where an inner value is needed.
    "x * 3.0": (lambda h: (h * 3).atan() + 1,),
    "x * 4.0": (lambda h: ((g := h * 4).tanh(), g.sum()),),
    "x * 5.0": (lambda h: (h * 5).double().sin().float(),),
    "x * 6.0": (lambda h, r: h * 6 + r, (3, *FULL)),
    "x * 7.0": (lambda h: (h * 7).mT.tanh(),),
    "abs(x) * a0": (lambda h, g: (h.abs() * g).flatten(0, 1).tanh(), (2, 1, 24)),
    "x * row": (lambda h: (h * torch.arange(9)[:, None]).flatten(0, 1).tanh(),),
    "x * 8.0": (lambda h: (g := h * 8) * g.flip(-1),),
    # These stay operands: the end of another computation, and counts that steps cannot follow.
    "x * a0": (lambda h, r: h * (r.cumsum(-1) * 2), FULL),
    "x - a0": (lambda h: h - torch.arange(2).view(2, 1, 1),),
    "x / a0": (lambda h: h / (torch.arange(24) + (2**24 + 1) - 2**24),),
    "tanh(x * a0) + a1": (is_written_midway, ROW),
}


@pytest.mark.parametrize("steps", CASES)
def test_steps(steps, calls):
    assert after(*CASES[steps]).counts() == {"mylib::linear": 1}
    assert calls == [steps]


def test_rounding_to_less_than_the_products_precision_is_a_step(calls):
    def rounded(x, w):
        return ((x @ w).bfloat16() * 1.1).float() + 1

    x, w = torch.randint(-9, 9, (2, 20, 20)).float()  # the sums are exact, so no tie falls apart
    with torch.no_grad():
        got = torch.compile(rounded, backend=Recorder(), options=ALWAYS)(x, w)
    assert calls == ["bfloat16(bfloat16(x) * 1.1) + 1.0"]
    assert torch.equal(got, rounded(x, w))


def test_an_operand_that_goes_through_the_products_dtype_and_back_stays_rounded():
    def masked(x, w, level):
        return (x @ w) * (level.bfloat16().float() > 1)

    x, w = torch.randint(-3, 3, (2, 20, 20)).bfloat16()
    level = 1 + torch.rand(20) / 128  # half of these round to 1
    with torch.no_grad(), kernels_that_run() as ran:
        got = torch.compile(masked, backend=Recorder(), options=ALWAYS)(x, w, level)
    assert "mylib::linear" in ran
    assert torch.equal(got, masked(x, w, level))


def test_in_half_precision_casts_are_free_and_equality_ends_the_steps(calls):
    after(lambda h: h.float().tanh().bfloat16() * 3, dtype=torch.bfloat16)
    after(lambda h: torch.where(h.abs() == 100, 0, 1), dtype=torch.bfloat16)
    assert calls == ["tanh(x) * 3.0", "abs(bfloat16(x))"]


def test_a_bias_an_activation_and_a_residual_are_steps_too(calls):
    after(lambda h, b, r: F.silu(h + b) + r, ROW, FULL)
    assert calls == ["silu(x + a0) + a1"]


def test_a_long_chain_is_cut_at_the_limit(calls):
    def chain(h):
        for _ in range(70):
            h = h.tanh()
        return h

    after(chain)
    assert calls == ["tanh(" * 64 + "x" + ")" * 64]


def test_a_number_that_changes_is_an_operand(calls):
    after(lambda h: h.tanh() * h.shape[1], dynamic=True)
    assert calls == ["tanh(x) * a0"]


def test_a_users_op_keeps_its_nodes(calls):
    @mylib.fused_op("demo::snake")
    def snake(x: Tensor) -> Tensor:
        return x + x.sin() ** 2

    snake.kernel("cpu")(lambda x: x + x.sin() ** 2)
    after(lambda h: (g := h * 2) + g.sin() ** 2)
    assert calls == ["snake", "x * 2.0"]


def test_a_backward_pass_gets_the_activations_slope(calls):
    trained(lambda x, w, v: F.silu(x @ w) @ v, randn(9, 16), randn(16, 24) / 4, randn(24, 8))
    assert sum("sigmoid(a0)" in steps for steps in calls) == 1


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8), torch.rand(shape[0]) / 300


def scaled_after(x, weight):
    return x @ weight[0].T.to(x.dtype) * weight[1]


def scaled_before(x, weight):
    return F.linear(x, weight[0].to(x.dtype) * weight[1][:, None])


@pytest.mark.parametrize("layer", [scaled_after, scaled_before])
@pytest.mark.parametrize("rows", [1, 19])
def test_int8_products_that_share_an_input_are_one_call(layer, rows, target):
    def block(x, weights, bias):
        q, k, v = (layer(x, weight) for weight in weights[:3])
        h = x.flip(0)
        return q + bias, k, v, F.silu(layer(h, weights[3])) * layer(h, weights[4])

    weights = [int8(32, 48), int8(8, 48), int8(8, 48), int8(21, 48), int8(21, 48)]
    report = fused(block, randn(2, rows, 48), weights, randn(32))
    assert report.counts() == {"mylib::qkv_linear": 1, "mylib::gated_linear": 1}


@pytest.mark.parametrize(
    ("gating", "steps"),
    [
        (lambda h: F.silu((p := h.chunk(2, -1))[0]) * p[1], "silu(x + a0) * (y + a1)"),
        (lambda h: h[..., :12] * F.gelu(h[..., 12:]), "(x + a0) * gelu(y + a1)"),
        (lambda h: F.glu(h), "(x + a0) * sigmoid(y + a1)"),
        (lambda h: h[..., :12] * h[..., 11:23], "x + a0"),
        (lambda h: h[..., ::2] * h[..., 1::2], "x + a0"),
        (lambda h: (h[..., :12] * h[..., 12:], h), "x + a0"),
        (lambda h: h[:1] * h[1:], "x + a0"),
    ],
)
def test_gating_from_one_packed_weight(gating, steps, calls):
    args = randn(2, 9, 16), randn(24, 16) / 4, randn(24)
    fused(lambda *args: gating(F.linear(*args)), *args)
    assert calls == [steps]


@pytest.mark.core
@pytest.mark.parametrize("cpp_wrapper", [False, True])
def test_through_inductor(cpp_wrapper):
    def block(x, w, packed, g, weights):
        h = F.linear(x, w).relu().square() * g
        gate, up = F.linear(h, packed).chunk(2, -1)
        h = torch.where(gate > 0, gate, 0.1 * gate) * up
        return sum(scaled_after(h, weight).cumsum(-1) for weight in weights), scaled_after(
            x, weights[0]
        ).tanh()

    args = (
        randn(2, 9, 16),
        randn(24, 16) / 4,
        randn(32, 24) / 5,
        randn(24),
        [int8(8, 16) for _ in "qkv"],
    )
    compiled = torch.compile(block, backend="mylib", options=ALWAYS | {"cpp_wrapper": cpp_wrapper})
    with torch.no_grad():
        compiled(*args)
        with kernels_that_run() as ran:
            got = compiled(*args)
    assert sorted(ran) == [f"mylib::{op}linear" for op in ("gated_", "int8_", "", "qkv_")]
    assert_accurate(got, block(*args), block(*widened(args)))
