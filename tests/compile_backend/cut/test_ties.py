"""Comparisons, roundings and indices on values that tie. The sums are exact."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import mylib
from mylib.compile_backend.recorder import Recorder
from tests.compile_backend.cut.test_cuts import calls
from tests.helpers import ALWAYS, kernels_that_run

__all__ = ["calls"]

HALVES = [torch.bfloat16, torch.float16]


def whole(*shape, most=12, dtype=torch.float32):
    return torch.randint(-most, most + 1, shape).to(dtype)


def operands(dtype):
    return (
        whole(32, 64, dtype=dtype),
        whole(48, 64, dtype=dtype),
        whole(32, 48, most=255, dtype=dtype),
    )


def require_eagers_bits(function, args, op="linear", backend=None, options=ALWAYS):
    compiled = torch.compile(function, backend=backend or Recorder(), options=options)
    with torch.no_grad():
        compiled(*args)
        with kernels_that_run() as ran:
            got = compiled(*args)
        torch.testing.assert_close(got, function(*args), rtol=0, atol=0, equal_nan=True)
    assert f"mylib::{op}" in ran


# Of the product and another tensor. Each is compared with its own value in eager.
ARITHMETIC = {
    "quotient": lambda h, r: h / 255,
    "quotient beside it": lambda h, r: h * 0 + r / 255,
    "by a scalar tensor": lambda h, r: h / torch.tensor(7.0),
    "by a root": lambda h, r: h / (r.abs() + 1).sqrt(),
    "by a logistic": lambda h, r: h / (1 + (-r / 64).exp()),
    "alpha": lambda h, r: torch.add(h / 3, r, alpha=0.3),
    "cube": lambda h, r: (h / 7) ** -3,
    "residual": lambda h, r: h.relu() + r,
    "chain": lambda h, r: (h * 0.3 + r) * 0.7,
    "number": lambda h, r: h / 512 + 0.1,
    "widened": lambda h, r: h.float(),
    "hardswish": lambda h, r: F.hardswish(h / 256),
    "tanh": lambda h, r: (h / 512).tanh(),
}
# Where the graph holds the very ops of eager, so that the recorder gives its bits.
IN_HALVES = ["quotient", "by a root", "residual", "chain", "widened", "tanh"]


def equal_to_itself(name, dtype):
    x, w, r = operands(dtype)
    stored = ARITHMETIC[name](F.linear(x, w), r)

    def function(x, w, r, stored):
        return (ARITHMETIC[name](F.linear(x, w), r).float() == stored.float()).float()

    return function, (x, w, r, stored)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_a_comparison_sees_eagers_value(name):
    require_eagers_bits(*equal_to_itself(name, torch.float32))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", IN_HALVES)
def test_half_precision_is_rounded_before_a_comparison(name, dtype):
    require_eagers_bits(*equal_to_itself(name, dtype))


@pytest.mark.parametrize("name", ["quotient", "by a root", "widened"])
def test_in_triton(name, triton_target):
    require_eagers_bits(
        *equal_to_itself(name, torch.float16 if name == "widened" else torch.float32)
    )


ENDINGS = {
    "floor": torch.floor,
    "integers": torch.Tensor.long,
    "remainder": lambda y: y % 1,
    "through views": lambda y: torch.cat([y, y]).T.amax(0).ceil(),
    "sort": lambda y: (y - y.round()).argsort(stable=True),
    "the caller": lambda y: y,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ENDINGS)
def test_the_tie_may_lie_beyond_the_site(name, dtype):
    def function(x, w, r):
        return ENDINGS[name]((F.linear(x, w) + r) / 41)

    require_eagers_bits(function, operands(torch.float32 if name == "the caller" else dtype))


def test_a_number_is_rounded_to_what_it_is_compared_with():
    def function(x, w, _):
        h = F.linear(x, w)
        return torch.where(h >= 257.0, h, 0)  # which is 256 in bfloat16

    require_eagers_bits(function, operands(torch.bfloat16))


@pytest.mark.core
def test_through_inductor():
    def function(image, filter, pixels, x, w, stored):
        masked = F.conv2d(image, filter, padding=1) * (pixels / 255 > 0.2)
        return masked, (F.linear(x, w).float() == stored).float()

    x, w, _ = operands(torch.bfloat16)
    images = whole(1, 8, 16, 16), whole(8, 8, 3, 3), torch.arange(256).view(16, 16).byte()
    require_eagers_bits(function, (*images, x, w, F.linear(x, w).float()), "conv", "mylib")


def test_a_batch_norm_is_not_folded_before_a_comparison():
    def normed(x, w, mean, variance):
        return (F.conv2d(x, w) - mean[:, None, None]) * (variance + 0.1).rsqrt()[:, None, None]

    args = whole(1, 8, 9, 9), whole(16, 8, 3, 3), whole(16), whole(16).abs()
    require_eagers_bits(lambda y, *xs: normed(*xs) >= y, (normed(*args), *args), "conv")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_threshold_on_attentions_scores(dtype):
    def function(q, k, v, level):
        scores = (q @ k.mT).float() * 0.3 / 7
        return torch.where(scores == level, 0.0, -99.0).softmax(-1).to(dtype) @ v

    q, k, v = whole(3, 1, 2, 16, 32, dtype=dtype)
    level = (q @ k.mT).float() * 0.3 / 7
    with torch.no_grad():
        got = torch.compile(function, backend=Recorder(), options=ALWAYS)(q, k, v, level)
    torch.testing.assert_close(got, v.mean(-2, keepdim=True).expand_as(v))


def test_a_quantiser_or_an_activation_costs_no_fusion(calls):
    def function(x, w, _):
        h = F.leaky_relu(F.gelu(F.linear(x, w)) * 3, 0.5)
        return (h / (h.abs().amax(-1, keepdim=True) / 127)).round().to(torch.int8)

    with torch.no_grad():
        mylib.explain(function, operands(torch.bfloat16), options=ALWAYS)
    assert calls == ["t0 = gelu(x) * 3.0; where(t0 > 0.0, t0, t0 * 0.5)"]


@pytest.mark.parametrize("steps", [lambda h, r: h * 0.3 + r, lambda h, r: F.silu(h) + r])
def test_emulate_precision_casts(steps):
    options = ALWAYS | {"emulate_precision_casts": True}
    x, w, r = operands(torch.bfloat16)
    require_eagers_bits(lambda x, w, r: steps(F.linear(x, w), r), (x, w, r), options=options)


def declare_quantiser():
    @mylib.fused_op("demo::quantise")
    def quantise(x: Tensor, scale: Tensor) -> Tensor:
        return (x / scale).round() * scale

    quantise.kernel("cpu")(quantise.reference)


@pytest.mark.parametrize("is_same", [True, False])
def test_a_users_op_must_round_what_the_graph_rounds(is_same):
    def function(x, scale):
        return (x / scale if is_same else x * scale.reciprocal()).round() * scale

    declare_quantiser()
    report = mylib.explain(function, (torch.randn(8, 8), torch.rand(8, 8)), options=ALWAYS)
    assert bool(report.counts()) == is_same
    assert is_same or "compares or rounds" in str(report)


def test_an_elementwise_op_stays_outside_before_a_comparison():
    report = mylib.explain(
        lambda a, b: F.silu(a) * b > 1, tuple(torch.randn(2, 8, 8)), options=ALWAYS
    )
    assert not report.counts()
    assert "needs eager's own last bit" in str(report)
