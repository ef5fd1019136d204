"""Short signatures for the product, with a bias, a named activation and a residual."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, randn

from mylib.kernels.kit.activations import Activation, Gating, activate, activated
from mylib.kernels.kit.autocast import lowered
from mylib.kernels.kit.rules import FLOATS, why_not_like
from mylib.kernels.matmul import formats, steps
from mylib.kernels.matmul.formats import int8
from mylib.registry.declare.op import fused_op


def _linear_examples() -> list[Any]:
    return [
        (randn(2, 19, 40), randn(50, 40), randn(50), "gelu", randn(2, 19, 50)),
        (randn(3, 40), randn(50, 40)),
    ]


@fused_op("mylib::linear", examples=_linear_examples)
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation = "none",
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`."""
    out = activate(F.linear(x, weight, bias), activation)
    return out if residual is None else out + residual


@fused_op("mylib::gated_linear", examples=lambda: [(randn(19, 40), randn(50, 40), randn(50, 40))])
def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: Gating = "silu",
) -> Tensor:
    """SwiGLU and GeGLU: `activation(gate) * up`, where both are linear layers on `x`."""
    return activate(F.linear(x, gate_weight, gate_bias), activation) * F.linear(
        x, up_weight, up_bias
    )


@fused_op(
    "mylib::int8_linear",
    examples=lambda: [(randn(19, 64), randn(50, 64).mul(30).char(), randn(50, 2))],
)
def int8_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    bias: Tensor | None = None,
    activation: Activation = "none",
    residual: Tensor | None = None,
) -> Tensor:
    """`linear` with the weight `(weight - zero_point) * scale`, from int8 values.

    `scale` and `zero_point` have one row for each output feature and one column for each group.
    """
    parts: Any = weight, scale, zero_point
    out = activate(int8.multiply(x, parts, bias), activation)
    return out if residual is None else out + residual


@int8_linear.autocast
def _(x: Tensor, weight: Tensor, scale: Any, zero_point: Any, bias: Any, *_: Any) -> dict[str, Any]:
    """As for `F.linear` of the decoded weight. Before its scale, the product overflows float16."""
    return lowered(x=x, bias=bias)


@fused_op(
    "mylib::qkv_linear",
    examples=lambda: [(randn(19, 40), randn(50, 40), randn(7, 40), randn(7, 40))],
)
def qkv_linear(
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Three products that share their input, in one call."""
    return (
        F.linear(x, q_weight, q_bias),
        F.linear(x, k_weight, k_bias),
        F.linear(x, v_weight, v_bias),
    )


def plus(value: str, addend: Tensor | None, operands: list[Tensor]) -> str:
    """The steps that add `addend`, if there is one. It joins the operands."""
    if addend is None:
        return value
    operands.append(addend)
    return f"{value} + a{len(operands) - 1}"


def _fits(x: Tensor, weight: list[Tensor], format: str, bias: Any, residual: Any = None) -> bool:
    """Steps would broadcast and convert what the reference promotes or refuses."""
    if x.dtype not in FLOATS or x.ndim == 0 or formats.named(format).why_not(x, weight):
        return False
    features = weight[0].shape[0]
    unlike = why_not_like("bias", bias, (features,), x.dtype)
    return not (unlike or why_not_like("residual", residual, (*x.shape[:-1], features), x.dtype))


def _with_steps(
    x: Tensor, weight: list[Tensor], format: str, bias: Any, activation: str, residual: Any
) -> Any:
    operands: list[Tensor] = []
    text = plus(activated(activation, plus("x", bias, operands)), residual, operands)
    return (x, weight, text, operands, format) if _fits(x, weight, format, bias, residual) else None


@linear.short_for(steps.linear)
def _(x: Tensor, weight: Tensor, *epilogue: Any) -> Any:
    return _with_steps(x, [weight], "float", *epilogue)


@int8_linear.short_for(steps.int8_linear)
def _(x: Tensor, weight: Tensor, scale: Any, zero_point: Any, *epilogue: Any) -> Any:
    if scale is None and zero_point is not None:
        return None
    parts = [part for part in (weight, scale, zero_point) if part is not None]
    return _with_steps(x, parts, "int8", *epilogue)


@gated_linear.short_for(steps.gated_linear)
def gated_with_steps(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, gate_bias: Any, up_bias: Any, activation: str
) -> Any:
    operands: list[Tensor] = []
    gate, up = plus("x", gate_bias, operands), plus("y", up_bias, operands)
    text = f"{activated(activation, gate)} * ({up})"
    fits = _fits(x, [gate_weight], "float", gate_bias) and _fits(x, [up_weight], "float", up_bias)
    is_alike = fits and gate_weight.shape == up_weight.shape
    return (x, [gate_weight], [up_weight], text, operands, "float") if is_alike else None


@qkv_linear.short_for(steps.qkv_linear)
def _(x: Tensor, *arguments: Any) -> Any:
    weights, biases = arguments[:3], arguments[3:]
    operands: list[list[Tensor]] = [[], [], []]
    texts = [plus("x", bias, own) for bias, own in zip(biases, operands, strict=True)]
    fits = all(_fits(x, [w], "float", b) for w, b in zip(weights, biases, strict=True))
    return (x, *([weight] for weight in weights), *texts, *operands, "float") if fits else None
