"""The built-in primitives. Each is one entry: its meaning, its C++, its Triton, its gradients."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mylib.registry.definition.kernel import dtype_name
from mylib.registry.steps import rng
from mylib.registry.steps.primitives import Primitive, declare

# gelu_tanh(a) is a * sigmoid(a * (_LINEAR + _CUBIC * a * a)).
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_DENSITY = 1 / math.sqrt(2 * math.pi)


def _aten(name: str, cpp: str, triton: str, *gradients: str, **given: Any) -> Primitive:
    """One that PyTorch has under the same name."""
    given = {"meaning": getattr(torch, name), "terms": (name,)} | given
    return Primitive(
        name, cpp=cpp, triton=triton, gradients=gradients, arity=len(gradients), **given
    )


def _comparison(name: str, sign: str) -> Primitive:
    return _aten(name, f"a.{name}(b)", f"(a {sign} b).to(tl.float32)", "0", "0")


def _logical(name: str, sign: str) -> Primitive:
    cpp = f"((a != Vec(0.f)) {sign} (b != Vec(0.f))) & Vec(1.f)"
    triton = f"((a != 0) {sign} (b != 0)).to(tl.float32)"
    return _aten(
        f"logical_{name}", cpp, triton, "0", "0", terms=(f"logical_{name}", f"bitwise_{name}")
    )


def _extreme(name: str, clamp: str, sign: str) -> Primitive:
    """At a tie each argument gets half the gradient. A clamp's share there varies with torch."""
    code = f"at::vec::{name}(a, b)", f"tl.where((a {sign} b) | (a != a), a, b)"
    halves = (f"where({q} {sign} {p}, 0, where(a == b, g / 2, g))" for p, q in ("ab", "ba"))
    return _aten(name, *code, *halves, terms=(name, clamp))


def _cast(dtype: torch.dtype, cpp: str, triton: str) -> Primitive:
    """The gradient passes through the type too."""
    name = dtype_name(dtype)
    return Primitive(name, lambda a: a.to(dtype), cpp, triton, [f"{name}(g)"], terms=["cast"])


def _gelu_tanh_factored(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))


def _gated_slope(inner: Tensor, stretched: Tensor) -> Tensor:
    return inner.sigmoid() * (1 + stretched * (-inner).sigmoid())


declare(
    _aten("add", "a + b", "a + b", "g", "g"),
    _aten("sub", "a - b", "a - b", "g", "-g"),
    _aten("mul", "a * b", "a * b", "g * b", "g * a"),
    _aten("div", "a / b", "tl.div_rn(a, b)", "g / b", "-g * (out / b)"),
    _aten("neg", "a.neg()", "a * -1.0", "-g"),  # Triton 3.6's `-a` is `0 - a`
    _aten("abs", "a.abs()", "tl.abs(a)", "g * ((a > 0) - (a < 0))"),
    _aten("reciprocal", "Vec(1.f) / a", "1 / a", "-g * (out * out)"),
    _aten("sqrt", "a.sqrt()", "tl.sqrt_rn(a)", "g / (2 * out)"),
    _aten("rsqrt", "a.rsqrt()", "1 / tl.sqrt_rn(a)", "-0.5 * g * (out * out * out)"),
    _aten("exp", "a.exp()", "exp(a)", "g * out"),
    _aten("expm1", "a.expm1()", "expm1(a)", "g * (out + 1)"),
    _aten("log", "a.log()", "tl.log(a)", "g / a"),
    _aten("log1p", "a.log1p()", "log1p(a)", "g / (a + 1)"),
    _aten("sin", "a.sin()", "tl.sin(a)", "g * cos(a)"),
    _aten("cos", "a.cos()", "tl.cos(a)", "-g * sin(a)"),
    _aten("erf", "a.erf()", "tl.erf(a)", f"g * {2 / math.sqrt(math.pi)} * exp(-a * a)"),
    _aten("tanh", "tanh(a)", "tanh(a)", "tanh_slope(out, 1, g)"),
    _aten("sigmoid", "Vec(1.f) / (Vec(1.f) + exp(a.neg()))", "sigmoid(a)", "g * (1 - out) * out"),
    _aten("relu", "clamp_min(a, Vec(0.f))", "tl.where(a < 0, 0.0, a)", "where(a <= 0, 0, g)"),
    _extreme("maximum", "clamp_min", ">"),
    _extreme("minimum", "clamp_max", "<"),
    *map(_comparison, ("lt", "le", "gt", "ge", "eq", "ne"), ("<", "<=", ">", ">=", "==", "!=")),
    _logical("and", "&"),
    _logical("or", "|"),
    _aten("logical_not", "a.eq(Vec(0.f))", "(a == 0).to(tl.float32)", "0", terms=("not",)),
    _aten(
        "where",
        "Vec::blendv(b, c, a == Vec(0.f))",
        "tl.where(a != 0, b, c)",
        *("0", "where(a, g, 0)", "where(a, 0, g)"),
        meaning=lambda a, b, c: torch.where(a != 0, b, c),
    ),
    _cast(torch.float32, "a", "a"),
    _cast(torch.bfloat16, "rounded_to<at::BFloat16>(a)", "to_bfloat16(a)"),
    _cast(torch.float16, "rounded_to<at::Half>(a)", "a.to(tl.float16).to(tl.float32)"),
    Primitive(
        "silu", F.silu, "a / (Vec(1.f) + exp(a.neg()))", "a * sigmoid(a)", ["g * gated_slope(a, a)"]
    ),
    Primitive(
        "gelu",
        F.gelu,
        "a * normal_cdf(a)",
        "a * normal_cdf(a)",
        [f"g * (normal_cdf(a) + a * {_DENSITY} * exp(-0.5 * a * a))"],
    ),
    Primitive(
        "gelu_tanh",
        lambda a: F.gelu(a, approximate="tanh"),
        f"a / (Vec(1.f) + exp(a * fmadd(a * a, Vec({-_CUBIC}f), Vec({-_LINEAR}f))))",
        f"a * sigmoid(a * ({_LINEAR} + {_CUBIC} * a * a))",
        [
            f"s = a * a; g * gated_slope(a * ({_LINEAR} + {_CUBIC} * s), "
            f"a * ({_LINEAR} + {3 * _CUBIC} * s))"
        ],
        spellings=[_gelu_tanh_factored],
    ),
    Primitive(
        "hardswish",
        F.hardswish,
        "a * clamp(a + Vec(3.f), Vec(0.f), Vec(6.f)) * Vec(1.f / 6)",
        "a * tl.minimum(tl.maximum(a + 3, 0.0), 6.0) / 6",
        ["where(a <= -3, 0, where(a < 3, g * (a / 3 + 0.5), g))"],
    ),
    # A soft cap in one pass over a block.
    Primitive(
        "scaled_tanh",
        lambda a, b, c: b * torch.tanh(a * c),
        "b * tanh(a * c)",
        "b * tanh(a * c)",
        [
            "tanh_slope(out, b, g * where(b, c / b, 0))",
            "g * tanh(a * c)",
            "tanh_slope(out, b, g * where(b, a / b, 0))",
        ],
        arity=3,
    ),
    Primitive(
        "uniform",
        rng.uniform,
        "uniform(a, b, c)",
        "uniform(a, b, c)",
        ["0", "0", "0"],
        arity=3,
        terms=[rng.TERM],
    ),
    # These serve the gradients above.
    Primitive(
        "tanh_slope",
        lambda a, b, c: (b - a) * (b + a) * c,
        "(b - a) * (b + a) * c",
        "(b - a) * (b + a) * c",
        arity=3,
    ),
    Primitive(
        "normal_cdf", torch.special.ndtr, "normal_cdf(a)", "normal_cdf(a)", terms=["special_ndtr"]
    ),
    Primitive("gated_slope", _gated_slope, "gated_slope(a, b)", "gated_slope(a, b)", arity=2),
    final=True,
)
