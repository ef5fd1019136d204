"""The product with a bias, a named activation and a residual: instances of steps."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, randn

from mylib.kernels.kit.activations import Activation, Gating, activate, gate_gradients
from mylib.kernels.kit.autocast import lowered
from mylib.kernels.kit.cuda import only_if_timed, triton_kernel
from mylib.kernels.kit.formulas import like, rows, wide
from mylib.kernels.kit.rules import FLOATS, of_inputs
from mylib.kernels.matmul import matchers, rules
from mylib.kernels.matmul.formats import examples, int8
from mylib.registry.declare.op import FusedOp, fused_op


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


@gated_linear.saves
def gated_linear_saving(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: Gating = "silu",
) -> tuple[Tensor, Tensor]:
    return F.linear(x, gate_weight, gate_bias), F.linear(x, up_weight, up_bias)


@gated_linear.backward(ignores=(0,))
def gated_linear_backward(
    grads: Any, inputs: Any, outputs: Any, saved: Any, needs_grad: Any
) -> Any:
    x, gate_weight, up_weight, gate_bias, up_bias, activation = inputs
    gate, up = map(like, gate_gradients(wide(grads[0]), saved[0], saved[1], activation), saved)
    return (
        gate @ gate_weight + up @ up_weight if needs_grad.x else None,
        rows(gate).T @ rows(x) if needs_grad.gate_weight else None,
        rows(up).T @ rows(x) if needs_grad.up_weight else None,
        like(gate, gate_bias) if needs_grad.gate_bias else None,
        like(up, up_bias) if needs_grad.up_bias else None,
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


def _cuda_examples(op: FusedOp) -> list[Any]:
    """The op's own examples at sizes that reach each tile."""
    # Widths and features that are no multiples of 16 have tiles of their own.
    cases = [(count, 1024, 4096) for count in examples.ROWS] + [(64, 1000, 4096), (512, 1024, 4095)]
    resized = []
    for example, (count, width, features) in itertools.product(op.examples(), cases):
        *batch, own_count, own_width = example["x"].shape
        sizes = {own_count: count, own_width: width, 50: features, 7: 256} | dict.fromkeys(batch, 1)
        resized.append(
            {
                name: x.new_empty([sizes.get(n, n) for n in x.shape])
                if isinstance(x, Tensor)
                else x
                for name, x in example.items()
            }
        )
    return resized


for _op, _matcher, _supports in (
    (linear, matchers.linear, rules.supports_linear),
    (gated_linear, matchers.gated_linear, rules.supports_gated),
    (int8_linear, matchers.int8_linear, rules.supports_int8),
    (qkv_linear, matchers.qkv_linear, rules.supports_qkv),
):
    _op.matcher(anchor="matmul")(_matcher)
    for _member in _op.family()[:2]:
        _member.cpp_kernel(
            "linear.cpp", dtypes=FLOATS, supports=_supports, profitable=rules.profitable
        )
        triton_kernel(
            _member,
            "matmul.triton_linear",
            supports=_supports,
            profitable=only_if_timed,
            examples=functools.partial(_cuda_examples, _op),
        )

_backward_rules: Any = {
    "supports": of_inputs(rules.supports_gated),
    "profitable": rules.products_are_enough,
}
gated_linear_backward.cpp_kernel("linear.cpp", dtypes=FLOATS, **_backward_rules)
triton_kernel(gated_linear_backward, "matmul.triton_linear", **_backward_rules)
